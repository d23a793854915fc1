"""Which test images show the same thing as a training image."""

from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.loading.reader import Reader
from rcal_dist.evaluation.test_set import Leak, labels_by_name
from rcal_dist.job.dropped import Interleaved
from rcal_dist.job.job import Job
from rcal_dist.job.neighbors import group_rows
from rcal_dist.job.quality import measure
from rcal_dist.job.results import stored_embeddings, stored_quality
from rcal_dist.method.audit.space import Embeddings
from rcal_dist.method.groups.grouping import Clues


def find_leak(job: Job, reader: Reader, features: NDArray[np.floating], scratch: Path) -> Leak:
    """The two sets are grouped as one, on the model's features. A set is named by its first row."""
    train, test = job.train, reader.dataset
    stored = stored_embeddings(job, job.config.final_features)
    both = Interleaved(stored, features, np.arange(len(train) + len(test)) < len(train))
    hashes, given = (np.concatenate([train.column(name), test.column(name)]) for name in ("hash", "group"))
    clues = Clues(
        np.concatenate([train.labels, labels_by_name(test, train.classes)]),
        [],
        hashes,
        given,
        np.concatenate([stored_quality(job).thumbnail, measure(job, reader, scratch).thumbnail]),
    )
    groups = group_rows(cast(Embeddings, both), clues, scratch, job.world)[0]
    return Leak(*(first[len(train) :] < len(train) for first in (groups.original, groups.group)))
