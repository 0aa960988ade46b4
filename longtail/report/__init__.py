"""A run's report: one HTML page, made from its saved results."""

from longtail.report.files import check_report
from longtail.report.page import write_report

__all__ = ["check_report", "write_report"]
