"""Whether altered copies of photographs join their original's group, beside CleanVision.

    python -m benchmarks.copies DATA WORK [key=value ...]

Each of 150 photographs of a set gets one altered copy, and the copies are added to the whole set.
"""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks import runs

SETS = {"flowers": "label", "clothing": "clean", "vegetables": "label"}
COPIES_OF_EACH_KIND = 25


def cropped(image: Image.Image, share: float) -> Image.Image:
    """Off centre, keeping this share of each side."""
    left, top = (1 - share) * image.width * 0.3, (1 - share) * image.height * 0.6
    return image.crop((left, top, left + share * image.width, top + share * image.height))


def watermarked(image: Image.Image) -> Image.Image:
    font, marked = ImageFont.load_default(min(image.size) / 7), image.copy()
    middle = image.width / 2, image.height / 2
    ImageDraw.Draw(marked).text(middle, "© stock photo", "white", font, anchor="mm")
    return Image.blend(image, marked, 0.7)


ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Half size": lambda image: image.reduce(2),
    "Mirror": ImageOps.mirror,
    "90% crop": lambda image: cropped(image, 0.9),
    "70% crop": lambda image: cropped(image, 0.7),
    "Watermark": watermarked,
    "Blur": lambda image: image.filter(ImageFilter.GaussianBlur(min(image.size) / 100)),
}


def with_copies(rows: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """The copies have a `kind` and an `original`. Their names say nothing of either."""
    folder.mkdir(parents=True, exist_ok=True)
    kinds, copies = np.repeat(list(ALTERATIONS), COPIES_OF_EACH_KIND), {}
    for kind, (path, row) in zip(kinds, rows.sample(len(kinds), random_state=0).iterrows(), strict=True):
        copy = folder.resolve() / f"{runs.fingerprint(Path(path).name, kind)}.jpg"
        if not copy.exists():
            ALTERATIONS[kind](Image.open(path).convert("RGB")).save(data := io.BytesIO(), "jpeg", quality=85)
            copy.write_bytes(data.getvalue())
        copies[str(copy)] = {"label": row.label, "kind": kind, "original": path}
    return pd.concat([rows, pd.DataFrame(copies).T]).rename_axis("path")
