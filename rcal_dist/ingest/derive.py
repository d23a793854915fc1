"""`rcal derive`: a long-tailed, mislabelled dataset from a clean one, sharing its shards."""

from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rcal_dist.data.classes import class_members
from rcal_dist.data.dataset import UNKNOWN, Dataset, already_made, content_hash, fingerprint, write_dataset
from rcal_dist.errors import UserError
from rcal_dist.ingest import build

NoiseKind = Literal["prior", "uniform", "pair"]
Ints = NDArray[np.integer]

# Keeps 5000 · 100⁻¹ and 0.29 · 100 from rounding down to 49 and 28.
ROUNDING = 1e-9


def derive(
    source: Dataset, folder: Path, imbalance: float, noise: float, kind: NoiseKind, seed: int
) -> Dataset:
    """The paper's protocol: imbalance first, then noise. The source's labels are kept as the truth."""
    random = np.random.default_rng(seed)
    ids = long_tail(source.labels, len(source.classes), imbalance, random)
    clean, known = source.labels[ids], source.column("truth")[ids]
    noisy = add_noise(clean, len(source.classes), noise, kind, random)
    labels, truth = source.labels.copy(), source.column("truth").copy()
    labels[ids], truth[ids] = noisy, np.where(known == UNKNOWN, clean, known)
    verified = source.column("verified") & (labels == source.labels)
    ids = np.union1d(ids, np.flatnonzero(source.labels == UNKNOWN))
    return write_subset(source, folder, ids, labels, truth, verified, source.classes)


def long_tail(labels: Ints, num_classes: int, imbalance: float, random: np.random.Generator) -> Ints:
    """Ids that leave the k-th largest class ⌊n_max · ρ^(−k/(K−1))⌋ samples, or all that it has."""
    members = class_members(labels, num_classes)
    counts = np.array([len(ids) for ids in members])
    sizes = counts.max() * imbalance ** -np.linspace(0, 1, num_classes)
    kept = [
        random.permutation(members[label])[: int(size + ROUNDING)]
        for label, size in zip(np.argsort(-counts, kind="stable"), sizes, strict=True)
    ]
    return np.sort(np.concatenate(kept))


def add_noise(
    labels: Ints, num_classes: int, rate: float, kind: NoiseKind, random: np.random.Generator
) -> Ints:
    """Change exactly ⌊η·n⌋ labels: to other classes by their size, to any other alike, or to the next."""
    wrong = random.permutation(len(labels))[: int(rate * len(labels) + ROUNDING)]
    counts = np.bincount(labels, minlength=num_classes)
    if len(wrong) and np.count_nonzero(counts) < 2:
        raise UserError("Wrong labels need at least two classes.")
    noisy = labels.copy()
    for label in np.unique(labels[wrong]):
        rows = wrong[labels[wrong] == label]
        following = np.arange(num_classes) == (label + 1) % num_classes
        odds = {"prior": counts, "uniform": np.ones(num_classes), "pair": following}[kind].astype(float)
        odds[label] = 0
        noisy[rows] = random.choice(num_classes, len(rows), p=odds / odds.sum())
    return noisy


def write_subset(
    source: Dataset,
    folder: Path,
    ids: Ints,
    labels: Ints,
    truth: Ints,
    verified: NDArray[np.bool_],
    classes: list[str],
) -> Dataset:
    """A dataset of the images `ids`, which rise. The other arrays are by the source's ids."""
    columns = {"label": labels[ids], "truth": truth[ids], "verified": verified[ids]}
    contents = [content_hash(column.data) for column in (ids, *columns.values())]
    origin = fingerprint([source.images_digest, contents, classes, *source.extras_digest])
    columns |= {name: source.column(name)[ids] for name in ("group", "place", "agreement")}
    if already_made(folder, origin):
        return Dataset(folder)
    samples = source.table(["shard", "offset", "size", "key", "hash"]).take(ids)
    for name, column in columns.items():
        samples = samples.append_column(name, pa.array(column))
    with build.building(folder):
        return write_dataset(folder, samples, source.skipped(), classes, source.shards_from(folder), origin)
