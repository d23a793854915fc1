"""The class names as a witness: which class an image is of, and whether it is of any.

Logits are the image-text model's own. In those units, the good images of very different sets are spread alike
about their class's level, and junk lies several logits lower.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit.evidence import Fit, Rows, Scorer, Term
from rcal_dist.method.audit.space import Embeddings, read
from rcal_dist.method.audit.transitions import quantile_by, sum_by
from rcal_dist.method.phrases import EXCLUDED, GENERAL

# The logistic distributions of how far a name's logit lies below its class's level.
MEMBER_SCALE, JUNK_DROP, JUNK_SCALE = 1.2, 6.0, 1.5
BEST_SHARE = 0.1  # A class's level is read from its best images, since most of the others may be junk.
PRIOR_ROWS = 3.0
# "A packet of X" fits most pictures of X nearly as well as "X" does, so it has to win by a margin.
EXCLUSION_MARGIN, EXCLUSION_SLOPE = 2.0, 2.0


class NameFit(NamedTuple):
    """Each is [N]."""

    classes: Tensor  # The row's likeliest class, by all the evidence.
    logit: Tensor  # Of that class's name.
    best: Tensor  # The class whose name fits best.
    rival: Tensor  # The best besides `classes`.
    of_rival: Tensor  # Its probability, by the names alone.
    excluded: Tensor  # The log odds that the row shows something that the user excludes.


@dataclass(frozen=True)
class Names:
    images: Embeddings  # [N, D] Of unit length, by the dataset's id.
    phrases: Tensor  # [P, D] Scaled, so that products with the images are logits.
    owners: Tensor  # [P] Each phrase's class, or EXCLUDED, or GENERAL.

    @property
    def num_classes(self) -> int:
        return int(self.owners.max()) + 1

    def logits(self, features: Tensor) -> Tensor:
        """[B, D] → [B, K]. A class with several descriptions takes the best."""
        named = self.owners >= 0
        each = features @ self.phrases[named].T
        if each.shape[1] == self.num_classes:
            return each
        best = each.new_full((len(each), self.num_classes), -math.inf)
        return best.scatter_reduce_(1, self.owners[named].expand_as(each), each, "amax")

    def name(self, rows: Rows) -> Rows:
        return rows._replace(named=self.logits(read(self.images, rows.ids)))

    def fit(self, rows: Rows, classes: Tensor) -> NameFit:
        features, logits = read(self.images, rows.ids), rows.named
        top, best = logits.max(1)
        excluded, general = (self._best(features, kind) for kind in (EXCLUDED, GENERAL))
        wanted = general.maximum(top + EXCLUSION_MARGIN)  # The general phrases stand in for names like codes.
        of_rival, rival = logits.softmax(1).scatter_(1, classes[:, None], 0).max(1)
        logit = logits.gather(1, classes[:, None])[:, 0]
        return NameFit(classes, logit, best, rival, of_rival, EXCLUSION_SLOPE * (excluded - wanted))

    def _best(self, features: Tensor, kind: int) -> Tensor:
        return F.pad(features @ self.phrases[self.owners == kind].T, (0, 1), value=-math.inf).amax(1)

    def term(self) -> Term:
        def fit(labelled: Fit) -> Scorer:
            sizes = labelled.weight_sums
            means = labelled.class_sums(self.images) / sizes[:, None].clamp_min(1e-9)
            offsets = midpoints(self.logits, means, sizes)
            return lambda rows: rows.named - offsets

        return Term(fit, prior_mean=0.5, prior_deviation=1)


def midpoints(logits_of: Callable[[Tensor], Tensor], means: Tensor, sizes: Tensor) -> Tensor:
    """[K]: each name's logit halfway between its own class's mean [K, D] and the others'.

    Some names score high on every image, and others low, so this is taken off.
    """
    own, everywhere, present = torch.zeros(len(sizes)), torch.zeros(len(sizes)), sizes > 0
    for classes in present.nonzero()[:, 0].split(256):
        logits = logits_of(means[classes])
        logits = logits - logits.mean(1, keepdim=True)
        own[classes] = logits.gather(1, classes[:, None])[:, 0]
        everywhere += logits.sum(0)
    others = (everywhere - own) / (present.sum() - present.long()).clamp_min(1)
    usual_gap = (own - others)[present].median().nan_to_num()
    return others + (sizes * (own - others) + PRIOR_ROWS * usual_gap) / (sizes + PRIOR_ROWS) / 2


class NameLevels(NamedTuple):
    """What is known of each name. Both are [K]."""

    level: Tensor  # Its logit on a typical image of its class.
    understood: Tensor  # From 0 to 1: Youden's J of taking an image for the class if this is its best name.

    @classmethod
    def of(cls, rows: NameFit, member: Tensor, size: int) -> Self:
        """`member` [N] is each row's probability of being no junk."""
        classes, counts = rows.classes, rows.classes.bincount(minlength=size)
        hits, totals = (sum_by(classes, each, size) for each in (member * (rows.best == classes), member))
        false_alarms = sum_by(rows.best, member, size) - hits
        skill = hits / totals.clamp_min(1e-6) - false_alarms / (totals.sum() - totals).clamp_min(1)
        usual = skill[totals > 0].mean().nan_to_num().relu()
        own = (totals * skill + PRIOR_ROWS * usual).relu() / (totals + PRIOR_ROWS)
        # One of many meaningless names can suit its class by luck, so the other names have a say.
        understood = (own * usual).sqrt()

        top = -quantile_by(classes, -rows.logit, BEST_SHARE, size)
        # Names that are understood share a level, so a class that is all junk cannot hide behind its own.
        offset = (top - top[counts > 0].median()) * counts / (counts + PRIOR_ROWS) * (1 - understood)
        return cls(_median(rows.logit - offset[classes], member) + offset, understood)

    def junk_evidence(self, rows: NameFit) -> Tensor:
        """[N]: the log likelihood ratio of junk against a member. A name counts if it is understood."""
        drop = (self.level[rows.classes] - rows.logit).relu()
        ratio = _log_logistic(drop - JUNK_DROP, JUNK_SCALE) - _log_logistic(drop, MEMBER_SCALE)
        return self.understood[rows.classes] * ratio


def _log_logistic(x: Tensor, scale: float) -> Tensor:
    return F.logsigmoid(x / scale) + F.logsigmoid(-x / scale) - math.log(scale)


def _median(values: Tensor, weights: Tensor) -> Tensor:
    ordered, order = values.sort()
    return ordered[(weights[order].double().cumsum(0) < weights.sum() / 2).sum().clamp_max(len(values) - 1)]
