"""Whether altered copies of photographs join their original's group, beside CleanVision.

    python -m benchmarks.copies DATA WORK [key=value ...]

Each of 150 photographs of a set gets one altered copy, and the copies are added to the whole set.
"""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from cleanvision import Imagelab
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks import runs, sets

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


def rcal_groups(rows: pd.DataFrame, work: Path, settings: list[str]) -> pd.Series:
    table = sets.without_truth(rows, work)
    out = runs.code_folder(work) / f"copies-{runs.fingerprint(table, settings)}"
    common = "text.enabled=false", "tracking.enabled=false", "estimate.enabled=false"
    runs.rcal("run", "quickstart", *common, *settings, f"data.train={table}", f"out={out}")
    return pd.read_csv(out / "audit" / "samples.csv", index_col="key").group.loc[rows.index]


def cleanvision_groups(rows: pd.DataFrame) -> pd.Series:
    """Its exact and near duplicates, with its default perceptual hash."""
    groups, kinds = pd.Series(range(len(rows)), rows.index), ["exact_duplicates", "near_duplicates"]
    with contextlib.redirect_stdout(sys.stderr):
        lab = Imagelab(filepaths=rows.index.tolist())
        lab.find_issues({kind: {} for kind in kinds}, n_jobs=1)
    for paths in (paths for kind in kinds for paths in lab.info[kind]["sets"]):
        groups[groups.isin(groups[paths])] = groups[paths].min()
    return groups


def figures(rows: pd.DataFrame, groups: pd.Series) -> list[str]:
    copies = rows.dropna(subset="kind")
    joined = groups[copies.index] == groups[copies.original].to_numpy()
    by_kind, others = joined.groupby(copies.kind).mean()[list(ALTERATIONS)], groups[rows.kind.isna()]
    return [*(f"{share:.0%}" for share in (*by_kind, joined.mean())), f"{others.duplicated().mean():.1%}"]


def table(data: Path, work: Path, settings: list[str]) -> Iterator[list[str]]:
    for name, column in SETS.items():
        rows = with_copies(sets.read(data / name / "train.csv", column), work / "copies" / name)
        yield [name, "rcal", *figures(rows, rcal_groups(rows, work, settings))]
        yield ["", "CleanVision", *figures(rows, cleanvision_groups(rows))]


if __name__ == "__main__":
    header = ["Set", "", *ALTERATIONS, "All", "The set's own images that join another"]
    runs.print_table(header, table(**vars(runs.parser(__doc__).parse_intermixed_args())))
