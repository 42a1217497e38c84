"""Runs models on shifted views, and reports how much they flicker."""

from arm_plugin.auditing.report import Report
from arm_plugin.auditing.run import audit

__all__ = ["Report", "audit"]
