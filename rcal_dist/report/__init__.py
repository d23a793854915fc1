"""A run's files in, one self-contained HTML page out. Every list on it is cut to a fixed length."""

from rcal_dist.report.page import write_report

__all__ = ["write_report"]
