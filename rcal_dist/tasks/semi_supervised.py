"""Fine-tuning on targets that an averaged teacher revises (Tarvainen and Valpola, 2017; Sohn et al., 2020).

The teacher sees a weak view. If its prediction and the audit say that the label is wrong with probability p,
the target is 1 − p on the label and p on the teacher's other classes. The student learns it on a harder view.
Targets are not thresholded or sharpened, because the rare classes would lose most by that.
"""

import copy
from collections.abc import Collection
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rcal_dist.config import schema
from rcal_dist.config.recipes import Part
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.method.audit import Reviser
from rcal_dist.models.classifier import Classifier
from rcal_dist.tasks.finetune import Finetune
from rcal_dist.tasks.supervision import Targets, log_prior
from rcal_dist.training.optimizer import averaging_momentum


class SemiSupervised(Finetune):
    def __init__(
        self,
        model: Classifier,
        targets: Targets,
        settings: schema.Finetune,
        parts: Collection[Part],
        embeddings: NDArray[np.floating] | None,
        sampled: NDArray[np.floating] | None,
        squared_length: float,
        reviser: Reviser,
        steps: int,
    ) -> None:
        """The audit's `targets` give the class prior until the first epoch ends."""
        super().__init__(model, targets, settings, parts, embeddings, sampled, squared_length)
        view = self.views["images"]
        self.views = {
            "images": view._replace(colour=True, keep_hue=True),
            "weak": view._replace(strong=False),
        }
        self.teacher = nn.Sequential(*copy.deepcopy((model.encoder, model.head))).requires_grad_(False)
        self.reviser, self.momentum, self.passes = reviser, averaging_momentum(steps), settings.accumulation
        self.balanced, self.pseudo_labels = "balanced_loss" in parts, "pseudo_labels" in parts
        self.batch_size = settings.batch_size
        self.shares = nn.Buffer(torch.zeros(len(model.classes)))  # Of the targets, summed over an epoch.

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        ids = batch["ids"]
        targets = self.reviser(self.teacher(batch["weak"]), ids)
        if not self.pseudo_labels:
            targets *= self.reviser.labels[ids, None] == torch.arange(len(self.shares), device=ids.device)
        own = len(batch.get("lambda", ids))  # Mixup may have borrowed a partner from another rank.
        self.shares.add_(targets[:own].mean(0) / self.passes)
        return targets

    def after_step(self) -> None:
        """θ_teacher ← m θ_teacher + (1 − m) θ_student, for what is trained."""
        student = *self.encoder.parameters(), *self.head.parameters()
        pairs = zip(self.teacher.parameters(), student, strict=True)
        averages, weights = zip(*(pair for pair in pairs if pair[1].requires_grad), strict=True)
        torch._foreach_lerp_(averages, weights, 1 - self.momentum)

    def after_epoch(self) -> None:
        if self.balanced:
            self.log_prior.copy_(log_prior(self.shares * self.batch_size))
        self.shares.zero_()

    def after_training(self) -> None:
        """The teacher is the result: its BatchNorm statistics are those of images as they come."""
        nn.Sequential(self.encoder, self.head).load_state_dict(self.teacher.state_dict())

    def own_statistics(self) -> list[Tensor]:
        return [*super().own_statistics(), self.shares]

    def train(self, mode: bool = True) -> Self:
        """The teacher has no dropout, but keeps BatchNorm statistics of its own."""
        super().train(mode)
        for module in self.teacher.modules():
            module.training = mode and isinstance(module, nn.modules.batchnorm._BatchNorm)
        return self
