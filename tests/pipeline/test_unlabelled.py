"""Images without a label are pretrained on and get a suggestion, and count in no class."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rcal_dist
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.method.groups import links
from tests.method.test_junk import JUNK, scrape
from tests.support.commands import Ranks, command_line, succeeds
from tests.support.datasets import summary
from tests.support.images import write_class_folders
from tests.support.runs import logged, read_rows, scores


def test_they_change_nothing_for_the_others_and_get_suggestions(monkeypatch):
    monkeypatch.setattr(links, "PAIR", links.Limit(0, 0))  # Which pairs stand apart depends on all the rows.
    embeddings, labels, truth = scrape(0.1)
    hidden = np.arange(len(labels)) % 3 == 0
    embeddings[-1], hidden[-1], truth[-1] = embeddings[1], True, truth[1]
    found = rcal_dist.audit(embeddings, np.where(hidden, np.nan, labels))
    alone = rcal_dist.audit(embeddings[~hidden], labels[~hidden])
    np.testing.assert_allclose(found.issue_score[~hidden], alone.issue_score, atol=1e-6)
    assert found.attrs["classes"] == alone.attrs["classes"]
    assert (found.suggested_label == truth)[hidden & (truth != JUNK)].mean() > 0.95
    assert ((found.outlier_probability > 0.5) == (truth == JUNK))[hidden].mean() > 0.95
    junk = hidden & (found.outlier_probability > 0.5)
    assert (found.is_issue == junk)[hidden].all() and (found.issue[junk] == "outlier").all()
    assert found.suggested_label[junk].isna().all() and found.duplicate_of.iloc[-1] == 1


def test_the_order_of_rows_and_classes_changes_nothing():
    embeddings, labels, _ = scrape(0.1)
    order = np.random.default_rng(0).permutation(len(labels))
    found, shuffled = (
        rcal_dist.audit(embeddings, labels),
        rcal_dist.audit(embeddings[order], 9 - labels[order]),
    )
    np.testing.assert_allclose(found.issue_score[order], shuffled.issue_score, atol=2e-3)


def test_big_endian_embeddings_and_empty_labels(tmp_path):
    embeddings, labels, _ = scrape(0)
    np.save(tmp_path / "z.npy", embeddings.astype(">f4"))
    given = pd.Series(labels, name="label").where(np.arange(len(labels)) > 4)
    given.to_csv(tmp_path / "y.csv")
    succeeds("audit", tmp_path / "z.npy", tmp_path / "y.csv", "--out", tmp_path / "out")
    expected = rcal_dist.audit(embeddings.astype("<f4"), given).issue_score
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out/samples.csv").issue_score, expected, atol=1e-5)


def test_the_sampler_draws_among_the_chosen():
    sampler = Sampler(np.repeat([0, 1], 10), 5, seed=0, among=np.arange(0, 20, 2))
    assert sorted([*sampler.ids(0), *sampler.ids(1)]) == list(range(0, 20, 2))


@pytest.mark.usefixtures("in_tmp_path")
def test_a_run_on_two_ranks_and_taking_its_suggestions(tiny, datasets, tmp_path):
    write_class_folders(Path("more/unlabelled"), (6, 6, 6, 6), seed=3)
    for split in "train", "test":
        succeeds("pack", datasets / split, "more", split)
    paths = [f"{name}={tmp_path / name.rpartition('.')[2]}" for name in ("data.train", "data.test", "out")]
    Ranks(2, command_line, "run", *tiny, *paths).succeed()

    run = tmp_path / "out"
    steps = {stage: max(logged(run, stage)) for stage in ("pretrain", "finetune")}
    assert steps == {"pretrain": 2 * (125 // 12), "finetune": 3 * (125 // 12)}
    foreseen = map(str.split, succeeds("run", "--dry-run", *tiny, *paths).stdout.splitlines())
    assert {words[0]: int(words[1]) for words in foreseen if words[0] in steps} == steps
    assert scores(run)["num_samples"] == 101 and "24 test images have no label" in scores(run)["caveats"][-1]
    assert sum(int(row["num_samples"]) for row in read_rows(run / "audit/classes.csv")) == 101
    rows = [row for row in read_rows(run / "audit/samples.csv") if not row["label"]]
    assert len(rows) == 24 and np.mean([row["suggested_label"] in row["key"] for row in rows]) > 0.7

    succeeds("relabel", "train", run / "audit/samples.csv", "taken", "--label-column=suggested_label")
    succeeds("derive", "train", "derived", "--noise=0.2")
    assert [summary(name)["num_unlabelled"] for name in ("taken", "derived")] == [0, 24]
    assert len(Dataset(Path("taken"))) == 125


@pytest.mark.usefixtures("in_tmp_path")
def test_one_class_has_a_warning_beside_its_score(tiny):
    for split, seed in ("train", 0), ("test", 1):
        succeeds("pack", write_class_folders(Path(f"{split} images"), [24], seed), split)
    said = succeeds("run", *tiny, "data.train=train", "data.test=test", "out=run").stdout
    assert "100.0" in said and "only one class" in said
    assert "only one class" in Path("run/report.html").read_text()
