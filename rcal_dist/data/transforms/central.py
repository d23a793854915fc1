"""An image as embedding, evaluation and prediction see it."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rcal_dist.data.decode import decode, upright_rgb
from rcal_dist.data.transforms import crops

INTERPOLATION = "bicubic"


def central_view(image: bytes | Image.Image, size: int, fraction: float) -> Tensor:
    """The central square that spans `fraction` of the short side → [size, size, 3] uint8."""
    rgb = decode(image, math.ceil(size / fraction)) if isinstance(image, bytes) else upright_rgb(image)
    pixels = np.array(rgb)
    box = crops.central_boxes(np.array(pixels.shape[:2]), fraction)
    return crops.cut(pixels, box.tolist(), size, INTERPOLATION)


def whole_view(image: bytes, size: int) -> Tensor:
    """All of the image, squashed to a square, as SigLIP was trained → [size, size, 3] uint8."""
    return torch.from_numpy(np.array(decode(image, size).resize((size, size), Image.Resampling.BILINEAR)))


def as_floats(pixels: Tensor) -> Tensor:
    """[B, S, S, 3] uint8 → [B, 3, S, S] in [0, 1], channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)
