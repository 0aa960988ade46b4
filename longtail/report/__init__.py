"""A run's report: one HTML page, made from its saved results."""

from longtail.report.page import write_report

__all__ = ["write_report"]
