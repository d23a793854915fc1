"""Train a classifier on mislabelled, long-tailed images. The names here are the whole public API."""

from rcal_dist.api import audit, lof_scores, run

__all__ = ["audit", "lof_scores", "run"]
