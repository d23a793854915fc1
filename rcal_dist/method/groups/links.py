"""Which neighbors show one thing. No one distance suits every set, so this is a ratio test (Lowe, 2004).

A pair's distance is divided by that of the neighbors around it. In few dimensions, unrelated rows have small
ratios too, so each limit also bounds the links that chance would give.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rcal_dist.method.groups.graph import BACKGROUND, BLOCK_ROWS, Floats, Graph


class Limit(NamedTuple):
    ratio: float
    chance: float  # Links a row.


COPY, SAME_THING, PAIR = Limit(0.06, 1e-4), Limit(1 / 3, 0.005), Limit(2 / 3, 0.02)
ALIKE_RATIO = 0.6
LEAST_BACKGROUND = 0.1  # Of the usual one. Many copies of one image are a dense region too.
SAME_THUMBNAIL = 0.002  # Of its variance.


class Ratios:
    def __init__(self, graph: Graph, within_labels: float) -> None:
        """`within_labels` caps the background, or a small, tight class would pass for one thing."""
        usual = np.quantile(graph.background, 0.75)
        scale = np.sqrt(
            graph.background.clip(LEAST_BACKGROUND * usual).clip(1e-12, max(within_labels, 1e-12))
        )
        self.values = graph.distances / scale[:, None] / scale[graph.ids]
        self.spacing = float(np.median(graph.spacing))

    def under(self, limit: Limit) -> NDArray[np.bool_]:
        """[N, KEPT]"""
        return self.values <= min(limit.ratio, (limit.chance / BACKGROUND) ** self.spacing)


def isolated_pairs(graph: Graph, spacing: float) -> NDArray[np.bool_]:
    """[N, KEPT]: two rows that are each other's nearest, and far nearer than the next. Most crops are such.

    These links cannot form chains, so they may be looser than the others.
    """
    nearest, following = graph.ids[:, 0], np.sqrt(graph.distances[:, 1])
    mutual = nearest[nearest] == np.arange(len(nearest))
    apart = graph.distances[:, 0] < min(PAIR.ratio, PAIR.chance**spacing) * following * following[nearest]
    return (mutual & apart)[:, None] & (np.arange(graph.ids.shape[1]) == 0)


def same_thumbnail(graph: Graph, thumbnails: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """[N, KEPT], from a few grey pixels [N, P]. Shrinking and blurring move an embedding, but not these."""
    same = np.zeros(graph.ids.shape, bool)
    for start in range(0, len(same), BLOCK_ROWS):
        some = slice(start, start + BLOCK_ROWS)
        own: Floats = thumbnails[some, None].astype(np.float32)
        same[some] = np.square(own - thumbnails[graph.ids[some]]).mean(2) < SAME_THUMBNAIL * own.var(2)
    return same
