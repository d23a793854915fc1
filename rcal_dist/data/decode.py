"""The one image decoder: bytes in, upright 8-bit RGB out."""

import io
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 * 2**20
# Each with its suffixes, the usual one first. Left out are the formats for which Pillow runs another program,
# such as EPS, and those that it would see in any file. TGA has no signature, so it comes last.
FORMATS = {
    "JPEG": "jpg jpeg jpe jfif mpo", "PNG": "png apng", "WEBP": "webp", "GIF": "gif", "BMP": "bmp",
    "TIFF": "tif tiff", "AVIF": "avif", "HEIF": "heic heif", "JPEG2000": "jp2 j2k jpf jpx",
    "PPM": "ppm pgm pbm pnm pfm", "QOI": "qoi", "PSD": "psd", "ICO": "ico", "DDS": "dds", "DIB": "dib",
    "PCX": "pcx", "SGI": "sgi", "SUN": "ras", "XBM": "xbm", "XPM": "xpm", "TGA": "tga",
}  # fmt: skip
SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes.split()}
USUAL_BIT_DEPTHS = (8, 10, 12, 14, 16)

pi_heif.register_heif_opener()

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


def suffix_by_content(file: Path | IO[bytes]) -> str | None:
    """The usual suffix of the image's format, from its header. None if it is no image."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=list(FORMATS)) as image:
            return FORMATS.get(image.format or "", FORMATS["JPEG"]).split()[0]  # MPO is a kind of JPEG.
    except Exception:  # Pillow's parsers raise many types on foreign input.
        return None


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
    return decode_with_size(data, least_side)[0]


def decode_with_size(data: bytes, least_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """Also the whole image's width and height, upright."""
    if not data:
        raise BadImage("empty file")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=list(FORMATS))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            size = image.size
            if least_side:
                image.draft("RGB", (least_side, least_side))
            image.load()
            upright = upright_rgb(image)
            return upright, size if (upright.width > upright.height) == (size[0] > size[1]) else size[::-1]
    except Image.DecompressionBombError:
        raise BadImage(f"more pixels than the limit of {MAX_PIXELS:,}") from None
    except Image.UnidentifiedImageError:
        raise BadImage("not an image") from None
    except Exception as error:  # Pillow's parsers raise many types on damaged input.
        raise BadImage(f"damaged image: {error}") from None


def thumbnail(data: bytes, side: int) -> bytes:
    """As WebP, for a page. An image that is small already loses little."""
    image = decode(data, side)
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), "webp", quality=80 if max(image.size) > 128 else 95, method=0)
    return encoded.getvalue()


def upright_rgb(image: Image.Image) -> Image.Image:
    turn = _upright_turn(image)
    return _rgb(image) if turn is None else _rgb(image).transpose(turn)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken metadata is no reason to lose the pixels.
        return None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey to white, or round it to black.
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Files do not say how many of their bits a sensor filled, so take the least usual range that fits."""
    finite = pixels[np.isfinite(pixels)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    ranges = [2.0**depth for depth in USUAL_BIT_DEPTHS]
    if pixels.dtype.kind == "f":
        ranges.insert(0, 1.0)
    if low >= 0 and (fitting := [top for top in ranges if high < top or high == top == 1]):
        high = fitting[0]
    levels = (np.nan_to_num(pixels.astype(np.float32), nan=low) - low).clip(0, high - low)
    return (levels * (256 / (high - low))).clip(0, 255).astype(np.uint8)
