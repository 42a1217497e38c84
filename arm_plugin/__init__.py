"""Shift-stable vision models. Importing the package registers them with timm."""

from typing import TYPE_CHECKING, Any

from arm_plugin import legacy, models
from arm_plugin.adapters.aps import add_aps
from arm_plugin.adapters.arm import add_arm
from arm_plugin.inference import Predictor, load, save
from arm_plugin.layers.lock import GridLock
from arm_plugin.version import __version__

if TYPE_CHECKING:
    from arm_plugin.auditing import audit as audit

__all__ = ["GridLock", "Predictor", "__version__", "add_aps", "add_arm", "load", "models", "save"]
legacy.install()


def __getattr__(name: str) -> Any:
    if name == "audit":  # on first use, because it needs the audit extra
        from arm_plugin.auditing import audit

        return audit
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
