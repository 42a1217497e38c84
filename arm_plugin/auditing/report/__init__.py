"""The result of an audit as JSON, text and HTML."""

from arm_plugin.auditing.report.report import Report

__all__ = ["Report"]
