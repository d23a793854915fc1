"""Step 7: train the encoder f and the linear head h together.

    L = CE(h(f(x̃)) + log π, ỹ) + β ‖f(x̃) − z̃⁰‖² + w · CE(h(z), k),    z ~ N(μ′ₖ, Σ′ₖ)

A tilde is mixup (Zhang et al., 2018). Adding the log class prior π is logit adjustment (Menon et al., 2021).
"""

from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from rcal_dist.config import schema
from rcal_dist.config.recipes import Part
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.data.transforms.views import View
from rcal_dist.models.classifier import Classifier
from rcal_dist.tasks.supervision import Draws, Targets, log_prior, mixup, sampling_rates
from rcal_dist.training.task import Metrics, Task

MIN_CROP_AREA = 0.35


class Finetune(Task):
    def __init__(
        self,
        model: Classifier,
        targets: Targets,
        settings: schema.Finetune,
        parts: Collection[Part],
        embeddings: NDArray[np.floating] | None = None,
        sampled: NDArray[np.floating] | None = None,
        squared_length: float = 1,
    ) -> None:
        """`embeddings` [N, D] is z⁰, and `sampled` [K · n, D] the draws of z. Both may be memory maps.

        Features have unit length here. β is meant for raw ones, which had this `squared_length`.
        """
        counts = targets.counts(len(model.classes))
        rates = sampling_rates(counts, parts)
        mixup_alpha = settings.mixup_alpha if "mixup" in parts else None
        super().__init__(Draws(mixup_alpha, embeddings, sampled, rates / rates.sum()))

        self.head, self.encoder = model.head, model.encoder
        self.views = {"images": View(settings.crop, MIN_CROP_AREA, strong="strong_augmentation" in parts)}
        self.beta = settings.beta if "beta_term" in parts else None
        self.squared_length = nn.Buffer(torch.tensor(float(squared_length)))
        self.sampled_weight = settings.sampled_weight * float(rates.sum())
        self.target_classes, self.target_weights = nn.Buffer(targets.classes), nn.Buffer(targets.weights)
        self.log_prior = nn.Buffer(
            log_prior(counts) if "balanced_loss" in parts else torch.zeros(len(counts))
        )

    def targets(self, batch: Batch) -> Tensor:
        """[B, K]. A row's sum is its image's weight."""
        ids = batch["ids"]
        targets = self.log_prior.new_zeros(len(ids), len(self.log_prior))
        return targets.scatter_add_(1, self.target_classes[ids], self.target_weights[ids])

    def image_logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def sampled_logits(self, z: Tensor) -> Tensor:
        return self.head(z)

    def loss(self, batch: Batch) -> Metrics:
        targets = mixup(self.targets(batch), batch)
        features = self.encoder(mixup(batch["images"], batch))
        loss = F.cross_entropy(self.image_logits(features) + self.log_prior, targets)
        metrics = {"cross_entropy": loss}
        if self.beta is not None:
            metrics["drift"] = (features - F.normalize(mixup(batch["z0"], batch))).square().sum(1).mean()
            loss = loss + self.beta * self.squared_length * metrics["drift"]
        if "z" in batch:
            logits = self.sampled_logits(batch["z"])
            metrics["sampled_cross_entropy"] = F.cross_entropy(logits, batch["z_labels"])
            loss = loss + self.sampled_weight * metrics["sampled_cross_entropy"]
        return metrics | {"loss": loss}
