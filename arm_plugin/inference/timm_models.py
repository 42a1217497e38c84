"""The classifier that a user names: one of timm's, or a checkpoint from `arm-plugin train`."""

import difflib
from collections.abc import Mapping
from typing import Any

import timm
from timm.data import (
    ImageNetInfo,
    infer_imagenet_subset,
)
from timm.models import load_checkpoint
from torch import Tensor

from arm_plugin.adapters.aps import add_aps
from arm_plugin.adapters.arm import add_arm
from arm_plugin.catalog import CHECKPOINT_SUFFIXES
from arm_plugin.checkpoints import layouts
from arm_plugin.checkpoints.files import read_about, read_weights
from arm_plugin.checkpoints.fit import load_exactly
from arm_plugin.checkpoints.header import USUAL_TRANSFORM, architecture
from arm_plugin.errors import CheckpointError, UsageError


def create_model(arguments: Mapping[str, Any]) -> Any:
    """`timm.create_model`, then `add_arm` or `add_aps`, each given as True or as its options."""
    arguments = dict(arguments)
    conversions = []
    for convert in (add_arm, add_aps):
        options = arguments.pop(convert.__name__, None)
        if not isinstance(options, Mapping | bool | None):
            raise UsageError(f"{convert.__name__}={options!r} must be True, or a dict of options.")
        if options is True or isinstance(options, Mapping):
            conversions.append((convert, {} if options is True else options))
    # Loaded last, because the file may hold ARM's weights.
    checkpoint = arguments.pop("checkpoint_path", None) if conversions else None
    model = timm.create_model(**arguments)
    for convert, options in conversions:
        convert(model, **options)
    if checkpoint:
        load_checkpoint(model, checkpoint)
    return model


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
