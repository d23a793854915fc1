"""Draws of each image's true class, and how far a score on them may be off.

The witnesses are audits. One has never seen the model's predictions, so it does not share their blind spots,
but it may know less than the model. The other has them as one more term, and may believe them too much.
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
ODDS_ERROR = 0.7  # The standard error of the audit's log odds that a label is wrong.
DISPUTE_ERROR = 0.7  # As a share of the fall in the score if the disputed labels are right.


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
    size, member = rows.logits.shape[1], 1 - witnesses[0].junk * ~rows.exact
    given, counts = F.one_hot(rows.labels, size).float(), rows.labels.bincount(minlength=size)
    blind = (rows.logits + (counts + 0.5).log()).softmax(1)
    each = [_posterior(witness, given, blind, rows.exact) for witness in witnesses]
    posterior = sum(each[1:], each[0]) / len(each)

    def recalls(classes: Tensor, odds: float = 0) -> Tensor:
        """With the log odds of a wrong label raised by `odds`."""
        members = F.pad(classes * member[:, None], (0, 1))
        members[:, -1] = 1 - member
        members = F.normalize(members * (odds * (1 - F.pad(given, (0, 1)))).exp(), p=1)[:, :-1]
        hits = predicted.bincount(members.gather(1, predicted[:, None])[:, 0], size)
        by_class = hits / members.sum(0).clamp_min(1e-9)
        return torch.cat([by_class, by_class[counts > 0].mean()[None]])

    by_rate = (recalls(posterior, ODDS_ERROR) - recalls(posterior, -ODDS_ERROR)) / 2
    by_witness = (recalls(each[0]) - recalls(each[-1])) / 2
    as_given = posterior if disputed is None else posterior.lerp(given, disputed[:, None])
    error = torch.stack([by_rate, by_witness, DISPUTE_ERROR * (recalls(posterior) - recalls(as_given))]).norm(
        dim=0
    )
    random = torch.Generator().manual_seed(seed)

    def draw(probabilities: Tensor) -> Tensor:
        classes = probabilities.multinomial(DRAWS, replacement=True, generator=random)
        return classes.where(torch.rand(classes.shape, generator=random) < member[:, None], NO_CLASS)

    noisy = member * ~rows.exact
    noise = noisy @ (1 - (posterior * given).sum(1)) / noisy.sum().clamp_min(1)
    return Imputation(draw(posterior), draw(blind), error, float(noise))


def _posterior(witness: Witness, given: Tensor, blind: Tensor, exact: Tensor) -> Tensor:
    """[N, K], given that an image is of some class. An audit names two; the logits place the rest."""
    wrong, junk, of_alternative, alternative = witness
    named = torch.zeros_like(given).scatter_(1, alternative[:, None], 1)
    others = F.normalize((blind + 1e-12) * (1 - given) * (1 - named), p=1, eps=1e-30)
    rest = (wrong - junk - of_alternative).relu()
    joint = (1 + 1e-6 - wrong[:, None]) * given + of_alternative[:, None] * named + rest[:, None] * others
    return given.where(exact[:, None], F.normalize(joint, p=1))
