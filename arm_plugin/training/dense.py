"""What a launch adds for detectors and segmenters. It reads configs, and imports no host."""

import json
import logging
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from arm_plugin.errors import UsageError
from arm_plugin.models.layouts import some_of
from arm_plugin.training.config import sections


def add_tta(config: Config) -> None:
    if "tta_model" not in config or "tta_pipeline" not in config:
        raise UsageError("--tta needs tta_model and tta_pipeline, which ade20k/ configs have.")
    config.test_dataloader.dataset.pipeline = config.tta_pipeline
    config.model = dict(config.tta_model, module=config.model)


def draw_predictions(config: Config, folder: str) -> None:
    hook = config.get("default_hooks", {}).get("visualization")
    if not hook:
        raise UsageError("--show-dir needs default_hooks.visualization, as in coco/ and ade20k/.")
    hook.update(draw=True, interval=1)
    if config.get("default_scope") == "mmdet":
        hook.test_out_dir = str(Path(folder).absolute())
    else:
        config.visualizer.save_dir = folder


def check_amp(config: Config) -> None:
    if config.get("default_scope") == "mmdet" and get_device() == "cpu":
        raise UsageError("--amp needs a GPU for a detector: mmcv's CPU operators have no bfloat16.")


def check_batch(runner: Runner) -> None:
    """UperNet pools to 1×1 before a BatchNorm, which then needs a second image."""
    types = [part.get("type") for part in sections(runner.cfg.model)]
    pools_to_one = "UPerHead" in types and ("BN" in types or "SyncBN" in types)
    synchronised = "SyncBN" in types and runner.world_size > 1
    if pools_to_one and not synchronised and runner.cfg.train_dataloader.get("batch_size") == 1:
        raise UsageError("UperNet's BatchNorm needs train_dataloader.batch_size of 2 or more.")


def check_classes(config: Config, split: str) -> None:
    """mmdet drops the categories that a config does not name, and renumbers the rest in silence."""
    for dataset in sections(config.get(f"{split}_dataloader")):
        if dataset.get("type") == "CocoDataset":
            classes = list(dataset.get("metainfo", {}).get("classes") or _coco_classes())
            if not dataset.get("backend_args") and "://" not in (dataset.get("data_root") or ""):
                _check_categories(Path(dataset.get("data_root") or "", dataset.ann_file), classes)
            _check_heads(config.model.get("roi_head"), len(classes))
        elif classes := dataset.get("metainfo", {}).get("classes"):
            heads = [config.model.get(name) for name in ("decode_head", "auxiliary_head")]
            _check_heads(heads, len(classes))


def _coco_classes() -> tuple[str, ...]:
    return DATASETS.get("mmdet.CocoDataset").METAINFO["classes"]


def _check_categories(path: Path, classes: list[str]) -> None:
    if not path.is_file():
        raise UsageError(f"There are no annotations at {path}. Set --data-root.")
    try:
        # The hook drops each annotation as it is read: COCO's would take gigabytes.
        content = json.loads(path.read_text(), object_hook=lambda o: None if "bbox" in o else o)
        names = [category["name"] for category in content["categories"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a COCO annotation file ({error!r}).") from error
    if [name for name in names if name in classes] != classes:
        absent = set(classes) - set(names)
        fault = f"lacks the classes {some_of(absent)}" if absent else "orders the classes otherwise"
        raise UsageError(
            f"{path} {fault}. Give each dataset metainfo=dict(classes=…) in the file's order: "
            f"{', '.join(map(repr, names[:10]))}{', …' if len(names) > 10 else ''}"
        )
    if unused := set(names) - set(classes):
        message = f"The config leaves out the classes {some_of(unused)} of {path}."
        print_log(message, "current", logging.WARNING)


def _check_heads(heads: Any, count: int) -> None:
    for head in sections(heads):
        if head.get("num_classes", count) != count:
            raise UsageError(
                f"The data has {count} classes and {head.get('type')} {head.num_classes}. "
                "Set num_classes in every head."
            )
