"""The suite's models as a service: what `reject_above` keeps and refuses, and how true the probabilities are.

    python -m benchmarks.service DATA WORK [key=value ...]

Good images are a set's test images, and foreign ones are every sixth of `flowers`. All go through `predict`.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import rcal_dist
from benchmarks import runs, suite

SETS, BINS = ("clothing-clean", "clothing-noise40", "faces"), 10


def row(data: Path, work: Path, name: str, settings: list[str]) -> list[object]:
    suite.measure(data, work, name, settings)
    train, test = suite.load(data, suite.CASES[name])
    model = rcal_dist.load_model(suite.plan_run(work, name, train, test, settings).out)
    good, foreign = (
        model.predict(list(rows.index), 1)
        for rows in (test, suite.load(data, suite.CASES["flowers"])[0][::6])
    )
    kept = [np.mean(good.outlier_probability <= model.reject_above[share]) for share in ("0.95", "0.99")]
    refused = np.mean(foreign.outlier_probability > model.reject_above["0.95"])
    gaps = good.probability - (good.label.to_numpy() == test.clean.to_numpy())
    error = gaps.groupby(
        pd.qcut(good.probability.rank(method="first"), BINS, labels=False)
    ).sum().abs().sum() / len(good)
    return [name, *(f"{share:.1%}" for share in (*kept, refused, error))]


def table(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    return (row(data, work, name, [*settings, "seed=0"]) for name in SETS)


if __name__ == "__main__":
    header = ["Model", "Good images kept at 0.95", "At 0.99", "Flowers refused at 0.95", "Calibration error"]
    runs.print_table(header, table(**vars(runs.parser(__doc__).parse_intermixed_args())))
