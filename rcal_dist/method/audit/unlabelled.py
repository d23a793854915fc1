"""Rows without a label: a suggested class for each, or the finding that it is of none."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.class_means import Own
from rcal_dist.method.audit.evidence import Rows
from rcal_dist.method.audit.findings import Audit
from rcal_dist.method.audit.junk import deviations
from rcal_dist.method.audit.junk_detector import junk_detector
from rcal_dist.method.audit.labelled import CELLS, LabelledSet, gather_columns
from rcal_dist.method.audit.names import Names
from rcal_dist.method.audit.rounds import Fitted
from rcal_dist.method.audit.space import AllReduce, Embeddings, blocks


def guess_labels(names: Names, labels: Tensor, own_ids: Tensor, all_reduce: AllReduce) -> Tensor:
    """The labels [N], where a class that has none also takes the unlabelled rows that its name fits best.

    This rank reads the unlabelled rows `own_ids`.
    """
    empty = labels[labels >= 0].bincount(minlength=names.num_classes) == 0
    if not empty.any():
        return labels
    rows = blocks(names.images, own_ids, CELLS // len(empty))
    (best,) = gather_columns(((ids, [names.logits(x).argmax(1)]) for ids, x in rows), len(labels), all_reduce)
    return torch.where((labels < 0) & empty[best], best, labels)


def add_unlabelled(
    found: Audit,
    fitted: Fitted,
    data: LabelledSet,
    embeddings: Embeddings,
    labels: Tensor,
    own_ids: Tensor,
) -> Audit:
    """From the findings for `data` to those for all N rows. This rank reads the unlabelled rows `own_ids`."""
    classifiers, model, levels, names = fitted.classifiers, fitted.model, fitted.levels, data.names
    matrix, bias = junk_detector(classifiers.weighted, classifiers.means, found.outlier_probability)

    def columns(ids: Tensor, z: Tensor) -> list[Tensor]:
        zeros, units = torch.zeros(len(z)), F.normalize(z)
        rows = Rows(ids, z, data.space.unit(z), labels=zeros.long(), weight=zeros, leverage=zeros)
        rows = names.name(rows) if names else rows
        probability, best = (model.logits(classifiers.evidence(rows)) + model.log_counts).softmax(1).max(1)
        log_odds = bias - (units @ matrix.T).amax(1)
        if names and levels:
            name_fit = names.fit(rows, best)
            log_odds = torch.logaddexp(log_odds + levels.junk_evidence(name_fit), name_fit.excluded)
        junk = log_odds.sigmoid() * data.informative
        distance = classifiers.means.distance(units, best, Own(best, zeros, zeros))
        return [best, probability * (1 - junk), distance, junk]

    pieces = ((ids, columns(ids, z)) for ids, z in blocks(embeddings, own_ids, data.block_rows))
    suggested, probability, distance, junk = gather_columns(pieces, len(labels), data.all_reduce)
    unlabelled = {
        "score": junk,
        "outlier_probability": junk,
        "mislabelled": torch.zeros(len(labels), dtype=torch.bool),
        "outlier": junk > 0.5,
        "alternative_label": suggested,
        "alternative_probability": probability,
        "outlier_score": deviations(distance, among=fitted.distance),
        "weight": torch.zeros(len(labels)),
    }
    given = ~data.guessed
    merged = {
        name: rest.index_copy(0, data.ids[given], getattr(found, name)[given])
        for name, rest in unlabelled.items()
    }
    return replace(found, **merged)
