"""Which class a row is of, if it is of any: p(true | x) from the evidence, and q(true | x, label)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.transitions import FIRST_NOISE_RATE, Transitions, sum_by

PRESUMED_ROWS = 100.0  # Up to this size, a class is presumed as large as its label's count.
SHARPENING = 6.0


class Beliefs(NamedTuple):
    """What is kept of a row's K probabilities. Each is [N]."""

    wrong: Tensor  # The probability that the row is of another class than its label.
    alternative: Tensor  # The likeliest such class.
    of_alternative: Tensor  # Its probability.

    @classmethod
    def of(cls, q: Tensor, labels: Tensor) -> "Beliefs":
        others = q.scatter(1, labels[:, None], 0.0)
        of_alternative, alternative = others.max(1)
        # Summing the others keeps the order of scores that 1 − q would round to zero.
        return cls(others.sum(1).clamp_max(1), alternative, of_alternative)

    def updated(self, sample: Tensor, fresh: "Beliefs") -> "Beliefs":
        """With the `sample`'s fresh beliefs. The other rows' errors grow in the same proportion as its."""
        growth = (fresh.wrong.sum() + 1) / (self.wrong[sample].sum() + 1)
        stale = self.wrong * growth, self.alternative, self.of_alternative * growth
        return Beliefs(*(old.index_copy(0, sample, new) for old, new in zip(stale, fresh, strict=True)))

    def class_sizes(self, labels: Tensor, member: Tensor, size: int) -> Tensor:
        """[K] Expected rows of each class. Probability on third classes is shared out in proportion."""
        sizes = sum_by(labels, member * (1 - self.wrong), size)
        sizes += sum_by(self.alternative, member * self.of_alternative, size)
        return sizes * member.sum() / sizes.sum().clamp_min(1e-9)


class NoiseModel:
    """p(given | x) = Σ over true classes of softmax(weights · evidence + log counts) · T[true, given]."""

    def __init__(
        self, given: Tensor, possible: Tensor, weights: Tensor, prior_mean: Tensor, prior_deviation: Tensor
    ) -> None:
        """`given` [K] counts the labels, and `possible` [K] marks the classes that a row can be of.

        Each evidence term has a first weight, and a normal prior for it.
        """
        self.given, self.present = given, possible.float()
        self.log_counts = self.log_given = (given.clamp_min(0.5) * self.present).log()
        self.weights, self.prior_mean, self.prior_deviation = weights, prior_mean, prior_deviation
        self.transitions = Transitions.at_random(given)

    def logits(self, evidence: Tensor) -> Tensor:
        """[terms, B, K] → [B, K], as if all classes were equally common."""
        return torch.tensordot(self.weights, evidence, 1).add_(self.present.log())

    def posterior(self, logits: Tensor, labels: Tensor, verified: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Class probabilities [B, K] before and after seeing the labels, and each label's probability [B]."""
        # The floor keeps the products clear of denormal numbers, which are slow.
        p = (logits + self.log_counts).log_softmax(1).clamp_min_(-40).exp_().mul_(self.present)
        q = self.transitions.likelihood(labels).mul_(p)
        of_label = q.sum(1)
        q = q.div_(of_label[:, None]).masked_fill_(verified[:, None], 0)
        return p, q.scatter_add_(1, labels[:, None], verified[:, None].float()), of_label

    def step_weights(
        self, evidence: Tensor, p: Tensor, q: Tensor, labels: Tensor, member: Tensor, sharpen: bool = True
    ) -> float:
        """Take one Newton step, and return its relative size. The prior keeps it finite on separable sets.

        People's mistakes go to classes that look alike, so the labels alone would take them for the model's
        own doubt. As far as they do, the step aims at sharper posteriors, between soft and hard EM.
        """
        # Overconfidence passes for a few such mistakes. Without the square, it would feed on itself.
        by_looks = self._by_looks(self.logits(evidence), q, labels, member) if sharpen else 0
        power = 1 + SHARPENING * by_looks**2
        centred = (evidence - (evidence * p).sum(2, keepdim=True)).flatten(1)
        precision = self.prior_deviation**-2
        targets = F.normalize(q**power, p=1) * member[:, None]
        gradient = centred @ targets.flatten() + (self.prior_mean - self.weights) * precision
        hessian = (centred * (p * member[:, None]).flatten()) @ centred.T + torch.diag(precision)
        step = torch.linalg.solve(hessian, gradient)
        self.weights = self.weights + step / (2 * step.abs() / self.prior_deviation).max().clamp_min(1)
        return float((step @ hessian @ step / (self.weights @ hessian @ self.weights + 1e-9)).sqrt())

    def _by_looks(self, logits: Tensor, q: Tensor, labels: Tensor, member: Tensor) -> Tensor:
        """From 0 to 1: Somers' D of the wrong labels' logits against those of other wrong labels."""
        beliefs = Beliefs.of(q, labels)
        others = self.given.repeat(len(q), 1).scatter_(1, beliefs.alternative[:, None], 0)
        concordance = ((logits.gather(1, labels[:, None]) - logits).sign_() * F.normalize(others, p=1)).sum(1)
        wrong = member * beliefs.of_alternative
        return (wrong @ concordance / (wrong.sum() + 1)).relu()

    def fit_rate(self, of_label: Tensor, labels: Tensor) -> None:
        """A step of EM for one rate of random errors, given each label's probability [B].

        It stays above the first guess, since people's mistakes do not show as random ones.
        """
        drawn_anew = (self.transitions.leaving * self.transitions.landing)[labels] / of_label
        self.transitions = Transitions.at_random(self.given, drawn_anew.mean().clamp_min(FIRST_NOISE_RATE))

    def fit_transitions(self, beliefs: Beliefs, labels: Tensor, member: Tensor, verified: Tensor) -> None:
        """From all rows, each counting by its probability of being a `member` of some class."""
        # On weak embeddings EM would explain a whole rare class as noise from a large neighbor.
        counts = beliefs.class_sizes(labels, member, len(self.given)).maximum(
            self.given.clamp(max=PRESUMED_ROWS)
        )
        self.log_counts = ((counts + 0.5) * self.present).log()
        weight = member * ~verified  # Those labels did not come from the noise.
        wrong = weight * beliefs.wrong
        self.transitions = Transitions.fit(labels, beliefs.alternative, weight - wrong, wrong, self.present)
