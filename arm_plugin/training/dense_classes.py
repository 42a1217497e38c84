"""Holds a detector's or segmenter's classes against those of its data and its checkpoint."""

import itertools
import json
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS

from arm_plugin.errors import UsageError, some_of
from arm_plugin.files import is_same_file, write_whole
from arm_plugin.training.config import sections


def _datasets(config: Config, split: str) -> list[Any]:
    parts = sections(config.get(f"{split}_dataloader"))
    return [part for part in parts if "type" in part and "pipeline" in part]


def _classes_of(config: Config, dataset: Any) -> list[str]:
    if not (classes := (dataset.get("metainfo") or {}).get("classes")):
        name = dataset["type"]
        scoped = isinstance(name, str) and "." not in name
        kind = DATASETS.get(f"{config.default_scope}.{name}") if scoped else None
        classes = getattr(kind, "METAINFO", {}).get("classes")
    return list(classes) if isinstance(classes, list | tuple) else []


def configured_classes(config: Config, split: str) -> list[str] | None:
    return next((_classes_of(config, each) for each in _datasets(config, split)), None) or None


def _annotation_file(dataset: Any) -> Path | None:
    """Of a data set in COCO's format, if that is on this machine."""
    root = dataset.get("data_root") or ""
    if dataset["type"] != "CocoDataset" or dataset.get("backend_args") or "://" in root:
        return None
    return Path(root, dataset.ann_file)


def check_classes(config: Config, split: str) -> list[str]:
    """mmdet drops the categories that a config does not name, and renumbers the rest in silence."""
    notes = []
    for dataset in _datasets(config, split):
        classes = _classes_of(config, dataset)
        if path := _annotation_file(dataset):
            notes += _check_categories(path, classes)
        if dataset["type"] == "CocoDataset":
            _check_heads(config.model.get("roi_head"), len(classes))
        elif (dataset.get("metainfo") or {}).get("classes"):
            heads = [config.model.get(name) for name in ("decode_head", "auxiliary_head")]
            _check_heads(heads, len(classes))
    trained, own = configured_classes(config, "train"), configured_classes(config, split)
    if split == "val" and trained and own and trained != own and set(trained) == set(own):
        raise UsageError("train_dataloader and val_dataloader order the classes otherwise.")
    return notes


def follow_classes(config: Config, classes: list[str] | None, scratch: Path) -> list[str]:
    """Make the test set's labels count the checkpoint's `classes`, whatever its files' order."""
    notes = []
    for dataset in _datasets(config, "test") if classes else ():
        assert classes is not None
        if path := _annotation_file(dataset):
            names = _category_names(path)
            if [name for name in names if name in classes] != classes:
                notes += _use_reordered_copy(config, dataset, path, classes, scratch)
        elif (configured := _classes_of(config, dataset)) and configured != classes:
            raise UsageError(
                f"The checkpoint's classes are {', '.join(classes[:10])}. The config has others, "
                "or another order, and this data set's labels cannot be matched by name."
            )
        if _classes_of(config, dataset) != classes:
            dataset["metainfo"] = dict(dataset.get("metainfo") or {}, classes=classes)
    return notes + check_classes(config, "test")


def _use_reordered_copy(
    config: Config, dataset: Any, path: Path, classes: list[str], scratch: Path
) -> list[str]:
    """mmdet's data set and metric both count the categories in the file's order."""
    content = json.loads(path.read_bytes())
    known = {category["name"]: category for category in content["categories"]}
    absent, strange = set(classes) - known.keys(), known.keys() - set(classes)
    if absent and strange:
        raise UsageError(
            f"{path} has the categories {some_of(strange)}, on which the checkpoint was not "
            f"trained, and lacks the classes {some_of(absent)}. Give them the checkpoint's names."
        )
    free_ids = itertools.count(max((each["id"] for each in known.values()), default=0) + 1)
    content["categories"] = [known.get(n) or dict(id=next(free_ids), name=n) for n in classes]
    content["categories"] += [known[name] for name in strange]
    metrics = [part for part in sections(config.test_evaluator) if part.get("type") == "CocoMetric"]
    if not any(metric.get("outfile_prefix") for metric in metrics):  # where ids would be seen
        # pycocotools sorts by id, and mmdet's table by class reads its result in the file's order.
        ids = {category["id"]: index for index, category in enumerate(content["categories"], 1)}
        for category in content["categories"]:
            category["id"] = ids[category["id"]]
        for annotation in content.get("annotations", []):
            annotation["category_id"] = ids.get(annotation["category_id"], 0)
    copy = scratch / str(len(list(scratch.iterdir()))) / path.name
    write_whole(copy, json.dumps(content).encode())
    dataset.ann_file = str(copy)
    for metric in metrics:
        metric.pop("sort_categories", None)
        if metric.get("ann_file") and is_same_file(metric.ann_file, path):
            metric.ann_file = str(copy)
        elif metric.get("ann_file"):
            raise UsageError(f"The test set reads {path}, and its evaluator {metric.ann_file}.")
    return [f"{path} has no category for {some_of(absent)}. No label is renumbered."] * bool(absent)


def _category_names(path: Path) -> list[str]:
    if not path.is_file():
        raise UsageError(f"There are no annotations at {path}. Set --data-root.")
    try:
        # The hook drops each annotation as it is read: COCO's would take gigabytes.
        content = json.loads(path.read_text(), object_hook=lambda o: None if "bbox" in o else o)
        return [category["name"] for category in content["categories"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a COCO annotation file ({error!r}).") from error


def _check_categories(path: Path, classes: list[str]) -> list[str]:
    names = _category_names(path)
    if [name for name in names if name in classes] != classes:
        absent = set(classes) - set(names)
        fault = f"lacks the classes {some_of(absent)}" if absent else "orders the classes otherwise"
        raise UsageError(
            f"{path} {fault}. Give each dataset metainfo=dict(classes=…) in the file's order: "
            f"{', '.join(map(repr, names[:10]))}{', …' if len(names) > 10 else ''}"
        )
    unused = set(names) - set(classes)
    return [f"The model leaves out the classes {some_of(unused)} of {path}."] * bool(unused)


def _check_heads(heads: Any, count: int) -> None:
    for head in sections(heads):
        if head.get("num_classes", count) != count:
            raise UsageError(
                f"The data has {count} classes and {head.get('type')} {head.num_classes}. "
                "Set num_classes in every head."
            )
