"""Random views of images. Workers decode and crop to uint8; the device does the rest."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.config.schema import Data
from rcal_dist.console import Progress
from rcal_dist.data.decode import decode
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.data.loading.reader import Reader
from rcal_dist.data.transforms import colour, crops, draws, strong
from rcal_dist.data.transforms.central import View as CentralView
from rcal_dist.errors import UserError

MAX_RESIDENT_BYTES = 4 * 2**30
CACHED_PIXELS = 2**17


class View(NamedTuple):
    crop: Literal["shift", "resized"]
    min_area: float  # Of a resized crop.
    interpolation: str = "bicubic"
    colour: bool = False  # Jitter, greyscale and blur.
    keep_hue: bool = False  # No greyscale and no change of hue: a class may depend on its colour.
    strong: bool = False  # Rotation, shear and Cutout.
    shuffled: bool = False  # Its rows arrive shuffled across the ranks; the batch's `unshuffle` undoes that.
    small: bool = False  # It has `data.train_size`, if that is set.
    undistorted: bool = False  # It is cut from the image as it is, whatever `data.fit` says.


def check_resident(count: int, settings: Data) -> None:
    if settings.resident and count * settings.image_size**2 * 3 > MAX_RESIDENT_BYTES:
        raise UserError(
            f"data.resident holds at most {MAX_RESIDENT_BYTES >> 30} GiB, and {count:,} images of "
            f"{settings.image_size} px need more. Set data.resident=false."
        )


class ViewMaker:
    def __init__(
        self, reader: Reader, views: Mapping[str, View], settings: Data, seed: int, device: torch.device
    ) -> None:
        self.reader, self.views, self.settings, self.seed = reader, views, settings, seed
        self.size = settings.image_size
        self.sizes = {name: (view.small and settings.train_size) or self.size for name, view in views.items()}
        self.resident = self._decode_all().to(device) if settings.resident and views else None

    def __getstate__(self) -> dict[str, object]:
        """Workers only call `load`, which does not need the resident images."""
        return vars(self) | {"resident": None}

    def load(self, ids: NDArray[np.int64], epoch: int) -> Batch:
        """The part that runs on the host. Returns tensors named `VIEW.…`, with a row for each id."""
        if not self.views:
            return {}
        random = draws.uniform(self.seed, epoch, ids, (len(self.views), crops.NUM_DRAWS + colour.NUM_DRAWS))
        images = [] if self.settings.resident else self._decode(ids)
        batch: Batch = {}
        for place, (name, view) in enumerate(self.views.items()):
            for_crop, for_colour = np.split(random[:, place], [crops.NUM_DRAWS], axis=1)
            size = self.sizes[name]
            flips = (for_crop[:, -1] < 0.5) & self.settings.flip
            if view.colour:
                batch[f"{name}.colour"] = colour.colour_parameters(
                    torch.from_numpy(for_colour), size, view.keep_hue
                )
            if view.strong:
                for_strong = draws.uniform(self.seed, epoch, ids, (len(self.views), strong.NUM_DRAWS))
                batch[f"{name}.strong"] = torch.from_numpy(for_strong[:, place].copy())
            if self.settings.resident:
                boxes = _boxes(view, np.full((len(ids), 2), self.size), for_crop, fraction=1)
                where = {"source": ids, "box": boxes, "flip": flips}
                batch |= {f"{name}.{key}": torch.from_numpy(rows) for key, rows in where.items()}
                continue
            choose = partial(_boxes, view, random=for_crop, fraction=self.settings.crop_fraction)
            shapes = np.array([image.shape[:2] for image in images])
            squashed = self.settings.fitted_by == "squash" and not view.undistorted
            boxes = crops.in_squashed(choose, shapes) if squashed else choose(shapes)
            pixels = batch[f"{name}.pixels"] = torch.empty((len(ids), size, size, 3), dtype=torch.uint8)
            for row, (image, box) in enumerate(zip(images, boxes.tolist(), strict=True)):
                patch = crops.cut(image, box, size, view.interpolation)
                pixels[row] = patch.flip(1) if flips[row] else patch
        return batch

    def finish(self, batch: Batch) -> Batch:
        """The part that runs on the device. Adds each view under its name, as [B, 3, S, S] in [0, 1]."""
        return batch | {name: self._finish(name, batch) for name in self.views}

    def _finish(self, name: str, batch: Batch) -> Tensor:
        view, size = self.views[name], self.sizes[name]
        if self.resident is None:
            images = batch[f"{name}.pixels"].permute(0, 3, 1, 2)
        else:
            whole = self.resident[batch[f"{name}.source"]].permute(0, 3, 1, 2).float()
            images = crops.cut_batch(whole, batch[f"{name}.box"], batch[f"{name}.flip"], size)
        images = _distorted(images, batch[f"{name}.colour"]) if view.colour else images.float().div_(255)
        return strong.warp_and_cut_out(images, batch[f"{name}.strong"]) if view.strong else images

    def _decode(self, ids: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
        """Decode at a reduced size, at which the smallest crop still has the view's resolution."""
        fraction = self.settings.crop_fraction
        kept = min(fraction if v.crop == "shift" else math.sqrt(v.min_area) for v in self.views.values())
        return [np.array(decode(self.reader.read(i), math.ceil(self.size / kept))) for i in ids.tolist()]

    def _decode_all(self) -> Tensor:
        count = len(self.reader.dataset)
        pixels = torch.empty((count, self.size, self.size, 3), dtype=torch.uint8)
        with Progress("decode", count, "images") as progress:
            for sample in range(count):
                pixels[sample] = CentralView.of_settings(self.settings).of(self.reader.read(sample))
                progress.advance()
        return pixels


def _boxes(view: View, sizes: crops.Sizes, random: crops.Draws, fraction: float) -> crops.Boxes:
    if view.crop == "shift":
        return crops.shifted_boxes(sizes, fraction, random)
    return crops.resized_boxes(sizes, view.min_area, random)


def _distorted(images: Tensor, parameters: Tensor) -> Tensor:
    if images.is_cuda:
        return colour.distort(_as_planes(images), parameters)
    # NumPy allocates huge pages. With torch's small ones, page faults would cost as much as the jitter.
    result = torch.from_numpy(np.empty(images.shape, np.float32))
    rows = max(CACHED_PIXELS // images.shape[-1] ** 2, 1)  # As many as fit in the CPU's cache.
    for start in range(0, len(images), rows):
        piece = slice(start, start + rows)
        result[piece] = colour.distort(_as_planes(images[piece]), parameters[piece])
    return result


def _as_planes(images: Tensor) -> Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
