"""Whether a test set has wrong labels, or only a weak model.

In the logits, a confident mistake looks like a wrong label. The audit tells them apart: it fits the classes
anew to the test set's own features, so it does not repeat the head's mistakes.
"""

from torch import Tensor

from rcal_dist.method.audit import Audit

SOME_NOISE = 0.05
SURE = 0.95  # On weak features, the audit doubts many right labels, but is seldom sure.


def evident_noise(found: Audit, predicted: Tensor) -> float:
    """The share of the labels that name another class, or 0 unless the audit and the model both show it."""
    surely_wrong = found.mislabelled & (found.score > SURE) & (found.alternative_label == predicted)
    return float(found.flips.sum()) / len(predicted) if surely_wrong.float().mean() >= SOME_NOISE else 0.0
