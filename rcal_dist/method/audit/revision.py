"""Revise the audit by a trained network: its teacher during training, and a second audit afterwards.

The revised odds that a label is wrong are the geometric mean of the network's odds and the first audit's.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from rcal_dist.method.audit.findings import Audit, make_findings
from rcal_dist.method.audit.noise import Beliefs, NoiseModel
from rcal_dist.method.audit.transitions import Transitions

LEAST_DOUBT = 1e-4
# A network that has trained on a label may have memorised it, so its log odds of an error have a floor.
LEAST_LOG_ODDS = -2.0
NEVER = -1e4


class Reviser(nn.Module):
    """Bayes' rule on a teacher's logits, with the audit's class sizes and transition matrix.

    It holds 21 bytes an image, and is linear in the number of classes.
    """

    def __init__(self, found: Audit, labels: Tensor, verified: Tensor) -> None:
        """`labels` [N] is negative where there is none."""
        super().__init__()
        labelled, settled = labels >= 0, verified | ~found.informative
        beliefs, member = _beliefs(found), (1 - found.outlier_probability) * ~found.outlier
        given = labels[labelled].bincount(minlength=len(found.flips)).float()
        possible = (given > 0) | (found.class_sizes > 0)
        noise = NoiseModel(given, possible, *torch.ones(3, 0))  # No terms: only its transitions are used.
        noise.fit_transitions(
            Beliefs(*(column[labelled] for column in beliefs)),
            *(column[labelled] for column in (labels, member, verified)),
        )
        self.labels, self.settled = nn.Buffer(labels), nn.Buffer(settled)
        self.log_odds = nn.Buffer(found.score.logit(LEAST_DOUBT))
        # The probability that a row is of some class, given that its label is wrong or missing.
        self.member = nn.Buffer(
            torch.where(labelled, member * beliefs.wrong / found.score.clamp_min(1e-30), member)
        )
        self.share = nn.Buffer(found.share(labels), persistent=False)
        self.log_sizes = nn.Buffer(noise.log_counts.clamp_min(NEVER))
        for name, tensor in noise.transitions._asdict().items():
            self.register_buffer(name, tensor)

    def forward(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Logits [B, K], as if classes were equally common → each class's probability. The rest is junk's.

        The images of a large group are scaled down by their share.
        """
        given = self.labels[ids, None]
        labels, unlabelled = given.clamp_min(0), logits + self.log_sizes
        transitions = Transitions(*(getattr(self, name) for name in Transitions._fields))
        joint = unlabelled + transitions.likelihood(labels[:, 0]).log().clamp_min(NEVER)
        others = joint.scatter(1, labels, 3 * NEVER)
        own = (others.logsumexp(1, keepdim=True) - joint.gather(1, labels)).clamp_min(LEAST_LOG_ODDS)
        wrong = ((own + self.log_odds[ids, None]) / 2).sigmoid() * ~self.settled[ids, None]
        member = self.member[ids, None]
        revised = (wrong * member * others.softmax(1)).scatter_add(1, labels, 1 - wrong)
        return torch.where(given < 0, member * unlabelled.softmax(1), revised) * self.share[ids, None]


def revise(found: Audit, second: Audit, labels: Tensor, verified: Tensor) -> Audit:
    """`second` is an audit of the trained features. Junk and duplicates stay as they were first `found`."""
    labelled, junk = labels >= 0, found.outlier_probability
    before = _beliefs(found).wrong.logit(LEAST_DOUBT)
    after = second.score.logit(LEAST_DOUBT).maximum(before.clamp_max(LEAST_LOG_ODDS))
    wrong = ((before + after) / 2).sigmoid() * ~verified
    share = second.alternative_probability / second.score.clamp_min(1e-30)
    of_alternative = torch.where(labelled, share * wrong, second.alternative_probability)
    beliefs = Beliefs(wrong, second.alternative_label, of_alternative)
    revised = make_findings(
        labels[labelled],
        len(found.flips),
        verified[labelled],
        Beliefs(*(column[labelled] for column in beliefs)),
        junk[labelled],
        outlier_score=found.outlier_score[labelled],
        informative=bool(found.informative),
    )
    by_row = "score", "mislabelled", "outlier", "weight"
    unchanged = ["outlier_probability", "outlier_score", "duplicate_of", "group", "term_weights"]
    unchanged += ["overlaps_with", "name_agrees", "name_understood"]
    return replace(
        revised,
        **{name: getattr(found, name).masked_scatter(labelled, getattr(revised, name)) for name in by_row},
        **{name: getattr(found, name) for name in unchanged},
        weak=found.weak | second.weak,
        alternative_label=beliefs.alternative,
        alternative_probability=(1 - junk) * of_alternative,
    )


def _beliefs(found: Audit) -> Beliefs:
    """Each row's probabilities, given that it is not junk."""
    member = (1 - found.outlier_probability).clamp_min(1e-6)
    wrong = ((found.score - found.outlier_probability) / member).clamp(0, 1)
    of_alternative = (found.alternative_probability / member).minimum(wrong)
    return Beliefs(wrong, found.alternative_label, of_alternative)
