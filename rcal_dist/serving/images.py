"""Images as people hold them: paths, bytes, open files, PIL images, arrays and tensors."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from rcal_dist.data.decode import MAX_BYTES, BadImage, check_size, read_image_file
from rcal_dist.data.transforms.central import View

AnyImage = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[Any] | Tensor
CHANNELS = 1, 3, 4


def listed(images: Iterable[AnyImage] | AnyImage) -> list[AnyImage]:
    """One image may stand for a list of one."""
    is_array = isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3)
    is_one = (
        is_array or hasattr(images, "read") or isinstance(images, str | os.PathLike | bytes | Image.Image)
    )
    return [images] if is_one else list(images)  # type: ignore[arg-type, list-item]


def pixels_of(image: AnyImage, view: View) -> Tensor:
    """[S, S, 3] uint8. Raises `BadImage`."""
    if isinstance(image, np.ndarray | Tensor):
        return view.of(_from_array(image))
    if isinstance(image, str | os.PathLike):
        return view.of(read_image_file(Path(image)))
    if isinstance(image, bytes | Image.Image):
        return view.of(image)
    if not hasattr(image, "read"):
        raise BadImage(f"a {type(image).__name__} is no path, bytes, open file, PIL image, array or tensor")
    check_size(len(data := image.read(MAX_BYTES + 1)))
    return view.of(data)


def batch_of(images: Sequence[AnyImage], view: View) -> tuple[Tensor, list[str]]:
    """[B, S, S, 3] uint8, and each image's error, or "". An unreadable image is left black."""
    pixels, errors = torch.zeros(len(images), view.size, view.size, 3, dtype=torch.uint8), [""] * len(images)
    for row, image in enumerate(images):
        try:
            pixels[row] = pixels_of(image, view)
        except BadImage as error:
            errors[row] = str(error)
    return pixels, errors


def _from_array(image: NDArray[Any] | Tensor) -> Image.Image:
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.ndim == 3 and image.shape[0] in CHANNELS and image.shape[2] not in CHANNELS:
        image = image.transpose(1, 2, 0)
    if not image.size or image.shape[2:] not in ((), *((count,) for count in CHANNELS)) or image.ndim < 2:
        raise BadImage(f"an array of shape {image.shape} is not [H, W], [H, W, C] or [C, H, W]")
    if image.dtype != np.uint8:
        highest = 1 if image.dtype.kind in "fb" else 255
        if image.dtype.kind not in "fbiu" or not ((image >= 0) & (image <= highest)).all():
            raise BadImage(
                "an array must hold integers from 0 to 255 or floats from 0 to 1, and not be normalised"
            )
        image = np.rint(image * (255 / highest)).astype(np.uint8)
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
