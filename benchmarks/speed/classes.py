"""How the audit's time grows with the number of classes, on 30,000 generated rows of 256 dimensions.

python -m benchmarks.speed.classes
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import rcal_dist
from benchmarks.generated import write_embeddings
from benchmarks.speed.timing import timed

if __name__ == "__main__":
    seconds = {}
    for classes in 100, 1000, 10_000:
        with tempfile.TemporaryDirectory() as folder:
            labels, _ = write_embeddings(Path(folder, "e.npy"), np.full(classes, 30_000 // classes), 256, 0.5)
            seconds[classes] = timed(partial(rcal_dist.audit, np.load(Path(folder, "e.npy")), labels))
        ratio = seconds[classes] / seconds.get(classes // 10, seconds[classes])
        print(f"{classes:,} classes: {seconds[classes]:.1f} s, {ratio:.1f}× the time before", flush=True)
