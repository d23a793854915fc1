"""Where several people have labelled an image, their disagreement is evidence of a wrong label."""

import torch
from torch import Tensor

from rcal_dist.method.audit.noise import Beliefs
from rcal_dist.method.audit.transitions import sum_by

KINDS, PRIOR_ROWS = 3, 2.0


def with_agreement(beliefs: Beliefs, agreement: Tensor) -> Beliefs:
    """`agreement` [N] is a kind of row: labelled once, unanimously, or with dissent.

    Each kind's odds are multiplied by how much commoner it is among the wrong labels than among the right
    ones, as the other evidence has them. So a kind that says nothing changes nothing.
    """
    usual = PRIOR_ROWS * sum_by(agreement, torch.ones(len(agreement)), KINDS) / len(agreement)
    wrong, right = (sum_by(agreement, each, KINDS) + usual for each in (beliefs.wrong, 1 - beliefs.wrong))
    ratio = (wrong / wrong.sum() / (right / right.sum()))[agreement]
    scale = ratio / (ratio * beliefs.wrong + 1 - beliefs.wrong)
    return beliefs._replace(wrong=beliefs.wrong * scale, of_alternative=beliefs.of_alternative * scale)
