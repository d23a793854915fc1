"""Should the image-text model's features join or replace the backbone's?

    python -m benchmarks.features DATA WORK [key=value ...] [--sets NAME ...]

Each cell is a balanced probe's accuracy, trained on the images that the suite's run does not flag.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from benchmarks import peers, runs, sets, suite

WITH_TEST_SET = [name for name in suite.CASES if name not in ("flowers", "vegetables")]


def accuracies(data: Path, work: Path, name: str, settings: list[str]) -> list[float]:
    suite.measure(data, work, name, settings)
    train, test = suite.load(data, suite.CASES[name])
    run, classes = suite.plan_run(work, name, train, test, settings), pd.Index(sorted(set(train.label)))
    test_run = run.out.with_name(f"{run.out.name}-features")
    runs.rcal("embed", *run.command, f"data.train={sets.without_truth(test, work)}", f"out={test_run}")
    kept = train[~np.array(runs.read_json(run.out.with_suffix(".json"))["flagged"])]
    backbone, text = (
        [suite.embedded(folder, rows, classes, stage) for folder, rows in ((run.out, kept), (test_run, test))]
        for stage in ("embed", "text")
    )
    scale = (backbone[0].x.var(0).sum() / text[0].x.var(0).sum()).sqrt()  # Each gets the same variance.
    text = [rows._replace(x=scale * rows.x) for rows in text]
    both = [
        one._replace(x=F.normalize(torch.cat([one.x, other.x], 1)))
        for one, other in zip(backbone, text, strict=True)
    ]
    return [peers.best_accuracy(*pair, len(classes)) for pair in (backbone, text, both)]


def rows(data: Path, work: Path, settings: list[str], names: list[str]) -> Iterator[list[object]]:
    table = []
    for name in names:
        table.append(accuracies(data, work, name, [*settings, "seed=0"]))
        yield [name, *table[-1]]
    yield ["**Mean**", *np.mean(table, 0)]


if __name__ == "__main__":
    parser = runs.parser(__doc__)
    parser.add_argument("--sets", dest="names", nargs="+", choices=WITH_TEST_SET, default=WITH_TEST_SET)
    header = ["Set", "The backbone's", "The image-text model's", "Both"]
    runs.print_table(header, rows(**vars(parser.parse_intermixed_args())))
