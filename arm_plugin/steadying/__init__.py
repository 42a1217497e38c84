"""Makes a trained model steadier, by tuning a copy on images without labels."""

from arm_plugin.steadying.run import steady

__all__ = ["steady"]
