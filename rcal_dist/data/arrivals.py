"""The images that have joined a run's training set since it was last reviewed."""

import time
from pathlib import Path

import numpy as np

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.decisions.store import Hashes
from rcal_dist.storage import atomic, layout
from rcal_dist.storage.ledger import OwnedFolder


def new_images(run: Path) -> Hashes:
    path = run / layout.NEW_IMAGES_FILE
    return np.load(path) if path.exists() else np.zeros(0, np.uint64)


def note_arrivals(run: Path, earlier: Dataset, now: Dataset, unreviewed: Hashes) -> float | None:
    """Returns the time, if there are any. `unreviewed` arrived before, and stay new."""
    hashes = now.column("hash")
    arrived = ~np.isin(hashes, earlier.column("hash"))
    if not arrived.any():
        return None
    new = arrived | np.isin(hashes, unreviewed)
    path = run / layout.NEW_IMAGES_FILE
    with OwnedFolder(path.parent).writing(path.name) as temporary:
        atomic.write_array(temporary, hashes[:0] if new.all() else hashes[new])  # Another set has no news.
    return time.time()
