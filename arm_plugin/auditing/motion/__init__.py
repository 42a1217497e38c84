"""What a model's answers do from frame to frame."""

from arm_plugin.auditing.motion.run import Watch, frame_rows

__all__ = ["Watch", "frame_rows"]
