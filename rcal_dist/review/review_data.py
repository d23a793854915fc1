"""What is under review: a source as it is labelled, and what a run or an audit found in it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rcal_dist.config import load_config
from rcal_dist.config.schema import Data
from rcal_dist.data.arrivals import new_images
from rcal_dist.data.class_map import ClassMap, read_class_map
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions.of_run import own_file
from rcal_dist.data.decisions.store import Hashes
from rcal_dist.data.decisions.verdicts import Ids
from rcal_dist.data.made_datasets import MadeDatasets
from rcal_dist.data.run_datasets import dataset_specs
from rcal_dist.data.run_files import RunFiles
from rcal_dist.errors import UserError
from rcal_dist.ingest.corrections import rows_in
from rcal_dist.review.findings import NAMING_IMAGES, Findings, by_id
from rcal_dist.storage import layout
from rcal_dist.storage.findings_file import load_findings
from rcal_dist.storage.predictions_file import Predictions
from rcal_dist.storage.run_folder import command, free_path


@dataclass(frozen=True, kw_only=True)
class ReviewData:
    folder: Path  # Absolute.
    dataset: Dataset
    settings: Data
    findings: Findings  # By the dataset's ids.
    audited_classes: ClassMap  # The findings and the predictions have these.
    class_table: dict[str, str | None]  # `data.class_map`, as it is now.
    overlapping: list[list[str]]
    rows: Ids  # Each image's row in the embeddings and the groups, or −1.
    embeddings: Path | None
    groups_file: Path  # It need not exist.
    predictions: Predictions | None = None  # Only where the score is an estimate.
    new: Hashes
    arrived: float = 0  # When the latest of the `new` did.
    decisions: Path  # It need not exist.
    train_command: str
    clean_command: str


def open_run(folder: Path) -> ReviewData:
    config = load_config(folder := folder.absolute())
    run, spec, made = RunFiles(config), dataset_specs(config)[0], MadeDatasets.of(folder)
    if not (found := run.load_findings()):
        raise UserError(
            f"{folder} has no audit to review. Every recipe but `erm` makes one: {command('run', folder)}"
        )
    dataset = spec.open(folder)
    ids = rows_in(dataset, run.train)
    if quality := run.quality:
        found |= {"quality": quality.kind, "width": quality.size[:, 0], "height": quality.size[:, 1]}
    found, rows = by_id(found, ids, len(dataset))
    if (path := folder / "audit" / layout.FIRST_FINDINGS_FILE).exists():
        # Decisions clear the findings on their images, but they can be undone.
        first, _ = by_id(load_findings(path), rows_in(dataset, spec.open_mapped(folder)), len(dataset))
        settled = np.append(run.train.column("verified"), True)[rows]
        for name in found.keys() - {"quality", "width", "height"}:
            found[name] = np.where(settled | (name in NAMING_IMAGES), first[name], found[name])
    else:
        found["score"][rows < 0] = 0.5  # Nothing is known of an image that the run left out.
    embeddings = folder / "embed" / layout.EMBEDDINGS_FILE
    return ReviewData(
        folder=folder,
        dataset=dataset,
        settings=config.data,
        findings=found,
        audited_classes=made.class_map(dataset.classes),
        class_table=read_class_map(config.data.class_map),
        overlapping=run.json("audit", layout.SUMMARY_FILE).get("overlapping", []),
        rows=rows,
        embeddings=embeddings if embeddings.exists() else None,
        groups_file=folder / "neighbors" / layout.GROUPS_FILE,
        predictions=run.predictions if "estimate" in run.json("evaluate", layout.SCORES_FILE) else None,
        new=new_images(folder),
        arrived=made.arrived,
        decisions=own_file(config),
        train_command=command(
            "run", folder, *([] if config.data.use_decisions else ["data.use_decisions=true"])
        ),
        clean_command=command("clean", folder, unused_beside(folder)),
    )


def unused_beside(folder: Path) -> Path:
    """A place for the clean copy."""
    return free_path(folder.with_name(f"{folder.name}-clean"))
