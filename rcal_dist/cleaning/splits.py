"""Validation and test splits that keep shots of one thing together, and leave a rare class its images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from rcal_dist.data.decisions.store import Hashes
from rcal_dist.review.review_data import ReviewData
from rcal_dist.storage.tensor_file import load_tensors

Ints = NDArray[np.integer]

LEAST_FOR_TRAINING = 5  # Images of a class.


def things(review: ReviewData) -> Ints:
    """[N]: a number that exact copies share, and groups, and the clusters that the folds keep whole."""
    dataset, count = review.dataset, len(review.dataset)
    signs = [dataset.column("hash"), dataset.column("group"), review.findings["group"] + 1]
    if review.groups_file.exists():
        clusters = load_tensors(review.groups_file, "numpy", ["cluster"])[0]["cluster"]
        signs.append(np.append(clusters + 1, 0)[review.rows])
    links = []
    for sign in signs:  # In each, 0 stands for none.
        ids = np.flatnonzero(sign)
        _, first, number = np.unique(sign[ids], return_index=True, return_inverse=True)
        links.append(np.stack([ids, ids[first[number]]])[:, first[number] != np.arange(len(ids))])
    edges = np.concatenate(links, axis=1)
    return connected_components(coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (count, count)))[1]


def split(labels: Ints, things: Ints, hashes: Hashes, shares: Sequence[float]) -> NDArray[np.int8]:
    """[N]: 0 for training, and from 1 on the place of a share. The hashes stand in for chance."""
    _, things = np.unique(things, return_inverse=True)
    members = csr_array((np.ones(len(labels), np.int32), (things, labels)))  # [things, K]
    sizes = np.bincount(labels)
    floor = np.maximum(LEAST_FOR_TRAINING, sizes * (1 - sum(shares)) / 2)
    chosen, training = np.zeros(members.shape[0], np.int8), sizes.copy()
    at_random = things[hashes.argsort()]
    at_random = at_random[np.sort(np.unique(at_random, return_index=True)[1])]
    smallest_first = at_random[np.bincount(things)[at_random].argsort(kind="stable")]
    held = np.zeros((len(shares), len(sizes)), int)

    def hold_out(number: int, order: Ints, wanted: NDArray[np.floating], any_size: bool) -> None:
        for thing in order[chosen[order] == 0]:
            span = slice(members.indptr[thing], members.indptr[thing + 1])
            classes, counts = members.indices[span], members.data[span]
            lacking = wanted[classes] - held[number, classes]
            helps = lacking.max() > 0 if any_size else counts @ (2 * lacking - counts) > 0
            if helps and (training[classes] - counts >= floor[classes]).all():
                chosen[thing] = number + 1
                held[number, classes] += counts
                training[classes] -= counts

    for number, share in enumerate(shares):
        hold_out(number, at_random, share * sizes, any_size=False)
        if not held[number].all():  # A class should be in each split, if it can spare anything.
            hold_out(number, smallest_first, np.ones(len(sizes)), any_size=True)
    return chosen[things]
