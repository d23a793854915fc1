"""Step 7 as published: one optimizer learns from the images, and a second from the sampled features.

Only the first one's rates fall. So the backbone learns under a long-tailed head, and the head is balanced
last, on Gaussians that the β term has kept valid.

ZeRO cannot give a weight to two optimizers. So the head is the sum of two weights, each of which gets the
gradient of one loss, and has its own rate and momentum. Their sum takes the steps of both optimizers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.tasks.finetune import Finetune


class TwoOptimizers(Finetune):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.second = nn.ParameterDict(
            {name: torch.zeros_like(p) for name, p in self.head.named_parameters()}
        )

    def image_logits(self, features: Tensor) -> Tensor:
        weight, bias = self.second["weight"].detach(), self.second["bias"].detach()
        return F.linear(self.head.standardised(features), self.head.weight + weight, self.head.bias + bias)

    def sampled_logits(self, z: Tensor) -> Tensor:
        return self.head(z).detach() + F.linear(
            self.head.standardised(z), self.second["weight"], self.second["bias"]
        )

    @torch.no_grad()
    def after_training(self) -> None:
        for name, parameter in self.head.named_parameters():
            parameter.add_(self.second[name])
