"""`lof_scores` at its defaults beside scikit-learn on all cores.

    python -m benchmarks.speed.lof [EMBEDDINGS.npy ...]

The files are joined and scored as one class. Without any, 88,000 × 512 clustered vectors are generated.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.neighbors import LocalOutlierFactor

from benchmarks.generated import write_embeddings
from benchmarks.speed.timing import timed
from rcal_dist import lof_scores


def compare(files: list[Path]) -> None:
    vectors = np.concatenate([np.load(file) for file in files]).astype(np.float32)
    peer, scores = LocalOutlierFactor(20, n_jobs=-1), []
    lof_scores(vectors[:100])  # Imports.
    own, theirs = timed(lambda: scores.extend(lof_scores(vectors))), timed(lambda: peer.fit(vectors))
    tenth = len(vectors) // 10
    same = np.isin(np.argsort(scores)[-tenth:], np.argsort(peer.negative_outlier_factor_)[:tenth]).mean()
    print(f"{vectors.shape}: scikit-learn {theirs:.1f} s, rcal {own:.1f} s, {theirs / own:.1f}×")
    print(f"{same:.1%} of the top tenth are the same")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if not (files := [Path(name) for name in sys.argv[1:]]):
            files = [Path(folder, "generated.npy")]
            write_embeddings(files[0], np.array([88_000]), 512, separation=0.7, noise=0)
        compare(files)
