"""How true classes turn into given labels: a transition matrix T, fitted by EM with no pattern assumed."""

import torch
from torch import Tensor

from rcal_dist.method.audit.space import AllReduce

NOISE_PRIOR_ROWS = 500.0  # A smaller class mostly borrows the noise pattern of the whole set.
PRESUMED_ROWS = 100.0  # Up to this size, a class is presumed as large as its label's count.
SUPPORT_POWER = 3.0
FIRST_NOISE_RATE = 0.3
CONFIDENCE_POWER = 6.0


class NoiseModel:
    """p(given | x) = sum over true classes of softmax(factors · evidence + log counts) · T[true, given]."""

    def __init__(self, given: Tensor, factors: Tensor, prior: Tensor) -> None:
        """`given` [K] counts the labels. Each evidence term has a first factor, and a prior for it."""
        self.present = (given > 0).float()
        self.factors, self.prior = factors, prior
        self.log_counts = given.log()
        self.transition_matrix = (1 - FIRST_NOISE_RATE) * torch.eye(len(given))
        self.transition_matrix += FIRST_NOISE_RATE * given / given.sum()

    def posterior(self, evidence: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return class probabilities [B, K] before and after seeing the labels."""
        logits = torch.tensordot(self.factors, evidence, 1) + self.log_counts
        # The floor keeps the products clear of denormal numbers, which are slow.
        p = logits.log_softmax(1).clamp_min_(-40).exp_() * self.present
        q = p * self.transition_matrix.T[labels]
        return p, q.div_(q.sum(1, keepdim=True))

    def support(self, evidence: Tensor, labels: Tensor) -> Tensor:
        """Return [B]: how likely each row is in its labelled class, over how likely in its best one.

        Class sizes play no part, so a row that looks like its label keeps its weight however rare that is.
        """
        logits = torch.tensordot(self.factors, evidence, 1).masked_fill(self.present == 0, -torch.inf)
        return (logits.gather(1, labels[:, None])[:, 0] - logits.amax(1)).exp() ** SUPPORT_POWER

    def step_factors(self, evidence: Tensor, p: Tensor, q: Tensor, all_reduce: AllReduce) -> None:
        """Take one Newton step; the prior keeps it finite on tiny or separable sets."""
        centred = (evidence - (evidence * p).sum(2, keepdim=True)).flatten(1)
        gradient = all_reduce(centred @ q.flatten()) + (self.prior - self.factors) / self.prior**2
        hessian = all_reduce((centred * p.flatten()) @ centred.T) + torch.diag(self.prior**-2)
        step = torch.linalg.solve(hessian, gradient)
        self.factors = self.factors + step / (2 * step.abs() / self.prior).max().clamp_min(1)

    def fit_transitions(self, joints: Tensor) -> None:
        """Set the counts and T from `joint_counts` [2, K, K]."""
        # On weak embeddings EM would explain a whole rare class as noise from a large neighbor.
        least = joints[0].sum(0).clamp(max=PRESUMED_ROWS)
        self.log_counts = ((joints[0].sum(1).maximum(least) + 0.5) * self.present).log()
        joint = joints[1] * joints[0].sum() / joints[1].sum()
        eye = torch.eye(len(joint))
        errors = (joint * (1 - eye)).sum(0)
        rate = (errors.sum() + 0.5) / (joint.sum() + 1)
        # The shared pattern: one rate, and errors land on each label as often as they do overall.
        landing = (errors + 1) * self.present * (1 - eye)
        shared = (1 - rate) * eye + rate * torch.nn.functional.normalize(landing, p=1, dim=1)
        self.transition_matrix = torch.nn.functional.normalize(joint + NOISE_PRIOR_ROWS * shared, p=1, dim=1)


def joint_counts(p: Tensor, q: Tensor, labels: Tensor) -> Tensor:
    """Return expected rows by (true, given), plain and weighted by confidence: [2, K, K].

    A row that is only hard to classify looks like noise, so T comes mostly from the clear rows.
    The confidence ignores the row's label, so this does not hide errors.
    """
    both = torch.stack([q, q * p.amax(1, keepdim=True) ** CONFIDENCE_POWER], 1)
    by_label = torch.zeros(q.shape[1], 2, q.shape[1]).index_add_(0, labels, both)
    return by_label.permute(1, 2, 0).contiguous()
