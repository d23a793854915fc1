"""Fit the noise model, round after round, on a sample of the rows."""

import copy
from dataclasses import dataclass

from torch import Tensor

from rcal_dist.method.audit.labelled import LabelledSet
from rcal_dist.method.audit.noise import Beliefs, NoiseModel
from rcal_dist.method.audit.random_errors import RandomErrors

EM_STEPS, EM_TOLERANCE = 30, 2e-3


@dataclass
class NoiseFit:
    model: NoiseModel
    data: LabelledSet
    sample: Tensor
    random_only: bool  # All errors count as random ones. It becomes so once EM falls behind the baseline.
    baseline: RandomErrors | None = None  # On the first round's evidence, which has doubted no label.

    def update(self, evidence: Tensor, beliefs: Beliefs | None, junk: Tensor) -> None:
        """`evidence` [terms, B, K] is the sample's. The others are the last round's, for all rows."""
        model, data, sample = self.model, self.data, self.sample
        labels, verified, member = data.labels[sample], data.verified[sample], 1 - junk
        # A label that was guessed from the names cannot say how good they are.
        counted = (member * ~data.guessed)[sample]

        def em(model: NoiseModel, sharpen: bool) -> Tensor:
            """Steps on the sample, with the other rows' beliefs as they were → each label's probability."""
            for step in range(EM_STEPS):
                p, q, of_label = model.posterior(model.logits(evidence), labels, verified)
                change = model.step_weights(evidence, p, q, labels, counted, sharpen)
                if beliefs:
                    updated = beliefs.updated(sample, Beliefs.of(q, labels))
                    model.fit_transitions(updated, data.labels, member, data.verified)
                else:  # Until the weights are calibrated, a matrix would take up the model's own confusions.
                    model.fit_rate(of_label, labels)
                if step and change < EM_TOLERANCE:  # The first step has not seen the new transitions.
                    break
            return of_label

        if not self.random_only:
            em(model, sharpen=True)
            if self.baseline:  # Sharpening gives up some likelihood on purpose, so it is undone for this.
                self.random_only = self.baseline.beats(em(copy.copy(model), sharpen=False).log(), counted)
            else:
                self.baseline = RandomErrors.fit(model, evidence, labels, counted, sizes=False)
        if self.random_only:
            RandomErrors.fit(model, evidence, labels, counted, sizes=True).replace(model)
