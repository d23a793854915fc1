"""Which samples a step sees: a pure function of the seed, the epoch and the step.

The dataset is cut into chunks, short runs of neighbors in one shard. An epoch shuffles the chunks and
the samples within each, then cuts that sequence into one lane for each slot of the global batch. A rank
owns adjacent slots, hence one stretch of the sequence: a chunk is fetched once, by one node, and is used
up within a few steps.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from rcal_dist.errors import UserError

MAX_CHUNK = 64
LEAST_CHUNKS = 4096


def chunk_starts(shard_of: NDArray[np.int32]) -> NDArray[np.int64]:
    """The first id of each chunk, followed by the number of samples. Small sets get chunks of one."""
    size = int(np.clip(len(shard_of) // LEAST_CHUNKS, 1, MAX_CHUNK))
    edges = [0, *(np.flatnonzero(shard_of[1:] != shard_of[:-1]) + 1), len(shard_of)]
    starts = [np.arange(first, end, size) for first, end in itertools.pairwise(edges)]
    return np.concatenate([*starts, [len(shard_of)]])


def check_batch_size(stage: str, size: int, images: int, ranks: int, passes: int = 1) -> None:
    setting, slices = f"{stage}.batch_size={size}", ranks * passes
    if size > images:
        raise UserError(f"{setting} is more than the {images:,} training images. Lower it.")
    if size % slices:
        among = f"{ranks} ranks" + (f" × {passes} accumulated passes" if passes > 1 else "")
        raise UserError(f"{setting} does not divide among {among}. Use a multiple of {slices}.")
    if size < 2 * slices:
        raise UserError(f"{setting} leaves a rank one image a pass. BatchNorm and mixup need two.")


class Sampler:
    def __init__(
        self, shard_of: NDArray[np.int32], batch_size: int, seed: int, among: NDArray[np.intp] | None = None
    ) -> None:
        """`among` holds the ids to draw from, if not all."""
        self.batch_size, self.seed, self._among = batch_size, seed, among
        shard_of = shard_of if among is None else shard_of[among]
        self.steps_per_epoch = len(shard_of) // batch_size
        self._starts = chunk_starts(shard_of)
        self._epoch = -1
        self._lanes = np.empty((0, 0), np.int32)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def ids(self, step: int) -> NDArray[np.int64]:
        """The global batch. Steps count on through the epochs."""
        if self.epoch(step) != self._epoch:
            self._epoch = self.epoch(step)
            self._lanes = self._shuffle(self._epoch)
        places = self._lanes[:, step % self.steps_per_epoch].astype(np.int64)
        return places if self._among is None else self._among[places]

    def _shuffle(self, epoch: int) -> NDArray[np.int32]:
        """[batch, steps]. The samples that fill no batch are a different few in each epoch."""
        random = np.random.default_rng([self.seed, epoch])
        chunks = random.permutation(len(self._starts) - 1)
        sizes = np.diff(self._starts)[chunks, None]
        within = np.tile(np.arange(sizes.max(), dtype=np.int32), (len(chunks), 1))
        random.permuted(within, axis=1, out=within)
        present = within < sizes
        within += self._starts[chunks, None].astype(np.int32)
        return within[present][: self.batch_size * self.steps_per_epoch].reshape(self.batch_size, -1)
