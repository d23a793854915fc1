"""Random numbers that depend only on the seed, the epoch and a sample's id, wherever it is loaded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def uniform(seed: int, epoch: int, ids: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray[np.float32]:
    """[len(ids), *shape] in [0, 1), from the SplitMix64 generator, which can be entered at any counter."""
    stream = np.random.SeedSequence([seed, epoch, *shape]).generate_state(1, np.uint64)
    count = int(np.prod(shape))
    counters = ids.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
    bits: NDArray[Any] = stream + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits >> np.uint64(40)).astype(np.float32) / np.float32(2**24)).reshape(len(ids), *shape)
