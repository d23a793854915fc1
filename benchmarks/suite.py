"""`quickstart` on real and injected noise, beside the truth, cleanlab and a balanced probe.

    python -m benchmarks.suite DATA WORK [key=value ...] [--sets NAME ...] [--seeds N ...] [--names HOW]

To measure another checkout of rcal, put it on PYTHONPATH. The embeddings stay in rcal's own cache.
"""

import shutil
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from benchmarks import peers, runs, sets


class Case(NamedTuple):
    folder: str
    column: str = "label"
    small: bool = False
    group_column: str | None = None
    table: str = "train"


CASES = {
    "flowers": Case("flowers"),
    "vegetables": Case("vegetables"),
    "faces": Case("faces"),
    "signs": Case("signs"),
    "clothing-clean": Case("clothing", "clean"),
    "clothing-noise40": Case("clothing", "noise40"),
    "cifar10-human40": Case("cifar10-lt", "human40", small=True),
    "cifar100-noise40": Case("cifar100-lt", "noise40", small=True),
}
NOISES = "noise20", "noise40", "noise50"
ON_REQUEST = {
    "signs-track": Case("signs", group_column="track"),
    **{f"whole-cifar10-{noise}": Case("cifar10-lt", noise) for noise in (*NOISES, "human18", "human40")},
    **{f"whole-cifar100-{noise}": Case("cifar100-lt", noise) for noise in NOISES},
    **{name: Case("web-noise", table=name) for name in ("cifar10-junk5", "cifar10-junk30", "cifar80-junk15")},
}
PEERS_CODE = Path(peers.__file__).read_bytes(), version("cleanlab")
# Title → figure → its heading and format.
TABLES = {
    "Balanced accuracy on the test set, and rcal's estimate with the test set hidden": {
        "probe accuracy": ("Balanced probe", ".1f"),
        "cleanlab accuracy": ("cleanlab", ".1f"),
        "rcal accuracy": ("rcal", ".1f"),
        "estimate": ("Estimate", ".1f"),
        "low": ("90% interval from", ".1f"),
        "high": ("to", ".1f"),
        "width": ("Width", ".1f"),
        "estimate error": ("Error", ".1f"),
        "interval holds": ("Interval holds", ".0%"),
    },
    "Finding junk and wrong labels: average precision of the ranking, and F1 of the flags": {
        "cleanlab ap": ("AP: cleanlab", ".2f"),
        "outliers ap": ("with outliers", ".2f"),
        "rcal ap": ("rcal", ".2f"),
        "cleanlab f1": ("F1: cleanlab", ".2f"),
        "outliers f1": ("with outliers", ".2f"),
        "rcal f1": ("rcal", ".2f"),
        "rcal precision": ("rcal's precision", ".2f"),
        "rcal recall": ("recall", ".2f"),
    },
    "The noise rate: the share of images that are junk or mislabelled": {
        "true noise": ("Truth", ".1%"),
        "cleanlab noise": ("cleanlab", ".1%"),
        "rcal noise": ("rcal", ".1%"),
        "cleanlab noise error": ("Error: cleanlab", ".1%"),
        "rcal noise error": ("rcal", ".1%"),
        "cleanlab flagged": ("Flagged: cleanlab", ".1%"),
        "rcal flagged": ("rcal", ".1%"),
        "rcal calibration": ("rcal's calibration error", ".1%"),
    },
}


class Run(NamedTuple):
    command: list[str]  # Without its data and its folder.
    train_table: Path
    test_table: Path | None
    out: Path


def load(data: Path, case: Case) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    train = sets.read(table := data / case.folder / f"{case.table}.csv", case.column)
    if case.group_column:
        train["group"] = sets.read(table, case.group_column).label
    if not (data / case.folder / "test.csv").exists():
        return train, None
    test = sets.read(data / case.folder / "test.csv", "clean")
    return (sets.small_train(train), sets.small_test(test)) if case.small else (train, test)


def run_rcal(out: Path, settings: list[str], paths: pd.Index, test_table: Path | None) -> dict[str, Any]:
    """A run that has no test set, and then the score of its model on one."""
    runs.rcal("run", *settings, f"out={out}")
    found = {"estimate": runs.read_json(out / "evaluate" / "metrics.json")["estimate"]}
    if (out / "audit").exists():  # The settings may have switched it off.
        samples = pd.read_csv(out / "audit" / "samples.csv", index_col="key").loc[paths]
        found["score"], found["flagged"] = samples.issue_score.tolist(), samples.is_issue.tolist()
        found["noise_rate"] = runs.read_json(out / "audit" / "summary.json")["noise_rate"]
    if test_table:
        shutil.copy(out / "evaluate" / "predictions.safetensors", out.with_suffix(".safetensors"))
        runs.rcal("evaluate", out, f"data.test={test_table}")
        found["accuracy"] = runs.read_json(out / "evaluate" / "metrics.json")["balanced_top1"]
    return found


def embedded(run: Path, rows: pd.DataFrame, classes: pd.Index, stage: str = "embed") -> peers.Embedded:
    """A run's embeddings, in the order of `rows`."""
    indexes = (
        pd.read_parquet(index, columns=["id", "key"]) for index in run.glob("datasets/*/index.parquet")
    )
    ids = pd.concat(indexes).set_index("key").id.loc[rows.index]
    x = np.load(run / stage / "embeddings.npy")[ids]
    return peers.Embedded(torch.from_numpy(x).float(), torch.tensor(classes.get_indexer(rows.label)))


def run_peers(
    out: Path, settings: list[str], train: pd.DataFrame, test: pd.DataFrame | None, work: Path
) -> dict[str, Any]:
    """On the embeddings of the run in `out`. The result is kept for as long as those stay the same."""
    classes = pd.Index(sorted(set(train.label)))
    features = embedded(out, train, classes)
    test_table = None if test is None else sets.without_truth(test, work)

    def measure() -> dict[str, Any]:
        if test is None:
            return peers.measure(features, None, len(classes))
        test_run = out.with_name(f"{out.name}-test")
        backbone_only = [setting for setting in settings if not setting.startswith("text.")]
        runs.rcal(
            "embed", *backbone_only, "text.enabled=false", f"data.train={test_table}", f"out={test_run}"
        )
        return peers.measure(features, embedded(test_run, test, classes), len(classes))

    inputs = features.x.numpy().tobytes(), features.y.tolist(), test_table
    key = runs.fingerprint(inputs, PEERS_CODE)
    return runs.kept(work / "peers" / f"{key}.json", measure)


def calibration_error(score: np.ndarray, wrong: np.ndarray) -> float:
    """The mean gap between the scores and the share that is wrong, in five bins of the score."""
    return np.abs(np.bincount(np.digitize(score, [0.2, 0.4, 0.6, 0.8]), score - wrong)).sum() / len(score)


def judge(train: pd.DataFrame, results: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Each contender's figures by the truth. Junk has an empty true label, so any label of it is wrong."""
    scored = (train.clean != sets.UNSCORED).to_numpy()
    wrong = (train.label != train.clean).to_numpy()[scored]
    figures = {"true noise": wrong.mean()}
    for name, result in results.items():
        own = {}
        if "accuracy" in result:
            own["accuracy"] = result["accuracy"]
        if "noise_rate" in result:
            own["noise"] = result["noise_rate"]
            own["noise error"] = abs(result["noise_rate"] - wrong.mean())
        if "score" in result:
            score, flagged = np.array(result["score"])[scored], np.array(result["flagged"])[scored]
            own["flagged"] = flagged.mean()
            if name == "rcal":  # The peers' scores are no probabilities.
                own["calibration"] = calibration_error(score, wrong)
            if wrong.any():
                own["ap"] = average_precision_score(wrong, score)
                own["precision"], own["recall"], own["f1"], _ = precision_recall_fscore_support(
                    wrong, flagged, average="binary", zero_division=0
                )
        figures |= {f"{name} {figure}": value for figure, value in own.items()}

    estimate, accuracy = results["rcal"].get("estimate"), results["rcal"].get("accuracy")
    if estimate:
        figures |= {"estimate": estimate["balanced_top1"], "low": estimate["low"], "high": estimate["high"]}
        figures["width"] = estimate["high"] - estimate["low"]
    if estimate and accuracy is not None:
        figures["estimate error"] = abs(estimate["balanced_top1"] - accuracy)
        figures["interval holds"] = float(estimate["low"] <= accuracy <= estimate["high"])
    return figures


def plan_run(
    work: Path, name: str, train: pd.DataFrame, test: pd.DataFrame | None, settings: Sequence[str]
) -> Run:
    command = ["quickstart", "tracking.enabled=false", *settings]
    tables = sets.without_truth(train, work), None if test is None else sets.without_truth(test, work)
    return Run(command, *tables, runs.code_folder(work) / f"{name}-{runs.fingerprint(command, *tables)}")


def measure(
    data: Path, work: Path, name: str, settings: Sequence[str], names: str = "own"
) -> dict[str, float]:
    train, test = load(data, (CASES | ON_REQUEST)[name])
    if names != "own":
        settings = [*settings, f"text.descriptions={sets.other_names(train, names, work)}"]
    command, train_table, test_table, out = plan_run(work, name, train, test, settings)
    own = [*command, f"data.train={train_table}", *(["data.group_column=group"] if "group" in train else [])]
    ours = runs.kept(out.with_suffix(".json"), partial(run_rcal, out, own, train.index, test_table))
    return judge(train, {"rcal": ours} | run_peers(out, command, train, test, work))


def print_tables(figures: pd.DataFrame) -> None:
    """From a row for each set. A mean is over the sets that have the figure."""
    means = figures.mean().drop(["estimate", "low", "high"])  # Only their errors compare across sets.
    rows = pd.concat([figures, means.to_frame("**Mean**").T])
    for title, columns in TABLES.items():
        headings, formats = zip(*columns.values(), strict=True)
        table = rows.reindex(columns=list(columns)).dropna(how="all")
        print(f"\n{title}\n")
        runs.print_table(
            ["Set", *headings],
            ([name, *map(cell, values, formats)] for name, values in table.iterrows()),
        )


def cell(value: float, spec: str) -> str:
    return "" if np.isnan(value) else format(value, spec)


def main(data: Path, work: Path, settings: list[str], cases: list[str], seeds: list[int], names: str) -> None:
    print(f"rcal is {runs.package_folder()}, and its runs are in {runs.code_folder(work)}", flush=True)

    def mean_figures(case: str) -> pd.Series:
        return pd.DataFrame(measure(data, work, case, [*settings, f"seed={s}"], names) for s in seeds).mean()

    print_tables(pd.DataFrame({case: mean_figures(case) for case in cases}).T)


if __name__ == "__main__":
    parser = runs.parser(__doc__)
    parser.add_argument("--sets", dest="cases", nargs="+", choices=CASES | ON_REQUEST, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="each figure is their mean")
    parser.add_argument("--names", choices=["own", "codes", "shuffled"], default="own", help="of the classes")
    main(**vars(parser.parse_intermixed_args()))
