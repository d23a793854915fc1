"""From ids to the images that a model sees. Workers decode and crop to uint8; the device does the rest."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist.config.schema import Data
from rcal_dist.console import Progress
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decode import decode
from rcal_dist.data.loading.cache import ChunkCache
from rcal_dist.data.loading.reader import Reader
from rcal_dist.data.transforms import colour, crops, draws
from rcal_dist.data.transforms.central import central_view
from rcal_dist.errors import UserError

MAX_RESIDENT_BYTES = 4 * 2**30
CACHED_PIXELS = 2**19

Batch = dict[str, Tensor]
Crop = Literal["shift", "resized"]


def open_reader(dataset: Dataset, settings: Data) -> Reader:
    return Reader(dataset, ChunkCache(settings.cache_dir, int(settings.cache_gb * 1e9)))


def central_views(reader: Reader, ids: Sequence[int], settings: Data) -> Tensor:
    return torch.stack(
        [central_view(reader.read(i), settings.image_size, settings.crop_fraction) for i in ids]
    )


class TrainingViews:
    """Random views of a dataset's images: one of each, or MoCo's two with colour distortion."""

    def __init__(
        self,
        reader: Reader,
        settings: Data,
        seed: int,
        device: torch.device,
        crop: Crop,
        min_area: float,
        contrastive: bool = False,
    ) -> None:
        self.reader, self.settings, self.seed = reader, settings, seed
        self.crop, self.min_area, self.contrastive = crop, min_area, contrastive
        self.resident = self._decode_all().to(device) if settings.resident else None

    def load(self, ids: NDArray[np.int64], epoch: int) -> Batch:
        """The host's half. Every tensor is [B, views, ...], so that rows can be cut up and exchanged."""
        size, num_views = self.settings.image_size, 2 if self.contrastive else 1
        random = draws.uniform(self.seed, epoch, ids, (num_views, crops.NUM_DRAWS + colour.NUM_DRAWS))
        for_crops, for_colour = np.split(random, [crops.NUM_DRAWS], axis=-1)
        flips = (for_crops[..., -1] < 0.5) & self.settings.flip
        batch: Batch = {}
        if self.contrastive:
            parameters = colour.colour_parameters(torch.from_numpy(for_colour).flatten(0, 1), size)
            batch["colour"] = parameters.view(len(ids), num_views, -1)
        if self.resident is not None:
            boxes = self._boxes(np.full((len(ids), 2), size), for_crops, fraction=1)
            source = torch.from_numpy(ids)[:, None].repeat(1, num_views)
            return batch | {"source": source, "box": torch.from_numpy(boxes), "flip": torch.from_numpy(flips)}

        # The smallest crop still has the view's resolution.
        kept = self.settings.crop_fraction if self.crop == "shift" else math.sqrt(self.min_area)
        pixels = torch.empty((len(ids), num_views, size, size, 3), dtype=torch.uint8)
        images = [np.array(decode(self.reader.read(i), math.ceil(size / kept))) for i in ids.tolist()]
        boxes = self._boxes(np.array([i.shape[:2] for i in images]), for_crops, self.settings.crop_fraction)
        for row, (image, its_boxes) in enumerate(zip(images, boxes.tolist(), strict=True)):
            for view, box in enumerate(its_boxes):
                patch = crops.cut(image, box, size, "bilinear" if self.contrastive else "bicubic")
                pixels[row, view] = patch.flip(1) if flips[row, view] else patch
        return batch | {"pixels": pixels}

    def select(self, batch: Batch, view: int = 0) -> Batch:
        """One view's share of what `load` made."""
        names = ("pixels", "source", "box", "flip", "colour")
        return {name: batch[name][:, view] for name in names if name in batch}

    def finish(self, view: Batch) -> Tensor:
        """The device's half: what `select` gave → [B, 3, S, S] in [0, 1]."""
        if self.resident is None:
            images = view["pixels"].permute(0, 3, 1, 2)
        else:
            whole = self.resident[view["source"]].permute(0, 3, 1, 2).float()
            images = crops.cut_batch(whole, view["box"], view["flip"], self.settings.image_size)
        if not self.contrastive:
            return images.float().div_(255)
        # On the CPU, a few images at a time stay in the cache through all their passes.
        rows = len(images) if images.is_cuda else max(CACHED_PIXELS // self.settings.image_size**2, 1)
        pieces = zip(images.split(rows), view["colour"].split(rows), strict=True)
        return torch.cat([colour.distort(_as_planes(piece), its_colour) for piece, its_colour in pieces])

    def _boxes(self, sizes: crops.Sizes, random: crops.Draws, fraction: float) -> crops.Boxes:
        sizes = np.broadcast_to(sizes[:, None], (*random.shape[:2], 2))
        if self.crop == "shift":
            return crops.shifted_boxes(sizes, fraction, random)
        return crops.resized_boxes(sizes, self.min_area, random)

    def _decode_all(self) -> Tensor:
        count, size = len(self.reader.dataset), self.settings.image_size
        if count * size * size * 3 > MAX_RESIDENT_BYTES:
            raise UserError(
                f"data.resident holds at most {MAX_RESIDENT_BYTES >> 30} GiB, and {count:,} images of "
                f"{size} px need more. Set data.resident=false."
            )
        pixels = torch.empty((count, size, size, 3), dtype=torch.uint8)
        with Progress("decode", count, "images") as progress:
            for sample in range(count):
                pixels[sample] = central_view(self.reader.read(sample), size, self.settings.crop_fraction)
                progress.advance()
        return pixels


def _as_planes(images: Tensor) -> Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
