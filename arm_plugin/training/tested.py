"""The weights that `test` evaluates, and the config's model as they were trained."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from torch import Tensor

from arm_plugin.catalog import CHECKPOINT_SUFFIXES
from arm_plugin.checkpoints import agreement
from arm_plugin.checkpoints.files import read_about, read_weights
from arm_plugin.checkpoints.header import architecture
from arm_plugin.errors import UsageError
from arm_plugin.inference.timm_models import from_timm_name, timm_classes
from arm_plugin.training import dense_classes
from arm_plugin.training.config import sections

FOLDER_SETS = ("ClassFolders", "Cifar10Images")


class Tested(NamedTuple):
    weights: dict[str, Tensor]
    classes: list[str] | None  # in the order of the model's outputs
    notes: list[str]
    cure: str  # for weights that do not fit


def prepare(config: Config, source: str, chosen: Collection[str]) -> Tested:
    """Changes the config's backbone to the trained one, but for the dotted keys in `chosen`."""
    is_file = source.endswith(CHECKPOINT_SUFFIXES) or Path(source).expanduser().exists()
    if is_file or ("/" in source and ":" not in source):
        weights, about, cure = read_weights(source), read_about(source), ""
    else:
        weights, about = _stock(config, source)
        cure = f" To test that model itself, add --cfg-options model.backbone.model_name={source}"
    notes: list[str] = []
    if "backbone" in config.model:
        kept = [key.split(".")[2] for key in chosen if key.startswith("model.backbone.")]
        backbone, notes = agreement.trained_backbone(config.model.backbone, about, source, kept)
        config.model.backbone = architecture(backbone)  # no download of weights that we replace

    configured = dense_classes.configured_classes(config, "test")
    for dataset in sections(config.test_dataloader):
        if dataset.get("type") in FOLDER_SETS:
            configured = dataset.get("classes")
        if "transform" in dataset:
            stored = about.get("transform")
            if stored and not about.get("model"):  # a stock model takes any size and crop
                stored = dict(dataset.transform) | stored
            notes += agreement.transform_notes(dataset.transform, stored, source)
    classes, renamed = agreement.trained_classes(configured, about.get("classes"), source)
    return Tested(weights, classes, notes + renamed, cure)


def _stock(config: Config, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if config.model.get("type") != "TimmClassifier":
        raise UsageError(
            f"There is no checkpoint file at {name}. Only a classifier takes a timm name."
        )
    model, about = from_timm_name(name, True, offline_hint="")
    if not about["trained"]:
        raise UsageError(f"timm has no weights for {name}. Name a checkpoint.")
    statistics = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    return model.state_dict(), dict(classes=timm_classes(model), transform=statistics)
