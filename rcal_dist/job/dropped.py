"""The features of the images as they were before a person dropped some.

The audit needs them: with its plainest junk gone, a set would look clean, and the rest would pass.
"""

from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.ingest.corrections import rows_in
from rcal_dist.job.embedding import Embedder, embed
from rcal_dist.job.job import Job


class Interleaved:
    """Two matrices that may not fit in memory, read as one."""

    def __init__(self, first: NDArray[Any], second: NDArray[Any], of_first: NDArray[np.bool_]) -> None:
        self.first, self.second, self.of_first = first, second, of_first
        self.places = np.where(of_first, of_first.cumsum(), (~of_first).cumsum()) - 1
        self.shape, self.dtype = (len(of_first), first.shape[1]), np.promote_types(first.dtype, second.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, ids: NDArray[np.intp]) -> NDArray[Any]:
        rows, of_first = np.empty((len(ids), self.shape[1]), self.dtype), self.of_first[ids]
        rows[of_first] = self.first[self.places[ids[of_first]]]
        rows[~of_first] = self.second[self.places[ids[~of_first]]]
        return rows


def with_dropped(
    job: Job, whole: Dataset, stored: NDArray[Any], embedder: Embedder, scratch: Path
) -> NDArray[Any]:
    """By the ids of `whole`. `stored` has the training set's rows, and the cache usually the rest."""
    kept = np.isin(np.arange(len(whole)), rows_in(whole, job.train))
    reader = open_reader(whole, job.config.data)
    dropped = embed(job, embedder._replace(title="audit"), reader, scratch, np.flatnonzero(~kept))
    return cast(NDArray[Any], Interleaved(stored, dropped, kept))
