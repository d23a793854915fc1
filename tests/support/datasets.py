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
    dataset = Dataset(folder)
    with tempfile.TemporaryDirectory() as cache:
        reader = Reader(dataset, ChunkCache(Path(cache), 10**8))
        keys = dataset.table(["key"])["key"].to_pylist()
        return [(key, dataset.classes[dataset.labels[i]], reader.read(i)) for i, key in enumerate(keys)]


def summary(folder, *options):
    return json.loads(succeeds("inspect", folder, "--json", *options).stdout)
