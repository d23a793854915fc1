"""The plainest noise model, in which some labels are drawn at random, as a check on the full one.

Where embeddings barely tell the classes apart, a transition matrix can explain the model's own confusions as
wrong labels, and each round then doubts more of them. Such a fit predicts the labels worse than this one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcal_dist.method.audit.noise import NoiseModel
from rcal_dist.method.audit.posterior_mode import posterior_mode
from rcal_dist.method.audit.transitions import FIRST_NOISE_RATE, Transitions

TOLERANCE, STANDARD_ERRORS = 0.01, 3  # A lead in the mean log likelihood must pass both.
RATE_DEVIATION, SIZE_DEVIATION = 3.0, 1.0  # Of the priors on the rate's log odds, and on a class's log size.


class RandomErrors(NamedTuple):
    weights: Tensor  # [terms]
    log_counts: Tensor  # [K]
    rate: Tensor  # The share of the labels that were drawn anew.
    log_likelihood: Tensor  # [B] Of each label.

    @classmethod
    def fit(
        cls, model: NoiseModel, evidence: Tensor, labels: Tensor, member: Tensor, sizes: bool
    ) -> "RandomErrors":
        """With the `model`'s priors. Unless the `sizes` are fitted too, they are the labels' counts."""
        terms, given = len(evidence), model.log_given
        drawn = (model.given / model.given.sum())[labels]

        def model_of(theta: Tensor) -> RandomErrors:
            weights, rate = theta[:terms].float(), theta[terms].sigmoid().float()
            log_counts = given + theta[terms + 1 :].float() if sizes else given
            p = (torch.tensordot(weights, evidence, 1) + log_counts).softmax(1)
            of_label = p.gather(1, labels[:, None])[:, 0].lerp(drawn, rate)
            return cls(weights, log_counts, rate, of_label.clamp_min(1e-30).log())

        free = len(given) if sizes else 0
        return model_of(
            posterior_mode(
                lambda theta: -(model_of(theta).log_likelihood @ member),
                start=[*model.weights.tolist(), 0] + [0] * free,
                means=[*model.prior_mean.tolist(), 0] + [0] * free,
                deviations=[*model.prior_deviation.tolist(), RATE_DEVIATION] + [SIZE_DEVIATION] * free,
            )
        )

    def beats(self, log_likelihood: Tensor, member: Tensor) -> bool:
        """Whether it predicts the labels clearly better than a model that gives them this likelihood [B]."""
        lead, share = self.log_likelihood - log_likelihood, member / member.sum().clamp_min(1)
        mean = lead @ share
        return bool(mean > (STANDARD_ERRORS * ((lead - mean) * share).norm()).clamp_min(TOLERANCE))

    def replace(self, model: NoiseModel) -> None:
        """The rate stays above the first guess, since people's mistakes do not show as random ones."""
        model.weights, model.log_counts = self.weights, self.log_counts
        model.transitions = Transitions.at_random(model.given, self.rate.clamp_min(FIRST_NOISE_RATE))
