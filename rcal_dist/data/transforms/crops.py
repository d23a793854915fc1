"""Where a view lies in its image, and cutting it out: an image at a time, or a batch on the device."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

TRIES = 10
NUM_DRAWS = 2 * TRIES + 3
MAX_ASPECT = 4 / 3
MAX_SHIFT = 1 / 8

Boxes = NDArray[np.int64]  # [..., 4]: top, left, height, width.
Sizes = NDArray[np.int64]  # [..., 2]: height, width.
Draws = NDArray[np.float32]  # [..., NUM_DRAWS], uniform. The last one decides the flip.


def central_boxes(sizes: Sizes, fraction: float) -> Boxes:
    side = np.maximum(np.rint(sizes.min(-1, keepdims=True) * fraction), 1).astype(np.int64)
    return np.concatenate([(sizes - side) // 2, side, side], -1)


def shifted_boxes(sizes: Sizes, fraction: float, draws: Draws) -> Boxes:
    """The central box, moved by whole pixels. It may reach beyond the image, as in CIFAR's pad and crop."""
    boxes = central_boxes(sizes, fraction)
    reach = (boxes[..., 2:] * MAX_SHIFT).astype(np.int64)
    boxes[..., :2] += (draws[..., :2] * (2 * reach + 1)).astype(np.int64) - reach
    return boxes


def resized_boxes(sizes: Sizes, min_area: float, draws: Draws) -> Boxes:
    """The distribution of torchvision's RandomResizedCrop: the first of ten tries that fits."""
    area = sizes.prod(-1, keepdims=True) * (min_area + (1 - min_area) * draws[..., 2 : 2 + TRIES])
    aspect = np.exp((2 * draws[..., 2 + TRIES : 2 + 2 * TRIES] - 1) * math.log(MAX_ASPECT))
    tries = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], -1))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[..., None, :])).all(-1)
    first = np.take_along_axis(tries, fits.argmax(-1)[..., None, None], -2)[..., 0, :]
    largest = np.minimum(sizes, np.rint(sizes[..., ::-1] * MAX_ASPECT).astype(np.int64))
    found = fits.any(-1, keepdims=True)
    shape = np.where(found, first, largest)
    corner = np.where(found, draws[..., :2] * (sizes - shape + 1), (sizes - shape) // 2)
    return np.concatenate([np.minimum(corner.astype(np.int64), sizes - shape), shape], -1)


def in_squashed(boxes_of: Callable[[Sizes], Boxes], sizes: Sizes) -> Boxes:
    """The boxes that are chosen in each image once it is stretched to a square, in its own pixels."""
    sides = sizes.max(-1, keepdims=True)
    boxes = np.rint(boxes_of(sides.repeat(2, -1)) * np.tile(sizes / sides, 2)).astype(np.int64)
    return np.concatenate([np.minimum(boxes[..., :2], sizes - 1), boxes[..., 2:].clip(1)], -1)


def cut(image: NDArray[np.uint8], box: list[int], size: int, mode: str) -> Tensor:
    """[H, W, 3] → [size, size, 3], in uint8 throughout. Beyond its edges the image is mirrored."""
    top, left, height, width = box
    patch = _rows(_rows(image, top, height).swapaxes(0, 1), left, width).swapaxes(0, 1)
    pixels = torch.from_numpy(np.ascontiguousarray(patch))
    if (height, width) == (size, size):
        return pixels
    resized = F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode=mode, antialias=True)
    return resized[0].permute(1, 2, 0)


def _rows(image: NDArray[np.uint8], start: int, count: int) -> NDArray[np.uint8]:
    """`count` rows from `start`, mirrored at the edges. `np.pad` would slow loading at 32 px by a sixth."""
    inside, beyond = image[max(start, 0) : start + count], start + count - len(image)
    if len(inside) == count:
        return inside
    return np.concatenate([image[: max(-start, 0)][::-1], inside, image[::-1][: max(beyond, 0)]])


def cut_batch(images: Tensor, boxes: Tensor, flips: Tensor, size: int) -> Tensor:
    """[B, 3, H, W] floats, boxes [B, 4] of about `size` or less, flips [B] → [B, 3, size, size], bilinear."""
    steps = (torch.arange(size, device=images.device) + 0.5) / size
    top, left, height, width = boxes.float()[:, :, None].unbind(1)
    # As in `cut`, pixels outside the box take no part.
    rows = (top + (steps * height).clamp(min=0.5).minimum(height - 0.5)) / images.shape[2]
    columns = (left + (steps * width).clamp(min=0.5).minimum(width - 0.5)) / images.shape[3]
    columns = torch.where(flips[:, None], columns.flip(1), columns)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), -1)
    return F.grid_sample(images, 2 * grid - 1, padding_mode="reflection", align_corners=False)
