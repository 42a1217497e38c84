"""Steadies a model's answers along a stream of frames."""

from arm_plugin.inference.smoothing.smoother import Smoother

__all__ = ["Smoother"]
