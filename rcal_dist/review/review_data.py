"""What is under review: a dataset as it was labelled at first, and what a run or an audit found in it."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.config import load_config
from rcal_dist.config.schema import Data
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.data.run_datasets import dataset_specs
from rcal_dist.data.run_files import RunFiles
from rcal_dist.errors import UserError
from rcal_dist.ingest.decided import rows_in
from rcal_dist.storage import layout
from rcal_dist.storage.predictions_file import Predictions

# The findings that the page uses, each with its value for an image that was not audited.
FINDINGS = {
    "score": np.float32(0),
    "outlier_probability": np.float32(0),
    "alternative_label": np.int32(UNKNOWN),
    "alternative_probability": np.float32(0),
    "weight": np.float32(1),
    "mislabelled": np.False_,
    "outlier": np.False_,
    "duplicate_of": np.int32(-1),
    "group": np.int32(-1),
    "quality": np.uint8(0),
    "width": np.int32(0),
    "height": np.int32(0),
}


@dataclass(frozen=True)
class ReviewData:
    folder: Path
    dataset: Dataset
    settings: Data
    findings: dict[str, NDArray[Any]]  # By the dataset's ids.
    rows: NDArray[np.intp]  # Each image's row in the audit and the embeddings, or −1.
    embeddings: Path | None
    groups_file: Path  # It need not exist.
    predictions: Predictions | None  # Only where the score is an estimate.
    decisions: Path
    command: list[str]  # Trains on the decisions.

    @property
    def command_line(self) -> str:
        return shlex.join([*self.command, f"data.decisions={self.decisions}"])


def open_run(folder: Path) -> ReviewData:
    config = load_config(folder.absolute())
    run, dataset = RunFiles(config), dataset_specs(config)[0].open(config.out)
    if not (found := run.load_findings()):
        raise UserError(
            f"{folder} has no audit to review. Every recipe but `erm` makes one: rcal run {folder}"
        )
    ids = rows_in(dataset, run.train)
    if quality := run.quality:
        found |= {"quality": quality.kind, "width": quality.size[:, 0], "height": quality.size[:, 1]}
    embeddings = folder / "embed" / layout.EMBEDDINGS_FILE
    return ReviewData(
        folder,
        dataset,
        config.data,
        *by_id(found, ids, len(dataset)),
        embeddings if embeddings.exists() else None,
        folder / "neighbors" / layout.GROUPS_FILE,
        run.predictions if "estimate" in run.json("evaluate", layout.SCORES_FILE) else None,
        config.data.decisions or folder / layout.DECISIONS_FILE,
        ["rcal", "run", str(folder)],
    )


def by_id(
    found: dict[str, NDArray[Any]], ids: NDArray[np.intp], count: int
) -> tuple[dict[str, NDArray[Any]], NDArray[np.intp]]:
    """Reorder findings by the dataset's ids. `ids` gives each row's image, or −1. Also returns `rows`."""
    rows = np.full(count + 1, -1)
    rows[ids] = np.arange(len(ids))
    rows = rows[:-1]
    found |= {
        name: np.full(len(ids), none) for name, none in FINDINGS.items() if not len(found.get(name, ()))
    }
    for name in "duplicate_of", "group":
        found[name] = np.append(ids, -1)[found[name]]
    return {
        name: np.append(found.pop(name).astype(none.dtype), none)[rows] for name, none in FINDINGS.items()
    }, rows
