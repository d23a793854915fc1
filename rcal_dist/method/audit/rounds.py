"""The audit's alternating fit. Time grows with N × K, and memory with N + K.

A rank examines its own rows. All ranks then hold a few numbers for every row, and fit the same models.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.class_means import ClassMeans, Labelled, Own, class_means
from rcal_dist.method.audit.evidence import Fit, Ridge, Rows, Scorer, Term
from rcal_dist.method.audit.junk import JunkFeatures, junk_probability, less_looseness
from rcal_dist.method.audit.labelled import LabelledSet, gather_columns
from rcal_dist.method.audit.names import NameFit, NameLevels
from rcal_dist.method.audit.noise import Beliefs, NoiseModel
from rcal_dist.method.audit.noise_fit import NoiseFit
from rcal_dist.method.audit.space import blocks, sample_rows
from rcal_dist.method.audit.transitions import sum_by
from rcal_dist.method.trust import fitting_weight

# Junk waits for the flips: a rare class lies far from its own mean while a large one's rows are still in it.
FLIP_ROUNDS, JUNK_ROUNDS = 2, 3
JUNK_ROWS = 65_536
ANCHOR_ROWS = 20.0  # This many verified rows can count for as much as all the others under their label.


class Classifiers(NamedTuple):
    """What a round fits to the weighted labels."""

    weighted: Labelled
    scorers: list[Scorer]  # One for each evidence term.
    means: ClassMeans
    junk_ridge: Ridge  # Predicts the last round's probability of junk.

    def evidence(self, rows: Rows) -> Tensor:
        """[terms, B, K]"""
        return torch.stack([scorer(rows) for scorer in self.scorers])


class Examined(NamedTuple):
    """What a pass finds for each of the L rows."""

    predicted: Tensor  # The class that it looks most like, whatever its label and the classes' sizes.
    support: Tensor  # Its likelihood ratio of its label's class to that one.
    beliefs: Beliefs
    features: JunkFeatures | None = None  # These two are only for the rounds that find junk.
    name_fit: NameFit | None = None


class Fitted(NamedTuple):
    classifiers: Classifiers
    model: NoiseModel
    rows: Examined
    junk: Tensor  # [L]
    levels: NameLevels | None
    weak: bool  # The embeddings could support only a model of random errors.

    @property
    def distance(self) -> Tensor:
        """[L]: to the mean of the likeliest class."""
        assert self.rows.features
        return self.rows.features.distance


def fit_rounds(data: LabelledSet, terms: Sequence[Term], is_copy: Tensor, random_only: bool) -> Fitted:
    counts = data.label_counts
    # A hundred copies of one placeholder say nothing of how much other junk there is.
    distinct = (~data.verified & ~is_copy).nonzero()[:, 0]
    junk_sample = distinct[sample_rows(len(distinct), JUNK_ROWS, data.seed)]
    priors = [(term.first_weight, term.prior_mean, term.prior_deviation) for term in terms]
    possible = (counts > 0) | bool(data.names)  # A name can speak for a class that no label does.
    model = NoiseModel(counts, possible, *torch.tensor(priors, dtype=torch.float32).T)
    beliefs, trust, junk = None, torch.ones(len(data)), torch.zeros(len(data))
    contradiction, sample = torch.zeros(data.num_classes), data.sample(max(data.block_rows, 1024))
    noise = NoiseFit(model, data, sample, random_only)
    for finds_junk in [False] * FLIP_ROUNDS + [True] * JUNK_ROUNDS:
        rows = None  # The last round's holds a hundred bytes a row.
        weight = _boost_verified(data, trust * data.share, contradiction)
        classifiers = _fit_classifiers(data, terms, weight, junk)
        sampled = data.rows(sample, classifiers.weighted.weight)
        noise.update(torch.cat([classifiers.evidence(block) for _, block in sampled], 1), beliefs, junk)
        rows = _examine(data, classifiers, model, junk if finds_junk else None)
        levels = rows.name_fit and NameLevels.of(rows.name_fit, 1 - junk, data.num_classes)
        if rows.features:
            junk = _junk(data, rows.features, rows.name_fit, levels, junk_sample)
        beliefs = rows.beliefs
        trust = fitting_weight(beliefs.wrong) * (1 - junk)
        contradiction = contradiction.maximum(_contradiction(data, rows.support))
    assert rows
    return Fitted(classifiers, model, rows, junk, levels, weak=noise.random_only and not random_only)


def _junk(
    data: LabelledSet,
    features: JunkFeatures,
    named: NameFit | None,
    levels: NameLevels | None,
    sample: Tensor,
) -> Tensor:
    """[L]. What the user excludes is junk, whatever the fit says."""
    if not len(sample):
        return torch.zeros(len(data))
    excluded = torch.zeros(len(data))
    if named and levels:
        by_name, understood = levels.junk_evidence(named), levels.understood[named.classes]
        features = features._replace(by_name=by_name, understood=understood)
        excluded = named.excluded.sigmoid()
    junk = junk_probability(features, data.labels, data.label_counts, sample) * data.informative
    return (junk + (1 - junk) * excluded) * ~data.verified


def _contradiction(data: LabelledSet, support: Tensor) -> Tensor:
    """[K], from 0 to 1: how far each label's verified rows look like other classes."""
    against = sum_by(data.labels, data.verified * (1 - support), data.num_classes)
    return (against / sum_by(data.labels, data.verified, data.num_classes).clamp_min(1)) ** 2


def _boost_verified(data: LabelledSet, trust: Tensor, contradiction: Tensor) -> Tensor:
    """Weights [L] with each label's total kept. Verified rows outweigh the rest only where they disagree.

    Elsewhere they would drag the class's mean away, because people check the hard rows.
    """
    labels, size = data.labels, data.num_classes
    totals, anchors = sum_by(labels, trust, size), sum_by(labels, data.verified, size)
    boost = (contradiction * (totals - anchors) / (anchors / 2).clamp_min(ANCHOR_ROWS)).clamp_min(1)
    weight = trust * torch.where(data.verified, boost[labels], 1)
    return weight * (totals / sum_by(labels, weight, size).clamp_min(1e-9))[labels]


def _fit_classifiers(data: LabelledSet, terms: Sequence[Term], weight: Tensor, junk: Tensor) -> Classifiers:
    weighted, own = Labelled(data.embeddings, data.labels, weight, data.num_classes), data.own_rows
    means = class_means(weighted, own, data.all_reduce)
    # Whitening is linear, so it is applied to the sums and not to each row. The last sum is the junk's.
    sums = torch.zeros(data.num_classes + 1, data.embeddings.shape[1])
    for at, z in blocks(data.embeddings, own):
        scaled = data.space.centre(z).div_(data.length[at, None])
        sums[-1] += junk[at] @ scaled
        sums.index_add_(0, data.labels[at], scaled.mul_(weight[at, None]))
    sums = data.all_reduce(sums) @ data.space.whiten
    fit = Fit(
        space=data.space,
        num_rows=len(data),
        sums=sums[:-1],
        weight_sums=means.weight_sums,
        ids=data.ids[own],
        labels=data.labels[own],
        weight=weight[own],
        all_reduce=data.all_reduce,
    )
    junk_ridge = Ridge(data.space, sums[-1:], junk.sum()[None])
    return Classifiers(weighted, [term.fit(fit) for term in terms], means, junk_ridge)


def _examine(data: LabelledSet, classifiers: Classifiers, model: NoiseModel, junk: Tensor | None) -> Examined:
    """`junk` is the last round's, or None if this round does not look for any."""
    names, means, shares = data.names, classifiers.means, data.label_counts / len(data)

    def columns(at: Tensor, rows: Rows) -> list[Tensor]:
        labels, evidence = rows.labels, classifiers.evidence(rows)
        logits, cosines = model.logits(evidence), evidence[0]  # The first term is the nearest mean.
        p, q, of_label = model.posterior(logits, labels, data.verified[at])
        highest, predicted = logits.max(1)
        support = (logits.gather(1, labels[:, None])[:, 0] - highest).exp()
        of_classes = [predicted, support, *Beliefs.of(q, labels)]
        if junk is None:
            return of_classes

        (of_likeliest, likeliest), units = q.max(1), F.normalize(rows.z)
        under_random_label = model.transitions.likelihood(data.shuffled_labels[at]).mul_(p)
        decoy = under_random_label.scatter_(1, likeliest[:, None], -1).max(1).indices
        weight = rows.own(torch.ones(len(labels), 1))[:, 0]
        own = Own(labels, weight, torch.linalg.vecdot(units, rows.own(units)) if rows.mates else weight)
        features = JunkFeatures(
            distance=means.distance(units, likeliest, own),
            decoy_distance=means.distance(units, decoy, own),
            whitened_distance=-cosines.gather(1, likeliest[:, None])[:, 0],
            whitened_decoy_distance=-cosines.gather(1, decoy[:, None])[:, 0],
            like_junk=classifiers.junk_ridge.left_out(rows, torch.zeros_like(labels), junk[at])[:, 0],
            random_label=(shares[labels] / of_label).log(),
            misplaced=(1 - of_likeliest) * (1 - junk[at]),
            by_name=torch.zeros(len(labels)),
            understood=torch.zeros(len(labels)),
        )
        return [*of_classes, *features, likeliest, decoy, *(names.fit(rows, likeliest) if names else ())]

    pieces = ((at, columns(at, rows)) for at, rows in data.rows(data.own_rows, classifiers.weighted.weight))
    found = iter(gather_columns(pieces, len(data), data.all_reduce))
    examined = Examined(next(found), next(found), Beliefs(*(next(found) for _ in Beliefs._fields)))
    if junk is None:
        return examined
    features = JunkFeatures(*(next(found) for _ in JunkFeatures._fields))
    features = less_looseness(features, next(found), next(found), data.labels)
    return examined._replace(features=features, name_fit=NameFit(*found) if names else None)
