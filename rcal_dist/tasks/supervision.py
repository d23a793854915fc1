"""What fine-tuning a backbone and training a head have in common: targets, mixup and sampled features."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.config.recipes import Part
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.method.calibration import top_up
from rcal_dist.storage.rows import take_rows


class Targets(NamedTuple):
    classes: Tensor  # [N, 2] Each image's label, and an alternative.
    weights: Tensor  # [N, 2] The loss's weight on each.

    def without(self, ids: NDArray[np.intp]) -> "Targets":
        return Targets(self.classes, self.weights.index_fill(0, torch.from_numpy(ids), 0))

    def counts(self, num_classes: int) -> Tensor:
        """[K]: the sum of each class's weights."""
        return self.classes.flatten().bincount(self.weights.flatten().double(), num_classes)


def log_prior(counts: Tensor) -> Tensor:
    return ((counts + 0.1) / counts.sum().clamp_min(0.1)).log().float()


def sampling_rates(counts: Tensor, parts: Collection[Part]) -> NDArray[np.float64]:
    """[K]: sampled features of each class for one real image. They top up the real ones.

    All get alike where those are balanced already, or have no say in the end.
    """
    sizes, alike = counts.numpy(), "balanced_loss" in parts or "two_optimizers" in parts
    return (sizes > 0) / np.count_nonzero(sizes) if alike else top_up(sizes) / sizes.sum()


def mixup(rows: Tensor, batch: Batch) -> Tensor:
    """Each row mixed with its partner's, if the batch has pairs."""
    if "lambda" not in batch:
        return rows
    lam = batch["lambda"].view(-1, *[1] * (rows.ndim - 1))
    return torch.lerp(rows[batch["partner"]], rows[: len(lam)], lam)


@dataclass
class Draws:
    """Mixup's pairs and weights, the stored z⁰, and sampled features."""

    mixup_alpha: float | None
    embeddings: NDArray[np.floating] | None
    sampled: NDArray[np.floating] | None
    sampling: NDArray[np.float64]  # Each class's share of the sampled features.

    def __call__(self, ids: NDArray[np.int64], rows: slice, random: np.random.Generator) -> Batch:
        batch, places = {}, np.arange(len(ids))[rows]
        if self.mixup_alpha:
            # Rows 0 and 1 of the global batch are a pair, then 2 and 3. An odd slice loads one partner more.
            partners = np.minimum(places ^ 1, len(ids) - 1)
            if len(places) % 2:
                places = np.append(places, partners[0 if rows.start % 2 else -1])
            lam = random.beta(self.mixup_alpha, self.mixup_alpha, len(ids))
            batch["partner"] = torch.from_numpy((partners[:, None] == places).argmax(1))
            batch["lambda"] = torch.from_numpy(np.maximum(lam, 1 - lam)[rows]).float()
        batch["ids"] = torch.from_numpy(ids[places])
        if self.embeddings is not None:
            batch["z0"] = take_rows(self.embeddings, ids[places])
        if self.sampled is not None:
            each = len(self.sampled) // len(self.sampling)
            labels = random.choice(len(self.sampling), len(ids), p=self.sampling)
            batch["z"] = take_rows(self.sampled, (labels * each + random.integers(each, size=len(ids)))[rows])
            batch["z_labels"] = torch.from_numpy(labels[rows])
        return batch
