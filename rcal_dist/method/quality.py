"""Blank, tiny and blurry images. Each is judged against its set, which may be all small or all soft."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 160  # Detail is measured at about the size that a backbone sees.
THUMBNAIL = 8
BLANK_LEVELS = 4  # Of 255. Compression leaves a few on a plain colour.
TINY_PIXELS, TINY_SHARE = 64, 1 / 3  # The short side is under both. The share is of the set's median.
BLURRY_SHARE = 1 / 4


def measures(image: Image.Image) -> NDArray[np.floating]:
    """The contrast, the sharpness, and then the pixels of a grey thumbnail.

    Only the strongest Laplacians count, so that a sharp subject on a soft or plain background is sharp.
    """
    scale = min(SIDE / min(image.size), 4 * SIDE / max(image.size), 1)
    small = image.resize([max(round(scale * side), 3) for side in image.size], Image.Resampling.BILINEAR)
    contrast = max(high - low for low, high in np.array(small.getextrema()).tolist())
    grey = np.asarray(small.convert("L"), np.float32)
    laplacian = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:] - 4 * grey[1:-1, 1:-1]
    sharpness = np.quantile(np.abs(laplacian), 0.998) / max(float(np.ptp(grey)), 1)
    thumbnail = small.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR)
    return np.append([contrast, sharpness], np.asarray(thumbnail))


def judge(
    short_side: NDArray[np.number], contrast: NDArray[np.floating], sharpness: NDArray[np.floating]
) -> dict[str, NDArray[np.bool_]]:
    """Which images are of each kind, the worst first."""
    blank = contrast <= BLANK_LEVELS
    if blank.mean() > 0.5:  # Then plain colours are what the set is of.
        return {"blank": np.zeros_like(blank)}
    tiny = short_side < min(TINY_PIXELS, TINY_SHARE * np.median(short_side[~blank]))
    blurry = sharpness < BLURRY_SHARE * np.median(sharpness[~blank])
    return {"blank": blank, "tiny": tiny, "blurry": blurry}
