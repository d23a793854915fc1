"""The one image decoder: bytes in, upright 8-bit RGB out."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff"}

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(ValueError):
    """Bytes that are no usable image. The message is the reason."""


def is_image_name(name: str) -> bool:
    """By suffix. Hidden files, such as the `._x.jpg` that macOS adds, are not images."""
    base = name.rpartition("/")[2]
    return not base.startswith(".") and base.rpartition(".")[2].lower() in SUFFIXES


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise BadImage(f"larger than the limit of {MAX_BYTES >> 20} MiB")


def read_image_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadImage("file not found")
        check_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"unreadable file: {error.strerror}") from None


def decode(data: bytes, least_side: int | None = None) -> Image.Image:
    """Decode by content, whatever the name. A JPEG is decoded smaller if both sides keep `least_side`."""
    if not data:
        raise BadImage("empty file")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if least_side:
                image.draft("RGB", (least_side, least_side))
            image.load()
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise BadImage(f"more pixels than the limit of {MAX_PIXELS:,}") from None
    except Image.UnidentifiedImageError:
        raise BadImage("not an image") from None
    except Exception as error:  # Pillow's parsers raise many types on damaged input.
        raise BadImage(f"damaged image: {error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    turn = _upright_turn(image)
    return _rgb(image) if turn is None else _rgb(image).transpose(turn)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken metadata is no reason to lose the pixels.
        return None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
