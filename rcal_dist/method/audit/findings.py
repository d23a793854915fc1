"""From posteriors to verdicts: flags, suggestions, training weights, and what each class suffers from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rcal_dist.method.audit.space import AllReduce

PROTECTED_ROWS = 3
OUTLIER_DEVIATIONS = 3.0
RARE_ROWS = 50.0  # A class of this size has the odds of its labels doubled in training.


@dataclass(frozen=True)
class Audit:
    """The findings for N rows and K classes; every rank holds the same."""

    score: Tensor  # [N] Probability that the label is wrong.
    mislabelled: Tensor  # [N] bool
    alternative_label: Tensor  # [N] The likeliest class other than the label.
    alternative_probability: Tensor  # [N]
    outlier_score: Tensor  # [N] Robust deviations by which the row is far from every class.
    outlier: Tensor  # [N] bool
    duplicate_of: Tensor  # [N] The first row that this one repeats, or -1.
    weight: Tensor  # [N] For training on the given label.
    joint: Tensor  # [K, K] Expected rows by (true class, given label).
    informative: Tensor  # bool. If the embeddings do not predict the labels, nothing is flagged.


class Findings:
    """The last pass's results. A rank fills its own rows, so a sum over the ranks joins them."""

    def __init__(self, count: int, num_classes: int) -> None:
        self.score, self.distance, self.alternative_probability, self.support = torch.zeros(4, count)
        self.alternative_label = torch.zeros(count, dtype=torch.int64)
        self.by_label = torch.zeros(num_classes, num_classes)

    def add(
        self, index: Tensor, labels: Tensor, q: Tensor, support: Tensor, cosine: Tensor, length: Tensor
    ) -> None:
        """Record rows `index` [B]: posteriors and prototype cosines [B, K], lengths [B]."""
        self.support[index] = support
        others = q.scatter(1, labels[:, None], 0.0)
        self.alternative_probability[index], self.alternative_label[index] = others.max(1)
        # Summing the others keeps the order of scores that 1 - q would round to zero.
        self.score[index] = others.sum(1).clamp_max(1)
        # The whitened distance to the nearest class's axis, whatever the row's label.
        self.distance[index] = length * (1 - cosine.amax(1).clamp(0, 1) ** 2).sqrt()
        self.by_label.index_add_(0, labels, q)

    def finish(self, labels: Tensor, duplicate_of: Tensor, informative: bool, all_reduce: AllReduce) -> Audit:
        """Join the ranks, protect each class's best rows, and set the flags."""
        score, distance, joint = (
            all_reduce(self.score),
            all_reduce(self.distance),
            all_reduce(self.by_label).T,
        )

        order = score.argsort(stable=True)
        order = order[labels[order].argsort(stable=True)]
        place = torch.arange(len(order)) - torch.searchsorted(labels[order], labels[order])
        protected = torch.full((len(order),), not informative)
        protected[order[place < PROTECTED_ROWS]] = True
        doubt = score * ~protected
        # The counts follow suit: no class falls below its protected rows.
        given = joint.sum(0)
        right = joint.diag().maximum(torch.bincount(labels, protected.float(), len(given)))
        joint = joint.clone().fill_diagonal_(0)
        joint = joint * (given - right).clamp_min(0) / joint.sum(0).clamp_min(1e-9) + right.diag()

        # Dropping a right label costs more the fewer rows its class has.
        odds = (1 - doubt) * (1 + RARE_ROWS / right[labels])

        middle = distance.median()
        deviation = 1.4826 * (distance - middle).abs().median()
        outlier_score = (distance - middle) / deviation.clamp_min(0.05 * middle + 1e-6)
        outlier = (outlier_score > OUTLIER_DEVIATIONS) & ~protected
        return Audit(
            score=score,
            mislabelled=(doubt > 0.5) & ~outlier,
            alternative_label=all_reduce(self.alternative_label),
            alternative_probability=all_reduce(self.alternative_probability),
            outlier_score=outlier_score,
            outlier=outlier,
            duplicate_of=duplicate_of,
            weight=(odds / (odds + doubt)).maximum(all_reduce(self.support)),
            joint=joint,
            informative=torch.tensor(informative),
        )
