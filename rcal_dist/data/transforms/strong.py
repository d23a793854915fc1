"""Strong augmentation of a whole batch: a rotation and shear, then Cutout (DeVries and Taylor, 2017).

The ranges are FixMatch's (Sohn et al., 2020). Positions run from −1 to 1 across the image.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

NUM_DRAWS = 5
WARP_CHANCE, MAX_ANGLE, MAX_SHEAR = 0.5, math.radians(30), 0.3
HOLE_SIDE, GREY = 0.5, 0.5  # The side is a share of the image's.


def warp_and_cut_out(images: Tensor, draws: Tensor) -> Tensor:
    """[B, 3, S, S] in [0, 1] and uniform draws [B, 5] → the same shape. Edges are mirrored."""
    size = images.shape[-1]
    x = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    y = x[:, None]
    warped = draws[:, 0, None, None] < WARP_CHANCE
    turn, slant, hole_x, hole_y = (2 * draws[:, 1:, None, None] - 1).unbind(1)
    angle, sheared = MAX_ANGLE * turn * warped, x + MAX_SHEAR * slant * warped * y
    grid = torch.stack([angle.cos() * sheared - angle.sin() * y, angle.sin() * sheared + angle.cos() * y], -1)
    images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    hole = ((x - hole_x).abs() < HOLE_SIDE) & ((y - hole_y).abs() < HOLE_SIDE)
    return images.masked_fill_(hole[:, None], GREY)
