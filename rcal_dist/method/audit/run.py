"""The whole audit: fit the labelled rows, and suggest a class for the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rcal_dist.method.audit.agreement import with_agreement
from rcal_dist.method.audit.evidence import EMBEDDING_TERMS, Term, second_features
from rcal_dist.method.audit.findings import Audit, make_findings
from rcal_dist.method.audit.junk import deviations
from rcal_dist.method.audit.labelled import LabelledSet, labelled_set
from rcal_dist.method.audit.names import Names
from rcal_dist.method.audit.overlap import overlaps
from rcal_dist.method.audit.rounds import Fitted, fit_rounds
from rcal_dist.method.audit.space import AllReduce, Embeddings, Subset, fit_space
from rcal_dist.method.audit.transitions import sum_by
from rcal_dist.method.audit.unlabelled import add_unlabelled, guess_labels

SECOND_DIM = 256  # Of the space for the image-text model's features.


class Repeats(NamedTuple):
    """Each is [N]."""

    group: Tensor  # The first row of those that show the same thing.
    duplicate_of: Tensor  # The first row that this one is a copy of, or −1.


def audit(
    embeddings: Embeddings,
    labels: Tensor,
    verified: Tensor,
    num_classes: int,
    split_rows: Callable[[int], Tensor],
    all_reduce: AllReduce,
    seed: int,
    extra_terms: Sequence[Term] = (),
    names: Names | None = None,
    repeats: Repeats | None = None,
    agreement: Tensor | None = None,
    random_only: bool = False,
) -> Audit:
    """Finite embeddings [N, D] of any scale, and labels [N] that are negative where there is none.

    `split_rows(n)` gives this rank's share of n rows. The work is done on the device of `labels`. With
    `random_only`, it does not look for mistakes between similar classes.
    """
    with labels.device:
        groups, copies = repeats or (torch.arange(len(labels)), torch.full_like(labels, -1))
        unlabelled = (labels < 0).nonzero()[:, 0]
        own_unlabelled = unlabelled[split_rows(len(unlabelled))]
        guesses = guess_labels(names, labels, own_unlabelled, all_reduce) if names else labels
        data = labelled_set(
            embeddings, labels, guesses, verified, groups, num_classes, split_rows, all_reduce, seed
        )
        terms = list(EMBEDDING_TERMS)
        if names:
            images = Subset.of(names.images, data.ids)
            space = fit_space(images, data.own_rows, all_reduce, seed, SECOND_DIM)
            terms += [second_features(names.images, space), names.term()]
            data = replace(data, names=names).also_judged_by(images, space)
        fitted = fit_rounds(data, [*terms, *extra_terms], torch.isin(copies[data.ids], data.ids), random_only)
        if agreement is not None and agreement.any():
            beliefs = with_agreement(fitted.rows.beliefs, agreement[data.ids])
            fitted = fitted._replace(rows=fitted.rows._replace(beliefs=beliefs))
        found = _findings(data, fitted)
        if len(unlabelled):
            found = add_unlabelled(found, fitted, data, embeddings, labels, own_unlabelled)
        found = replace(found, duplicate_of=copies, group=groups)
        return Audit(**{name: tensor.cpu() for name, tensor in vars(found).items()})


def _findings(data: LabelledSet, fitted: Fitted) -> Audit:
    labels, size, rows, given = data.labels, data.num_classes, fitted.rows, ~data.guessed
    found = make_findings(
        labels,
        size,
        data.verified | data.guessed,
        rows.beliefs,
        fitted.junk,
        deviations(fitted.distance, among=fitted.distance),
        data.informative,
    )
    confusions = [(rows.predicted, torch.ones(len(data)))]
    if (named := rows.name_fit) and (levels := fitted.levels):
        confusions.append((named.rival, named.of_rival * levels.understood.mean()))
        agrees = sum_by(labels, (named.best == labels) & given, size)
        found = replace(found, name_agrees=agrees, name_understood=levels.understood)
    overlaps_with = overlaps(labels, (1 - found.score) * data.informative, confusions, size)
    weak = torch.tensor(fitted.weak and data.informative)
    return replace(found, overlaps_with=overlaps_with, term_weights=fitted.model.weights, weak=weak)
