"""Train a classifier on mislabelled, long-tailed images. The names here are the whole public API."""

from rcal_dist.api import audit, load_model, lof_scores, run

__all__ = ["audit", "load_model", "lof_scores", "run"]
