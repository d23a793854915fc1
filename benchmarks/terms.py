"""Take each term and constant out of the audit in turn, and see whether the suite misses it.

    python -m benchmarks.terms DATA WORK [key=value ...]

It audits the stored embeddings of the suite's runs again, in this process, with the names and without.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from benchmarks import runs, suite
from rcal_dist.config import load_config
from rcal_dist.distributed import process
from rcal_dist.distributed.world import alone
from rcal_dist.job.job import Job
from rcal_dist.job.results import stored_embeddings, stored_groups, stored_names, stored_quality
from rcal_dist.method.audit import evidence, junk
from rcal_dist.stages.audit import audit

NO_TERM = evidence.Term(lambda fit: lambda rows: torch.zeros(len(rows.ids), len(fit.sums)))


def fixed(**values: float) -> dict[str, Any]:
    """Hold some parameters of the junk model at these values."""
    return {
        "junk.START": junk.START._replace(**values),
        "junk.PRIOR_MEAN": junk.PRIOR_MEAN._replace(**values),
        "junk.PRIOR_DEVIATION": junk.PRIOR_DEVIATION._replace(**dict.fromkeys(values, 0.02)),
    }


# What is taken out → the names in `method/audit` that change.
CHANGES: dict[str, dict[str, Any]] = {
    "Nothing": {},
    "The nearest mean": {"run.EMBEDDING_TERMS": evidence.EMBEDDING_TERMS[1:]},
    "Its saturation": {"evidence.SATURATION": 100},
    "Ridge regression": {"run.EMBEDDING_TERMS": evidence.EMBEDDING_TERMS[:1]},
    "Whitening": {"space.SHRINKAGE": 1000},
    "The image-text model's features": {"run.second_features": lambda *_: NO_TERM},
    "The names' logits": {"names.Names.term": lambda _: NO_TERM},
    "Their centring": {"names.midpoints": lambda *_: 0},
    "Sharpening": {"noise.SHARPENING": 0},
    "The transition matrix's prior": {"transitions.PRIOR_ROWS": 0.01},
    "The square root of trust": {"rounds.fitting_weight": lambda wrong: 1 - wrong},
    "Junk: the names": {"names.NameLevels.junk_evidence": lambda _, rows: 0 * rows.logit},
    "Junk: the misnamed kind": fixed(misnamed_bias=-20),
    "Junk: the distance": fixed(distance_slope=-20),
    "Junk: its whitened part": {"junk.HALF_WHITENED_CLASSES": 1e9},
    "Junk: each class's looseness": {"rounds.less_looseness": lambda features, *_: features},
    "Junk: likeness to other junk": fixed(like_junk_slope=-20, misnamed_like_junk_slope=-20),
    "Junk: labels that are on topic": fixed(on_topic=-20),
    "Junk: each label's own share": {"junk.EM_STEPS": 0},
    "Junk: over five deviations": {"junk.FAR_DEVIATIONS": 1000},
    "Junk: caution": {"junk.CAUTION": 0},
    "Junk: its third round": {"rounds.JUNK_ROUNDS": 2},
}


def figures(job: Job, train: pd.DataFrame, with_names: bool) -> dict[str, float]:
    labels, names = job.train.labels, stored_names(job) if with_names else None
    given = stored_embeddings(job), labels, len(job.train.classes)
    found = audit(
        *given, alone(), names=names, groups=stored_groups(job), junk=stored_quality(job).marks("blank")
    )
    ids = pd.Index(job.train.table(["key"])["key"].to_pylist()).get_indexer(train.index)
    result = {"score": found.score[ids], "flagged": found.flagged[ids], "noise_rate": found.score.mean()}
    return suite.judge(train, {"rcal": {name: value.tolist() for name, value in result.items()}})


def rows(data: Path, work: Path, settings: list[str]) -> Iterator[list[object]]:
    cases = []
    for name, case in suite.CASES.items():
        suite.measure(data, work, name, [*settings, "seed=0"])
        train, test = suite.load(data, case)
        out = suite.plan_run(work, name, train, test, [*settings, "seed=0"]).out
        cases.append((Job(load_config(out), alone(), logs=False), train))
    for title, change in CHANGES.items():
        cells = []
        with ExitStack() as patches:
            for name, value in change.items():
                patches.enter_context(mock.patch(f"rcal_dist.method.audit.{name}", value))
            for with_names in True, False:
                each = pd.DataFrame(figures(job, train, with_names) for job, train in cases)
                cells += [f"{each[f'rcal {figure}'].mean():.3f}" for figure in ("ap", "f1")]
                cells.append(f"{np.mean(each['rcal noise error']):.1%}")
        yield [title, *cells]


if __name__ == "__main__":
    process.keep_freed_memory()
    header = ["Taken out", "With names: AP", "F1", "Noise rate's error", "Without: AP", "F1", "Error"]
    runs.print_table(header, rows(**vars(runs.parser(__doc__).parse_intermixed_args())))
