import csv
import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import rcal_dist
from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.dataset import Dataset
from tests.method.test_audit import clusters
from tests.support.commands import Ranks, command_line, refused, succeeds
from tests.support.images import write_file
from tests.support.runs import model_bytes

NAMES = np.array(["NA", "007", "=1+1"])


def table(folder):
    with (folder / "samples.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def files(tmp_path):
    embeddings, labels = clusters([200, 100, 31])
    labels[:30] = (labels[:30] + 1) % 3
    np.save(tmp_path / "e.npy", embeddings.astype(np.float16))
    write_file(
        tmp_path / "l.csv", "Key;Kind\n" + "".join(f"k{n};{name}\n" for n, name in enumerate(NAMES[labels]))
    )
    return tmp_path / "e.npy", tmp_path / "l.csv", NAMES[labels]


def test_the_command_on_any_ranks_equals_the_function(files, tmp_path):
    command = "audit", *files[:2], "--label-column=kind", "--out"
    succeeds(*command, tmp_path / "one")
    Ranks(3, command_line, *command, tmp_path / "three").succeed()
    expected = rcal_dist.audit(np.load(files[0]), files[2])
    for folder in tmp_path / "one", tmp_path / "three":
        rows = table(folder)
        assert sorted(path.name for path in folder.iterdir()) == [
            ".rcal-files",
            "audit_inputs.json",
            "classes.csv",
            "groups.safetensors",
            "samples.csv",
            "summary.json",
        ]
        assert [row["key"] for row in rows] == [f"k{n}" for n in range(331)]
        assert {row["label"] for row in rows} == {"NA", "007", "'=1+1"}
        assert [as_typed(row["suggested_label"]) for row in rows] == expected.suggested_label.tolist()
        for name in "issue_score", "lof":
            np.testing.assert_allclose([float(row[name]) for row in rows], expected[name], atol=1e-3)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 2)), "5 embeddings but 331 labels"),
        (np.zeros(331), "[N, D]"),
        (np.where(np.arange(331)[:, None] == 9, np.nan, 1), "Row 9"),
        (np.array([{}] * 331), "not a .npy file of numbers"),
    ],
)
def test_bad_embeddings_are_named(files, tmp_path, array, message):
    np.save(files[0], array)
    assert message in refused("audit", *files[:2], "--label-column=kind", "--out", tmp_path / "out")


def test_a_run_scores_its_audit_by_the_truth_but_never_trains_on_it(datasets, tiny, finished_run, tmp_path):
    images = sorted((datasets / "train images").glob("*/*.png"))
    rows = [
        f"{path},{'blue' if n % 10 == 5 else path.parent.name},{path.parent.name}"
        for n, path in enumerate(images)
    ]
    labels = write_file(tmp_path / "t.csv", "\n".join(["path,label,truth", *rows]))
    for name, options in ("told", ["--truth-column=truth"]), ("blind", []):
        succeeds("pack", labels, tmp_path / name, *options)
        settings = (
            f"data.train={tmp_path / name}",
            f"pretrain.reuse={finished_run}",
            f"out={tmp_path / f'{name} run'}",
        )
        succeeds("finetune", *tiny, *settings)
    assert model_bytes(tmp_path / "told run") == model_bytes(tmp_path / "blind run")

    told = Dataset(tmp_path / "told")
    auroc = roc_auc_score(
        told.labels != told.column("truth"),
        [float(r["issue_score"]) for r in table(tmp_path / "told run/audit")],
    )
    assert json.loads((tmp_path / "told run/audit/summary.json").read_text())["auroc"] == pytest.approx(
        auroc, abs=1e-3
    )
    assert auroc > 0.85


@pytest.mark.parametrize("missing", [float("nan"), None, "", -1])
def test_python_reads_a_missing_label_as_the_command_does(missing):
    embeddings, truth = clusters([50, 50, 50])
    labels = [k if missing == -1 else "abc"[k] for k in truth.tolist()]
    found = rcal_dist.audit(embeddings, [*labels[:-10], *[missing] * 10])
    assert len(found.attrs["classes"]) == 3 and found.label[-10:].isna().all()
    assert found.suggested_label.tolist() == labels
