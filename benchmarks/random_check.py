"""What right answers in the random check do to the estimate.

    python -m benchmarks.random_check DATA WORK [key=value ...]

The truth answers for the suite's runs, and "can't tell" where it is unclear. Each trial draws anew.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import runs, sets, suite
from rcal_dist.config import load_config
from rcal_dist.data.decisions.store import Shown
from rcal_dist.data.run_datasets import training_set
from rcal_dist.evaluation.checked import checked_score, sample_order
from rcal_dist.method.estimate.interval import UNCHECKED
from rcal_dist.method.estimate.sample_order import SampleOrder
from rcal_dist.storage.predictions_file import Predictions

SETS = "faces", "cifar10-human40", "cifar100-noise40"
ANSWERS, TRIALS = 300, 100


def row(data: Path, work: Path, name: str, settings: list[str]) -> list[object]:
    before = suite.measure(data, work, name, settings)
    train, test = suite.load(data, suite.CASES[name])
    out = suite.plan_run(work, name, train, test, settings).out
    found, dataset = Predictions.load(out.with_suffix(".safetensors")), training_set(load_config(out))
    images = dataset.table(["hash", "key", "label"]).to_pandas().drop_duplicates("hash").set_index("hash")
    images = images.loc[found.hashes]
    clean = train.clean[images.key].to_numpy()
    truth, clear = pd.Index(found.classes).get_indexer(clean), clean != sets.UNSCORED
    labels, nothing = images.label.to_numpy(), Shown.nothing()
    rates = sample_order(found.hashes, labels, dataset.class_counts, found, nothing).rates
    random, trials = np.random.default_rng(0), []
    for _ in range(TRIALS):
        hashes = random.integers(2**64, size=len(truth), dtype=np.uint64)
        order = SampleOrder(hashes, rates)
        seen = order.keys <= np.sort(order.keys[clear])[ANSWERS - 1]
        shown = nothing._replace(answered=found.hashes[seen & clear], skipped=found.hashes[seen & ~clear])
        trials.append(checked_score(found, np.where(seen, truth, UNCHECKED), order, shown).scores.percent())
    (value, low, high), true = np.transpose(trials), before["rcal accuracy"]
    shares = np.mean(abs(value - true) <= 4), np.mean((low <= true) & (true <= high))
    after = abs(value - true).mean(), (high - low).mean(), *(f"{share:.0%}" for share in shares)
    return [name, before["estimate error"], before["width"], *after]


def table(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    return (row(data, work, name, [*settings, "seed=0"]) for name in SETS)


if __name__ == "__main__":
    header = [
        "Set",
        "Before: error",
        "Width",
        "After: mean error",
        "Width",
        "Within 4 points",
        "Interval holds",
    ]
    runs.print_table(header, table(**vars(runs.parser(__doc__).parse_intermixed_args())))
