"""Whether a test set has wrong labels, or only a weak model.

In the logits, a confident mistake looks like a wrong label. The audit tells them apart: it fits the classes
anew to the test set's own features, so it does not repeat the head's mistakes.
"""

import torch
from torch import Tensor

from rcal_dist.method.audit import MAX_CLASSES, audit
from rcal_dist.method.estimate.imputation import SOME_NOISE
from rcal_dist.method.estimate.label_model import LabelModel, Observed

LOG_ODDS = 5.0
SURE = 0.95  # On weak features, the audit doubts many right labels, but is seldom sure.


def evident_noise(rows: Observed, features: Tensor) -> float:
    """The share of the labels that name another class, or 0 unless the logits and the audit both show it."""
    num_classes = rows.logits.shape[1]
    if num_classes > MAX_CLASSES or not _shows_in_logits(rows):
        return 0.0
    found = audit(features.numpy(), rows.labels, rows.exact, num_classes, torch.arange, lambda sums: sums, 0)
    surely_wrong = (found.mislabelled & (found.score > SURE)).float().mean()
    return float(found.flips.sum()) / len(features) if surely_wrong >= SOME_NOISE else 0.0


def _shows_in_logits(rows: Observed) -> bool:
    """Whether wrong labels explain the labels clearly better than a model that is merely unsure."""
    fit, noiseless = LabelModel(rows).fit(), LabelModel(rows._replace(exact=torch.ones_like(rows.exact)))
    return fit.noise >= SOME_NOISE and fit.log_likelihood > noiseless.fit(2).log_likelihood + LOG_ODDS
