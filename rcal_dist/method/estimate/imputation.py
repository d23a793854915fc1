"""Draws of each image's true class, and how far a score on them may be off.

The witness is the audit, which has never seen the model's predictions. A backbone that has trained may know
more than that audit, and then a second one has the predictions as one more term.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcal_dist.method.audit import Audit, Names, Repeats, audit
from rcal_dist.method.audit.evidence import stored_logits
from rcal_dist.method.audit.shares import first_of_each

DRAWS, NO_CLASS = 64, -1
# Without names the audit has only the model's own features, so its mistakes excuse the model's. Its log odds
# that a label is wrong are then lowered by this.
CAUTION = 0.6
ODDS_ERROR = 1.2  # The standard error of those log odds.
# Standard errors, as shares of the fall in the score if all labels are right, and if the disputed ones are.
CORRECTION_ERROR, DISPUTE_ERROR = 0.04, 0.7
# People confuse the classes that a model confuses, and no audit can tell who erred. So this share of the rise
# in the score, were the model right wherever the audit names its second choice, is a standard error too.
LOOK_ALIKE_ERROR = 0.15


class Observed(NamedTuple):
    """N images that the model did not train on."""

    features: Tensor  # [N, D]
    logits: Tensor  # [N, K] As if all classes were equally common.
    labels: Tensor  # [N]
    exact: Tensor  # [N] bool: the label is the true class.
    groups: Tensor  # [N]
    names: Names | None = None  # By these rows.


class Witness(NamedTuple):
    """Each is [N]."""

    wrong: Tensor  # The probability that the image is of another class, or of none.
    junk: Tensor
    of_alternative: Tensor
    alternative: Tensor

    @classmethod
    def of(cls, found: Audit) -> "Witness":
        """An audit that has no information takes the labels as they are."""
        wrong, junk, of_alternative = (found.before_decisions * found.informative).T
        return cls(wrong, junk, of_alternative, found.alternative_label)


class Imputation(NamedTuple):
    draws: Tensor  # [N, DRAWS] True classes, or NO_CLASS.
    blind_draws: Tensor  # The same from the logits alone.
    systematic_error: Tensor  # [K + 1] The deviation of each recall, and of their mean, that draws miss.
    noise: float  # The share of the labels that name another class.


def examine(rows: Observed, with_logits: bool = False, seed: int = 0) -> Audit:
    """The audit of these rows alone."""
    repeats = Repeats(first_of_each(rows.groups), torch.full_like(rows.labels, -1))
    terms = [stored_logits(rows.logits.numpy())] if with_logits else []
    given = rows.features.numpy(), rows.labels, rows.exact, rows.logits.shape[1]
    return audit(*given, torch.arange, lambda sums: sums, seed, terms, rows.names, repeats)


def impute(
    rows: Observed,
    predicted: Tensor,
    witnesses: Sequence[Witness],
    seed: int = 0,
    disputed: Tensor | None = None,
) -> Imputation:
    """The first witness alone says what is junk. `disputed` [N]: the label may be right after all."""
    size, counts = rows.logits.shape[1], rows.labels.bincount(minlength=rows.logits.shape[1])
    given, member = F.one_hot(rows.labels, size + 1).float(), 1 - witnesses[0].junk * ~rows.exact
    blind = (rows.logits + (counts + 0.5).log()).softmax(1)

    def with_junk(classes: Tensor) -> Tensor:
        return torch.cat([classes * member[:, None], 1 - member[:, None]], 1)

    def shifted(outcomes: Tensor, log_odds: float) -> Tensor:
        return F.normalize(outcomes * (log_odds * (1 - given)).exp(), p=1)

    def recalls(outcomes: Tensor) -> Tensor:
        hits = predicted.bincount(outcomes.gather(1, predicted[:, None])[:, 0], size)
        by_class = hits / outcomes[:, :-1].sum(0).clamp_min(1e-9)
        return torch.cat([by_class, by_class[counts > 0].mean()[None]])

    caution = 0 if rows.names else CAUTION
    each = [shifted(with_junk(_posterior(w, given[:, :-1], blind, rows.exact)), -caution) for w in witnesses]
    posterior = sum(each[1:], each[0]) / len(each)
    as_given = posterior if disputed is None else posterior.lerp(given, disputed[:, None])
    errors = [
        (recalls(shifted(posterior, ODDS_ERROR)) - recalls(shifted(posterior, -ODDS_ERROR))) / 2,
        (recalls(each[0]) - recalls(each[-1])) / 2,
        (recalls(posterior) - recalls(given)) * CORRECTION_ERROR,
        (recalls(posterior) - recalls(as_given)) * DISPUTE_ERROR,
        (recalls(posterior) - recalls(_conceded(posterior, rows, predicted))) * LOOK_ALIKE_ERROR,
    ]
    random = torch.Generator().manual_seed(seed)

    def draw(outcomes: Tensor) -> Tensor:
        classes = outcomes.multinomial(DRAWS, replacement=True, generator=random)
        return classes.masked_fill(classes == size, NO_CLASS)

    noisy = posterior[~rows.exact, :-1]
    noise = (noisy * (1 - given[~rows.exact, :-1])).sum() / noisy.sum().clamp_min(1)
    return Imputation(draw(posterior), draw(with_junk(blind)), torch.stack(errors).norm(dim=0), float(noise))


def _conceded(posterior: Tensor, rows: Observed, predicted: Tensor) -> Tensor:
    """With the probability of the model's second choice moved to its first."""
    first = predicted[:, None]
    second = rows.logits.scatter(1, first, -torch.inf).argmax(1, keepdim=True)
    moved = posterior.gather(1, second) * ~rows.exact[:, None]
    return posterior.scatter_add(1, second, -moved).scatter_add_(1, first, moved)


def _posterior(witness: Witness, given: Tensor, blind: Tensor, exact: Tensor) -> Tensor:
    """[N, K], given that an image is of some class. An audit names two; the logits place the rest."""
    wrong, junk, of_alternative, alternative = witness
    named = torch.zeros_like(given).scatter_(1, alternative[:, None], 1)
    others = F.normalize((blind + 1e-12) * (1 - given) * (1 - named), p=1, eps=1e-30)
    rest = (wrong - junk - of_alternative).relu()
    joint = (1 + 1e-6 - wrong[:, None]) * given + of_alternative[:, None] * named + rest[:, None] * others
    return given.where(exact[:, None], F.normalize(joint, p=1))
