"""The tables of `rcal audit`, joined with the images that their keys name."""

from pathlib import Path

import numpy as np
import pandas as pd

from rcal_dist.config.schema import Data
from rcal_dist.data.class_map import ClassMap
from rcal_dist.data.classes import match_names
from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.dataset import UNKNOWN, Dataset, is_dataset
from rcal_dist.errors import UserError
from rcal_dist.ingest.listing import ImageFile, Listing, Sample
from rcal_dist.ingest.pack import pack
from rcal_dist.method.trust import training_weight
from rcal_dist.review.findings import by_id
from rcal_dist.review.review_data import ReviewData, unused_beside
from rcal_dist.storage import layout
from rcal_dist.storage.run_folder import command

REMEDY = "Name their folder or their dataset with --images."


def open_audit(folder: Path, images: Path | None) -> ReviewData:
    """Loose files are packed first, which gives them their hashes."""
    inputs, table = layout.read_json(folder / layout.AUDIT_INPUTS_FILE), _read(folder / layout.SAMPLES_TABLE)
    images = images or Path(inputs.get("labels", ".")).parent
    dataset = Dataset(images) if is_dataset(images) else _pack(table, images, folder)
    known = pd.Index(dataset.table(["key"])["key"].to_pylist())
    ids = _positions(known, table["key"])
    if (ids < 0).all():
        raise UserError(f"No key of {folder / layout.SAMPLES_TABLE} names an image of {images}. {REMEDY}")
    numbers = match_names(table["suggested_label"], dataset.classes)
    score = table["issue_score"].to_numpy()
    junk = (
        table["outlier_probability"].astype(float)
        if "outlier_probability" in table
        else table["issue"] == "outlier"
    )
    suggested = table["suggested_label"].where(table["suggested_label"] != table["label"]).map(numbers)
    right_labels = (1 - table["issue_score"]).groupby(table["label"]).transform("sum").to_numpy()
    found = {
        "score": score,
        "outlier_probability": junk.to_numpy(float),
        "alternative_label": suggested.fillna(UNKNOWN).to_numpy(),
        "alternative_probability": ((score - junk).clip(0) * suggested.notna()).to_numpy(),
        "weight": training_weight(score, right_labels.clip(1)),
        "mislabelled": (table["issue"] == "mislabelled").to_numpy(),
        "outlier": (table["issue"] == "outlier").to_numpy(),
        "duplicate_of": _positions(pd.Index(table["key"]), table["duplicate_of"]),
    }
    if "group" in table:
        found["group"] = _positions(pd.Index(table["id"]), table["group"])
    embeddings = Path(inputs.get("embeddings", ""))
    in_order = table["id"].tolist() == list(map(str, range(len(table))))
    findings, rows = by_id(found, ids, len(dataset))
    folder, decisions = folder.absolute(), folder.absolute() / layout.DECISIONS_FILE
    return ReviewData(
        folder=folder,
        dataset=dataset,
        settings=Data(train=dataset.folder),
        findings=findings,
        audited_classes=ClassMap(dataset.classes, {}),
        class_table={},
        overlapping=layout.read_json(folder / layout.SUMMARY_FILE).get("overlapping", []),
        rows=rows,
        embeddings=embeddings if embeddings.is_file() and in_order else None,
        groups_file=folder / layout.GROUPS_FILE,
        new=np.zeros(0, np.uint64),
        decisions=decisions,
        train_command=command(
            "run", "quickstart", f"data.train={dataset.folder.absolute()}", f"data.decisions={decisions}"
        ),
        clean_command=command("clean", folder, unused_beside(folder), "--images", images.absolute()),
    )


def _read(path: Path) -> pd.DataFrame:
    texts = ["id", "key", "label", "suggested_label", "issue", "duplicate_of"]
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False).astype({"issue_score": float})
        table[texts] = table[texts].map(as_typed)
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is not as `rcal audit` wrote it: {error}") from None
    return table


def _positions(keys: pd.Index, wanted: pd.Series) -> np.ndarray:
    """Where each wanted key first occurs in `keys`, or −1."""
    firsts = np.flatnonzero(~keys.duplicated())
    return np.append(firsts, -1)[keys[firsts].get_indexer(wanted)]


def _pack(table: pd.DataFrame, root: Path, folder: Path) -> Dataset:
    if not any((root / key).is_file() for key in table["key"][:1000]):
        raise UserError(f"The keys of {folder / layout.SAMPLES_TABLE} name no files under {root}. {REMEDY}")
    verified = table["verified"] == "True" if "verified" in table else [False] * len(table)
    samples = [
        Sample(key, ImageFile(str(root / key)), label, "", flag)
        for key, label, flag in zip(table["key"], table["label"], verified, strict=True)
    ]
    listing = Listing(samples, description={"source": str(root.absolute())})
    return pack([listing], folder / layout.REVIEW / "dataset", name_by_origin=True)
