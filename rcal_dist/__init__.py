"""Train a classifier on mislabelled, long-tailed images. The names here are the whole public API."""

from rcal_dist.api import audit, findings, load_model, lof_scores, run, show

__all__ = ["audit", "findings", "load_model", "lof_scores", "run", "show"]
