"""The classifier that a user names: one of timm's, or a checkpoint from `arm-plugin train`."""

import difflib
from typing import Any

import timm
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    ImageNetInfo,
    infer_imagenet_subset,
)
from torch import Tensor

from arm_plugin.catalog import CHECKPOINT_SUFFIXES
from arm_plugin.errors import CheckpointError, UsageError
from arm_plugin.models import layouts
from arm_plugin.models.creation import architecture, create_model
from arm_plugin.models.loading import load_exactly
from arm_plugin.models.weights import read_about, read_weights

# What `create_transform` assumes where a training config is silent.
USUAL_TRANSFORM = dict(
    crop_pct=0.875,
    crop_mode="center",
    interpolation="bilinear",
    mean=IMAGENET_DEFAULT_MEAN,
    std=IMAGENET_DEFAULT_STD,
)


def load_classifier(name: str, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """A timm name or a checkpoint from `arm-plugin train`, with what is known about it."""
    if name.endswith(".onnx"):
        raise UsageError(
            f"{name} is an export. Name the model that it came from, with --lock if it had it."
        )
    if not name.endswith(CHECKPOINT_SUFFIXES):
        return from_timm_name(name, pretrained)
    weights, about = read_weights(name), read_about(name)
    if "model" not in about:
        raise UsageError(
            f"{name} does not say which model it is for: it is no classifier from arm-plugin "
            f"train. Load it in Python. An audit also takes it: arm-plugin audit CONFIG {name}"
        )
    return rebuild(name, about, weights)


def rebuild(
    name: str, about: dict[str, Any], weights: dict[str, Tensor] | None
) -> tuple[Any, dict[str, Any]]:
    """The model that a checkpoint's header or a config describes."""
    # A file must not be able to send timm to a hub or to another file.
    arguments = architecture(about["model"])
    if ":" in arguments["model_name"]:
        raise UsageError(f"{name} is for {arguments['model_name']}. Load it in Python instead.")
    model = create_model(arguments)
    if weights is not None:
        load_exactly(model, layouts.under("backbone.", weights) or weights, name)
    transform = USUAL_TRANSFORM | about["transform"] if "transform" in about else {}
    return model, about | dict(transform=transform, trained=weights is not None, notes=[])


def from_timm_name(
    name: str, pretrained: bool, offline_hint: str = " For random weights, add --untrained."
) -> tuple[Any, dict[str, Any]]:
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UsageError(f"{name} is no timm model, checkpoint or config.{hint}")
    trained = False
    try:
        known = None if ":" in name else timm.get_pretrained_cfg(name)
        trained = pretrained and (":" in name or bool(known and known.has_weights))
        model = timm.create_model(name, pretrained=trained)
    except Exception as error:  # each release of the hub's client has error types of its own
        hint = offline_hint if trained else ""
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"Cannot load {name} ({cause}).{hint}") from error
    origin = model.pretrained_cfg.get("description", "")
    notes = [origin] if trained and "without ARM or APS" in origin else []
    return model, dict(transform={}, trained=trained, notes=notes)


def timm_classes(model: Any) -> list[str] | None:
    subset = infer_imagenet_subset(model)
    imagenets = subset and ImageNetInfo(subset).label_names()
    return model.pretrained_cfg.get("label_names") or imagenets or None
