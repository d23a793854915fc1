"""Clustered unit vectors with wrong labels, of any size, written a block at a time."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from rcal_dist.ingest.derive import add_noise
from rcal_dist.method.phrases import phrases_for
from rcal_dist.storage.layout import EMBEDDINGS_FILE, PHRASES_FILE
from rcal_dist.storage.phrases_file import Phrases
from rcal_dist.storage.rows import create_rows, write_rows

BLOCK = 16_384
ROWS_A_CLUSTER = 1000


def write_embeddings(
    path: Path, counts: NDArray[np.integer], dim: int, separation: float = 0.25, noise: float = 0.2
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Each class is a centre with clusters around it. Returns the given labels and the true ones."""
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    truth = random.permutation(np.repeat(np.arange(len(counts)), counts))
    clusters = -(-counts // ROWS_A_CLUSTER)
    cluster = torch.from_numpy((np.cumsum(clusters) - clusters)[truth] + random.integers(clusters[truth]))
    centres = torch.randn(len(counts), dim, generator=generator).repeat_interleave(
        torch.from_numpy(clusters), 0
    )
    centres = separation * (centres + torch.randn(centres.shape, generator=generator))
    create_rows(path, len(truth), dim)
    for start in range(0, len(truth), BLOCK):
        own = centres[cluster[start : start + BLOCK]]
        write_rows(path, start, F.normalize(own + torch.randn(own.shape, generator=generator)))
    return add_noise(truth, len(counts), noise, "prior", random), truth


def write_names(run: Path, truth: NDArray[np.integer], dim: int) -> None:
    """What the stages `text` and `phrases` would store. Each image lies around its class's phrase."""
    generator, path = torch.Generator().manual_seed(1), run / "text" / EMBEDDINGS_FILE
    phrases = phrases_for([str(k) for k in range(truth.max() + 1)], {}, [])
    features = F.normalize(torch.randn(len(phrases), dim, generator=generator))
    words, owners = zip(*phrases, strict=True)
    Phrases(list(words), np.array(owners), features.numpy(), 50, "generated").save(
        run / "phrases" / PHRASES_FILE
    )
    create_rows(path, len(truth), dim)
    for start in range(0, len(truth), BLOCK):
        own = 4 * features[truth[start : start + BLOCK]]
        write_rows(path, start, F.normalize(own + torch.randn(own.shape, generator=generator)))


def long_tailed(total: int, classes: int, imbalance: float) -> NDArray[np.integer]:
    shares = imbalance ** -np.linspace(0, 1, classes)
    return np.rint(total * shares / shares.sum()).astype(int)
