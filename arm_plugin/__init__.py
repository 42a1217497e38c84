"""Shift-stable vision models. Importing the package registers them with timm."""

import importlib
from typing import TYPE_CHECKING, Any

from arm_plugin import legacy, models
from arm_plugin.adapters.aps import add_aps
from arm_plugin.adapters.arm import add_arm
from arm_plugin.inference import Predictor, Smoother, Tiled, load, save
from arm_plugin.layers.lock import GridLock
from arm_plugin.layers.own_filters import register_filter
from arm_plugin.version import __version__

if TYPE_CHECKING:
    from arm_plugin.auditing import audit as audit
    from arm_plugin.steadying import steady as steady

__all__ = [
    "GridLock",
    "Predictor",
    "Smoother",
    "Tiled",
    "__version__",
    "add_aps",
    "add_arm",
    "load",
    "models",
    "register_filter",
    "save",
]
_NEED_THE_AUDIT_EXTRA = dict(audit="arm_plugin.auditing", steady="arm_plugin.steadying")
legacy.install()


def __getattr__(name: str) -> Any:
    if name in _NEED_THE_AUDIT_EXTRA:  # so they are imported on first use
        return getattr(importlib.import_module(_NEED_THE_AUDIT_EXTRA[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
