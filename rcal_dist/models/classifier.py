"""The finished model: the encoder f, the linear head h, and what is needed to use them."""

from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor, nn

from rcal_dist.errors import UserError
from rcal_dist.models.encoder import BACKBONE_PREFIX, LIBRARIES, Encoder
from rcal_dist.storage.layout import MODEL_FILE
from rcal_dist.storage.tensor_file import load_tensors, save_tensors


class Head(nn.Linear):
    """Linear in the features, which it centres and scales so that one learning rate suits every backbone."""

    LENGTH, MAX_GAIN = 8.0, 32.0
    centre: Tensor
    gain: Tensor

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("gain", torch.tensor(self.LENGTH))

    def standardise(self, features: Tensor) -> None:
        """Before training, from a sample of features [N, dim]."""
        self.centre.copy_(features.mean(0))
        spread = features.var(0, correction=0).sum().sqrt()
        self.gain.copy_((self.LENGTH / spread).clamp(max=self.MAX_GAIN))

    @torch.no_grad()
    def add(self, matrix: Tensor, bias: Tensor) -> None:
        """Add the logits `features @ matrix.T + bias`."""
        matrix, bias = matrix.to(self.weight.device), bias.to(self.weight.device)
        self.weight.add_(matrix / self.gain)
        self.bias.add_(bias + matrix @ self.centre)

    @torch.no_grad()
    def blend(self, matrix: Tensor, bias: Tensor, share: float) -> None:
        """Mix in those logits, with the weight `share`."""
        self.scale(1 - share)
        self.add(share * matrix, share * bias)

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        self.weight.mul_(factor)
        self.bias.mul_(factor)

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.gain

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.standardised(input))


class OutlierHead(nn.Module):
    """Features [B, dim] → the probability [B] of "no class", from the fit to the nearest class."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)

    def forward(self, features: Tensor) -> Tensor:
        return (self.bias - (features @ self.weight.T).amax(1)).sigmoid()


class Classifier(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        classes: list[str],
        crop_fraction: float,
        fit: Literal["crop", "squash"] = "crop",
    ) -> None:
        super().__init__()
        self.encoder, self.head = encoder, Head(encoder.dim, len(classes))
        self.classes, self.crop_fraction, self.fit = classes, crop_fraction, fit
        self.reject_above: dict[str, float] = {}  # Thresholds on `outlier`, by the share of good images kept.
        self.outlier: OutlierHead | None = None  # Fitted after training. Models of release 0.1 have none.

    def forward(self, images: Tensor) -> Tensor:
        """[B, 3, S, S] in [0, 1] → logits [B, K], in the order of `classes`."""
        return self.head(self.encoder(images))

    def save(self, path: Path) -> None:
        backbone = {BACKBONE_PREFIX + name: w for name, w in self.encoder.backbone_weights().items()}
        save_tensors(
            path,
            backbone | _without_backbone(self.state_dict()),
            backbone=self.encoder.name,
            **self.encoder.description,
            image_size=self.encoder.image_size,
            crop_fraction=self.crop_fraction,
            fit=self.fit,
            reject_above=self.reject_above,
            classes=self.classes,
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        weights, about = load_tensors(path)
        if "classes" not in about:
            raise UserError(f"{path} holds no classifier. Give a run's folder, or its model/{MODEL_FILE}.")
        with torch.random.fork_rng([]):
            description = {library: about[library] for library in LIBRARIES if about.get(library)}
            encoder = Encoder(about["backbone"], about["image_size"], description=description)
            model = cls(encoder, about["classes"], about["crop_fraction"], about.get("fit", "crop"))
        model.reject_above = about.get("reject_above", {})
        if "outlier.weight" in weights:
            model.outlier = OutlierHead(weights["outlier.weight"], weights["outlier.bias"])
        encoder.set_backbone_weights(weights, path)
        model.load_state_dict(
            encoder.backbone.state_dict(prefix=BACKBONE_PREFIX) | _without_backbone(weights)
        )
        return model.eval()


def _without_backbone(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if not name.startswith(BACKBONE_PREFIX)}
