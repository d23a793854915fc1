"""A finished model's calibration and its thresholds for "none of these", from images that it has not seen."""

from typing import Any

import torch
from torch import Tensor

from rcal_dist.job.held_out import Ids
from rcal_dist.job.job import Job
from rcal_dist.job.results import stored_audit
from rcal_dist.method.reliability import logit_scale, threshold

KEPT_SHARES = "0.9", "0.95", "0.99"


def measure(job: Job, ids: Ids, logits: Tensor, outlier_probability: Tensor) -> dict[str, Any]:
    """The contents of `reliability.json`. The true classes are taken from the audit, if the run uses one."""
    labels = torch.from_numpy(job.train.labels[ids]).long()
    classes, weights, junk = labels[:, None], torch.ones(len(ids), 1), torch.zeros(len(ids))
    if job.config.uses("audit") and (found := stored_audit(job, job.config.last_audit)).informative:
        classes, junk = torch.stack([labels, found.alternative_label[ids]], 1), found.outlier_probability[ids]
        weights = torch.stack([1 - found.score[ids], found.alternative_probability[ids]], 1)
    if job.config.has_balanced_logits:
        sizes = classes.flatten().bincount(weights.flatten(), logits.shape[1]) + 1
        weights = weights * (sizes.mean() / sizes)[classes]
    thresholds = {share: threshold(outlier_probability, 1 - junk, float(share)) for share in KEPT_SHARES}
    return {
        "num_samples": len(ids),
        "logit_scale": logit_scale(logits, classes, weights),
        "reject_above": {share: round(value, 6) for share, value in thresholds.items()},
        "junk_refused": {
            share: float((outlier_probability[junk > 0.5] > value).float().mean())
            if (junk > 0.5).any()
            else None
            for share, value in thresholds.items()
        },
    }
