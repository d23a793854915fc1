"""An image as embedding, evaluation and prediction see it."""

import math
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rcal_dist.config.schema import Data
from rcal_dist.data.decode import decode, upright_rgb
from rcal_dist.data.transforms import crops

INTERPOLATION = "bicubic"


class View(NamedTuple):
    """How an image becomes a square of `size`: by its central crop, or whole."""

    size: int
    crop_fraction: float | None = 1.0  # Of the square's side. None: as an image-text model sees it.
    fit: Literal["crop", "squash"] = "crop"

    @classmethod
    def of_settings(cls, settings: Data) -> "View":
        return cls(settings.image_size, settings.crop_fraction, settings.fitted_by)

    def of(self, image: bytes | Image.Image) -> Tensor:
        """[size, size, 3] uint8."""
        least = math.ceil(self.size / (self.crop_fraction or 1))
        rgb = decode(image, least) if isinstance(image, bytes) else upright_rgb(image)
        if self.crop_fraction is None:  # Whole and bilinear, as SigLIP was trained.
            return torch.from_numpy(np.array(rgb.resize((self.size, self.size), Image.Resampling.BILINEAR)))
        pixels = np.array(rgb)
        boxes = partial(crops.central_boxes, fraction=self.crop_fraction)
        shape = np.array(pixels.shape[:2])
        box = crops.in_squashed(boxes, shape) if self.fit == "squash" else boxes(shape)
        return crops.cut(pixels, box.tolist(), self.size, INTERPOLATION)


def as_floats(pixels: Tensor) -> Tensor:
    """[B, S, S, 3] uint8 → [B, 3, S, S] in [0, 1], channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)
