"""Step 7 as published: one optimizer learns from the images, and a second from the sampled features.

Only the first one's rates fall. So the backbone learns under a long-tailed head, and the head is balanced
last, on Gaussians that the β term has kept valid.

ZeRO cannot give a weight to two optimizers. So the head is the sum of two weights, each of which gets the
gradient of one loss, and has its own rate and momentum. Their sum takes the steps of both optimizers.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.config import schema
from rcal_dist.models.classifier import Classifier
from rcal_dist.tasks.finetune import Finetune
from rcal_dist.tasks.supervision import Draws, Targets
from rcal_dist.training.optimizer import PAPER_STEPS, ParamGroup, make_optimizer

AT_ONCE = 16  # The last steps are taken this many at a time: on as many batches, at as many times the rate.


class TwoOptimizers(Finetune):
    def __init__(
        self,
        model: Classifier,
        targets: Targets,
        settings: schema.Finetune,
        *more: Any,
        steps: int,
        seed: int,
    ) -> None:
        super().__init__(model, targets, settings, *more)
        self.second = nn.ParameterDict(
            {name: torch.zeros_like(p) for name, p in self.head.named_parameters()}
        )
        self.settings, self.seed, self.steps_short = settings, seed, PAPER_STEPS - steps

    def image_logits(self, features: Tensor) -> Tensor:
        weight, bias = self.second["weight"].detach(), self.second["bias"].detach()
        return F.linear(self.head.standardised(features), self.head.weight + weight, self.head.bias + bias)

    def sampled_logits(self, z: Tensor) -> Tensor:
        own = F.linear(self.head.standardised(z), self.second["weight"], self.second["bias"])
        return self.head(z).detach() + own

    def after_training(self) -> None:
        self._catch_up()
        with torch.no_grad():
            for name, parameter in self.head.named_parameters():
                parameter.add_(self.second[name])

    def _catch_up(self) -> None:
        """After a short schedule, the second optimizer takes the steps that it lacks of the paper's.

        A higher rate in training would not do: under a balanced head, the backbone takes up the class prior.
        """
        draw = replace(cast(Draws, self.draw), mixup_alpha=None, embeddings=None)
        rows, random = (
            np.zeros(AT_ONCE * self.settings.batch_size, np.int64),
            np.random.default_rng(self.seed),
        )
        optimizer = make_optimizer("sgd", ParamGroup(self.second, AT_ONCE * self.settings.sampled_lr, 0))
        for _ in range(self.steps_short // AT_ONCE):
            batch = draw(rows, slice(0, None), random)
            z, labels = (batch[name].to(self.log_prior.device) for name in ("z", "z_labels"))
            optimizer.zero_grad()
            (self.sampled_weight * F.cross_entropy(self.sampled_logits(z), labels)).backward()
            optimizer.step()
