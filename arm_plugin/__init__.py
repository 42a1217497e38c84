"""Shift-stable vision models. Importing the package registers them with timm."""

from arm_plugin import models

__version__ = "0.1.0"
__all__ = ["__version__", "models"]
