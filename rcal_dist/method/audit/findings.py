"""From probabilities to findings: flags, suggestions, training weights, and each class's error counts."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from rcal_dist.method.audit.noise import Beliefs
from rcal_dist.method.audit.shares import first_of_each, group_share
from rcal_dist.method.audit.transitions import largest_pairs, places_within, sum_by
from rcal_dist.method.trust import fitting_weight, training_weight

PROTECTED_ROWS = 3
CONFUSIONS_LISTED = 3
BY_ROW = (
    "score",
    "outlier_probability",
    "mislabelled",
    "outlier",
    "alternative_label",
    "alternative_probability",
    "outlier_score",
    "weight",
    "undecided",
)


def _unknown() -> Tensor:
    return torch.zeros(0)


@dataclass(frozen=True)
class Audit:
    """The findings for N rows and K classes; every rank holds the same."""

    score: Tensor  # [N] Probability that the label is wrong: the row is of another class, or of none.
    outlier_probability: Tensor  # [N] Probability that the row is junk: of no class.
    mislabelled: Tensor  # [N] bool
    outlier: Tensor  # [N] bool
    alternative_label: Tensor  # [N] The likeliest class other than the label.
    alternative_probability: Tensor  # [N]
    outlier_score: Tensor  # [N] Robust deviations by which the row is far from every class.
    duplicate_of: Tensor  # [N] The first row that this one repeats, or -1.
    weight: Tensor  # [N] For training on the given label.
    class_sizes: Tensor  # [K] Expected rows that are truly of each class.
    flips: Tensor  # [K] Expected rows under each label that are of another class.
    junk: Tensor  # [K] Expected rows under each label that are junk.
    confused_with: Tensor  # [K, 3] The classes that most of those flips belong to.
    confused_count: Tensor  # [K, 3] Expected flips from each of them.
    informative: Tensor  # bool. If the embeddings do not predict the labels, nothing is flagged.
    weak: Tensor = field(default_factory=lambda: torch.tensor(False))  # Only random errors could be fitted.
    # These are empty if they are not known.
    group: Tensor = field(default_factory=_unknown)  # [N] The first row of those that show the same thing.
    undecided: Tensor = field(default_factory=_unknown)  # [N, 3] `before_decisions`, if there are any.
    term_weights: Tensor = field(default_factory=_unknown)  # Fitted, with the extra terms last.
    overlaps_with: Tensor = field(default_factory=_unknown)  # [K] A class that it cannot be told from, or -1.
    name_agrees: Tensor = field(default_factory=_unknown)  # [K] Rows whose best name is this, their label's.
    name_understood: Tensor = field(default_factory=_unknown)  # [K] From 0 to 1: how far each name counted.

    @property
    def flagged(self) -> Tensor:
        return self.mislabelled | self.outlier

    @property
    def before_decisions(self) -> Tensor:
        """[N, 3]: `score`, `outlier_probability` and `alternative_probability`, under the first labels."""
        columns = self.score, self.outlier_probability, self.alternative_probability
        return self.undecided if len(self.undecided) else torch.stack(columns, 1)

    def of_rows(self, ids: Tensor) -> Self:
        """For these rows alone, in rising order. The first copy that is left becomes the original."""
        first = first_of_each(
            self.duplicate_of.where(self.duplicate_of >= 0, torch.arange(len(self.score)))[ids]
        )
        by_row = {name: getattr(self, name)[ids] for name in BY_ROW if len(getattr(self, name))}
        copies = first.where(first < torch.arange(len(ids)), -1)
        return replace(self, **by_row, duplicate_of=copies, group=first_of_each(self.group[ids]))

    def share(self, labels: Tensor) -> Tensor:
        """[N]: what each row counts for in training, so that no group outweighs its class."""
        return group_share(self.group, labels + 1) if len(self.group) else torch.ones(len(labels))

    @property
    def fitting_weight(self) -> Tensor:
        """[N]: for class means, where `weight` is for a loss. Of no meaning for a row without a label."""
        return fitting_weight(self.score * self.informative)


def make_findings(
    labels: Tensor,
    size: int,
    verified: Tensor,
    beliefs: Beliefs,
    junk: Tensor,
    outlier_score: Tensor,
    informative: bool,
) -> Audit:
    flip = (1 - junk) * beliefs.wrong
    score, of_alternative = (junk + flip).clamp_max(1), (1 - junk) * beliefs.of_alternative
    # Each class's best rows are never flagged, nor counted as errors.
    can_flag = (places_within(labels, score) >= PROTECTED_ROWS) & ~verified & informative
    doubt, flagged = score * can_flag, (score > 0.5) & can_flag
    outlier = flagged & (junk > flip)
    counted = beliefs._replace(
        wrong=beliefs.wrong * can_flag, of_alternative=beliefs.of_alternative * can_flag
    )

    weight = training_weight(doubt, sum_by(labels, 1 - doubt, size)[labels]) * ~outlier

    listed = min(CONFUSIONS_LISTED, size)
    confused_with, confused_count = largest_pairs(
        labels, beliefs.alternative, of_alternative * can_flag, size, listed
    )
    return Audit(
        score=score,
        outlier_probability=junk,
        mislabelled=flagged & ~outlier,
        outlier=outlier,
        alternative_label=beliefs.alternative,
        alternative_probability=of_alternative,
        outlier_score=outlier_score,
        duplicate_of=torch.full_like(labels, -1),
        weight=weight,
        class_sizes=counted.class_sizes(labels, 1 - junk * can_flag, size),
        flips=sum_by(labels, flip * can_flag, size),
        junk=sum_by(labels, junk * can_flag, size),
        confused_with=confused_with,
        confused_count=confused_count,
        informative=torch.tensor(informative),
    )


def as_junk(found: Audit, ids: Tensor, labels: Tensor) -> Audit:
    """The findings with these rows as junk. They were audited without their `labels`."""
    values = {"score": 1, "outlier_probability": 1, "outlier": 1, "alternative_probability": 0}
    return replace(
        found,
        **{name: getattr(found, name).index_fill(0, ids, value) for name, value in values.items()},
        junk=found.junk + labels[labels >= 0].bincount(minlength=len(found.junk)),
    )


def apply_decisions(found: Audit, ids: Tensor, before: Tensor, after: Tensor) -> Audit:
    """The findings once a person has given these rows, audited under `before`, their labels, or −1."""
    size, was_labelled, label = len(found.flips), before >= 0, before.clamp_min(0)
    wrong, junk, moved = (
        column[ids] * was_labelled
        for column in (found.score, found.outlier_probability, found.alternative_probability)
    )
    alternative = found.alternative_label[ids]
    presumed = sum_by(label, (1 - wrong) * was_labelled, size) + sum_by(alternative, moved, size)
    listed = moved[:, None] * (found.confused_with[label] == alternative[:, None])
    cleared = "score", "outlier_probability", "mislabelled", "outlier", "alternative_probability"
    return replace(
        found,
        **{name: getattr(found, name).index_fill(0, ids, 0) for name in cleared},
        undecided=found.before_decisions,
        weight=found.weight.index_fill(0, ids, 1),
        class_sizes=(found.class_sizes - presumed).relu() + after[after >= 0].bincount(minlength=size),
        flips=(found.flips - sum_by(label, wrong - junk, size)).relu(),
        junk=(found.junk - sum_by(label, junk, size)).relu(),
        confused_count=found.confused_count.index_add(0, label, -listed).relu(),
    )
