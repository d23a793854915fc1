import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from rcal_dist.data.decode import BadImage, decode
from tests.support.images import encode, picture

ORANGE, WHITE = (250, 120, 10), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def claims_size(width, height):
    """A PNG header, and nothing to decode."""
    data = bytearray(picture(0))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        pytest.param(encode(plain("RGB", ORANGE).convert("CMYK"), "JPEG"), ORANGE, id="CMYK"),
        pytest.param(encode(plain("L", 77), "JPEG"), (77, 77, 77), id="grey"),
        pytest.param(encode(plain("RGB", ORANGE), "WEBP", lossless=True), ORANGE, id="WebP"),
        pytest.param(
            encode(plain("RGB", ORANGE), "GIF", save_all=True, append_images=[plain("RGB", "blue")]),
            ORANGE,
            id="GIF",
        ),
        pytest.param(encode(plain("RGBA", (0, 0, 0, 0))), WHITE, id="RGBA"),
        pytest.param(encode(plain("LA", (0, 128))), (127, 127, 127), id="LA"),
        pytest.param(encode(plain("P", 0), transparency=0), WHITE, id="palette"),
        pytest.param(encode(plain("I;16", 32768)), (128, 128, 128), id="16-bit"),
        pytest.param(
            encode(plain("RGB", ORANGE), "JPEG", exif=b"Exif\0\0II*\0\xff\xff"), ORANGE, id="broken EXIF"
        ),
    ],
)
def test_gives_the_right_rgb(data, colour):
    pixels = np.asarray(decode(data))
    assert pixels.shape == (8, 16, 3)
    assert np.abs(pixels - np.array(colour)).max() <= 3


def test_exif_orientation_6_is_turned_clockwise():
    image, exif = plain("RGB", "black"), Image.Exif()
    image.paste("white", (0, 0, 8, 8))
    exif[0x0112] = 6
    pixels = np.asarray(decode(encode(image, "JPEG", exif=exif)))
    assert pixels.shape == (16, 8, 3)
    assert pixels[:8].min() > 240
    assert pixels[8:].max() < 15


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (picture(0, size=(200, 200), kind="JPEG")[:-500], "truncated"),
        (b"<html>404</html>", "not an image"),
        (claims_size(9000, 8000), "more pixels than the limit"),
        (claims_size(90000, 80000), "more pixels than the limit"),
    ],
    ids=["empty", "truncated", "HTML", "large", "huge"],
)
@pytest.mark.parametrize("least_side", [None, 1])
def test_bad_images_have_a_reason(data, reason, least_side):
    with pytest.raises(BadImage, match=reason):
        decode(data, least_side)


RAMP = np.linspace(0, 1, 24 * 24).reshape(24, 24)


@pytest.mark.parametrize(
    ("pixels", "top"),
    [
        *((((2**bits - 1) * RAMP).astype(np.uint16), 255) for bits in (8, 10, 12, 14, 16)),
        ((40_000 * RAMP).astype(np.uint16), 156),
        ((0.5 * RAMP).astype(np.float32), 128),
        ((200 * RAMP).astype(np.float32), 200),
        ((4000 * RAMP - 1000).astype(np.int32), 255),
        (np.where(RAMP > 0, RAMP, np.nan).astype(np.float32), 255),
    ],
)
def test_a_deep_ramp_survives(pixels, top):
    decoded = np.asarray(decode(encode(Image.fromarray(pixels), "TIFF")))[..., 0]
    assert np.abs(decoded - top * RAMP).max() <= 1.5


@pytest.mark.parametrize("kind", ["AVIF", "PPM", "JPEG2000", "TGA", "QOI", "PCX", "HEIF"])
def test_other_formats(kind):
    image = Image.new("RGB", (64, 32), ORANGE)
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(buffer := io.BytesIO(), quality=95)
    data = buffer.getvalue() if kind == "HEIF" else encode(image, kind)
    assert np.abs(np.asarray(decode(data)) - np.array(ORANGE)).max() <= 5


def test_postscript_is_never_run():
    with pytest.raises(BadImage, match="not an image"):
        decode(encode(plain("RGB", ORANGE), "EPS"))
