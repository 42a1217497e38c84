"""Builds the model that a config's `backbone` or a checkpoint's header describes."""

from collections.abc import Mapping
from typing import Any

import timm
from timm.models import load_checkpoint

from arm_plugin.errors import UsageError
from arm_plugin.models.attach import add_arm
from arm_plugin.models.polyphase import add_aps

_SOURCES = ("pretrained", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir")
_SHAPING = ("num_classes", "input_size")  # timm takes these defaults from an overlay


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


def architecture(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that build the model again, without those that say where it started from."""
    kept = {name: value for name, value in arguments.items() if name not in _SOURCES}
    overlay = arguments.get("pretrained_cfg_overlay") or {}
    if shaping := {name: overlay[name] for name in _SHAPING if name in overlay}:
        kept["pretrained_cfg_overlay"] = shaping
    return kept
