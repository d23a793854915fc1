"""Read a dataset back."""

import json
import tempfile
from pathlib import Path

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.cache import ChunkCache
from rcal_dist.data.loading.reader import Reader
from tests.support.commands import succeeds


def contents(folder):
    """(key, class name, bytes) of each sample, in id order."""
    dataset = Dataset(Path(folder))
    with tempfile.TemporaryDirectory() as cache:
        reader = Reader(dataset, ChunkCache(Path(cache), 10**8))
        keys = dataset.table(["key"])["key"].to_pylist()
        names = [*dataset.classes, None]  # No label is −1.
        return [(key, names[dataset.labels[i]], reader.read(i)) for i, key in enumerate(keys)]


def labels(folder):
    return {key: label for key, label, _ in contents(folder)}


def skipped(folder):
    return {row["key"]: row["reason"].split(":")[0] for row in Dataset(Path(folder)).skipped().to_pylist()}


def summary(folder, *options):
    return json.loads(succeeds("inspect", folder, "--json", *options).stdout)
