"""What a launch adds for detectors and segmenters. It reads configs, and imports no host."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image

from arm_plugin.errors import UsageError, some_of
from arm_plugin.files import is_same_file
from arm_plugin.training.config import sections

_LABEL_MAPS = 32  # how many are looked at


def add_tta(config: Config) -> None:
    """Give the test set the views that `tta_model` averages over."""
    if "tta_model" not in config or "tta_pipeline" not in config:
        raise UsageError("--tta needs tta_model and tta_pipeline, which ade20k/ configs have.")
    config.test_dataloader.dataset.pipeline = config.tta_pipeline


def draw_predictions(config: Config, folder: str) -> None:
    hook = config.get("default_hooks", {}).get("visualization")
    if not hook:
        raise UsageError("--show-dir needs default_hooks.visualization, as in coco/ and ade20k/.")
    for dataset in (part for part in sections(config.test_dataloader) if "data_prefix" in part):
        for prefix in dataset.data_prefix.values():
            if is_same_file(folder, Path(dataset.get("data_root") or "", prefix)):
                raise UsageError(f"--show-dir {folder} holds the images. Name another folder.")
    hook.update(draw=True, interval=1)
    if config.get("default_scope") == "mmdet":
        hook.test_out_dir = str(Path(folder).absolute())
    else:
        config.visualizer.save_dir = folder


def check_batch(runner: Runner) -> None:
    """UperNet pools to 1×1 before a BatchNorm, which then needs a second image."""
    types = [part.get("type") for part in sections(runner.cfg.model)]
    pools_to_one = "UPerHead" in types and ("BN" in types or "SyncBN" in types)
    synchronised = "SyncBN" in types and runner.world_size > 1
    if pools_to_one and not synchronised and runner.cfg.train_dataloader.get("batch_size") == 1:
        raise UsageError("UperNet's BatchNorm needs train_dataloader.batch_size of 2 or more.")


def check_label_maps(dataset: Any) -> list[str]:
    """On a GPU, a label past the last class ends in an assertion that names nothing.

    Maps without a second label train at a loss of 0, and end as if all were well. Returns warnings.
    """
    if not hasattr(dataset, "reduce_zero_label") or not dataset.metainfo.get("classes"):
        return []
    count, step = len(dataset.metainfo["classes"]), max(len(dataset) // _LABEL_MAPS, 1)
    ignored = {dataset.ignore_index, *[0] * dataset.reduce_zero_label}
    seen: set[int] = set()
    # Spread over the set, and on through the rest only while all labels are alike.
    for place, index in enumerate(sorted(range(len(dataset)), key=lambda index: index % step)):
        if place > _LABEL_MAPS and len(seen - ignored) > 1:
            break
        path = dataset.get_data_info(index).get("seg_map_path")
        if not path or dataset.label_map or not _decodes(path):
            continue
        with Image.open(path) as image:
            if len(image.getbands()) > 1:
                raise UsageError(
                    f"{path} is a picture in {image.mode}. A label map has one band, of class "
                    "numbers: save it as greyscale or with a palette."
                )
            values = set(map(int, np.unique(np.asarray(image))))
        seen |= values
        largest = max(values - {dataset.ignore_index}, default=0)
        if largest - dataset.reduce_zero_label >= max(count, 2):
            raise UsageError(f"{path} holds the label {largest}, and there are {count} classes.")
    if not seen or len(seen - ignored) > 1:
        return []
    first = int(dataset.reduce_zero_label)
    held, lost = (" and ".join(map(str, sorted(each))) for each in (seen, ignored))
    message = (
        f"The label maps of {dataset.data_prefix.get('seg_map_path')} hold only {held}. Pixels of "
        f"{lost} are ignored, which leaves {'one class' if seen - ignored else 'no label'}. Number "
        f"the classes from {first} to {first + count - 1}."
    )
    if seen <= {0, dataset.ignore_index}:
        raise UsageError(message)
    return [message]


def check_validation_files(runner: Runner) -> None:
    """Unlike training, a host's validation ends at a file that it cannot read."""
    dataset = runner.val_dataloader.dataset
    if not hasattr(dataset, "get_data_info"):
        return
    indices = range(runner.rank, len(dataset), runner.world_size)
    entries = [dataset.get_data_info(index) for index in indices]
    files = [[e[key] for key in ("img_path", "seg_map_path") if e.get(key)] for e in entries]
    with ThreadPoolExecutor() as pool:
        doubts = list(pool.map(_doubt, files))
    for index, doubt in zip(indices, doubts, strict=True):
        try:
            if doubt:
                dataset[index]  # the host's decoder has the last word
        except Exception as error:  # mmcv asserts, and each decoder has error types of its own
            raise UsageError(f"Validation would fail: {doubt} cannot be read ({error}).") from error
    for metric in runner.val_evaluator.metrics:
        known = getattr(getattr(metric, "_coco_api", None), "imgs", None)
        if known and (strange := [e["img_path"] for e in entries if e["img_id"] not in known]):
            raise UsageError(f"val_evaluator.ann_file does not list {some_of(strange)}.")


def _doubt(files: list[Any]) -> str | None:
    usual = (str(file) for file in files if str(file).lower().endswith((".jpg", ".jpeg", ".png")))
    return next((file for file in usual if "://" not in file and not _decodes(file)), None)


def _decodes(path: str) -> bool:
    try:
        with Image.open(path) as image:
            image.draft(None, (8, 8))  # a JPEG then decodes at an eighth of its size
            image.load()
    except Exception:  # each decoder has error types of its own
        return False
    return True
