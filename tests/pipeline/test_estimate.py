"""Scores without clean labels, and `rcal compare`, through whole runs."""

import shutil

import numpy as np
import pytest

from rcal_dist.data.dataset import Dataset
from rcal_dist.job.held_out import folds
from rcal_dist.job.targets import targets
from tests.support.commands import refused, succeeds
from tests.support.images import write_class_folders, write_file
from tests.support.jobs import job_for
from tests.support.runs import scores


@pytest.fixture(scope="module")
def root(frozen, datasets, tmp_path_factory):
    """400 images with 35% wrong labels, a run on them without a test set, and one with."""
    root = tmp_path_factory.mktemp("estimate")
    succeeds("pack", write_class_folders(root / "photos", (160, 120, 80, 40), seed=5), root / "clean")
    succeeds("derive", root / "clean", root / "noisy", "--noise=0.35")
    succeeds("run", *frozen, "model.name=resnet10t", f"data.train={root / 'noisy'}", f"out={root / 'run'}")
    succeeds("evaluate", shutil.copytree(root / "run", root / "tested"), f"data.test={datasets / 'test'}")
    return root


def test_the_estimate_is_near_the_hidden_score(root):
    estimate, true = scores(root / "run")["estimate"], scores(root / "tested")["balanced_top1"]
    assert estimate["low"] <= true <= estimate["high"] and estimate["low"] > 80
    assert estimate["label_noise"] == pytest.approx(0.35, abs=0.05)
    assert "cross-validation" in estimate["method"]
    assert all(row["low"] <= row["top1"] <= row["high"] for row in estimate["per_class"].values())
    assert all(row["top1"] + row["gain_if_doubled"] <= 100.001 for row in estimate["per_class"].values())


def test_a_fold_has_no_say_in_the_head_that_scores_it(root, frozen):
    with job_for(*frozen, f"data.train={root / 'noisy'}", f"out={root / 'run'}") as job:
        chosen = folds(job)
        assert sorted(np.concatenate(chosen)) == list(range(400))
        assert not targets(job, chosen[0]).weights[chosen[0]].any()


def test_a_trained_backbone_holds_images_out_and_keeps_its_model_for_a_test_set(
    root, frozen, datasets, tmp_path
):
    settings = *frozen, f"data.train={root / 'noisy'}", "finetune.freeze_backbone=false", "finetune.epochs=1"
    output = succeeds("run", *settings, f"out={tmp_path}").output
    held_out, estimate = np.load(tmp_path / "finetune/held_out.npy"), scores(tmp_path)["estimate"]
    assert 25 < len(held_out) == estimate["num_samples"] < 55 and "held-out" in estimate["method"]
    assert f"finetune: {(400 - len(held_out)) // 16}/" in output
    assert "finetune: up to date" in succeeds("evaluate", tmp_path, f"data.test={datasets / 'test'}").output


def test_verified_rows_of_a_table_narrow_the_interval(root, tmp_path):
    noisy = Dataset(root / "noisy")
    keys, truth = noisy.table(["key"])["key"].to_pylist(), noisy.column("truth")
    rows = [
        f"{keys[i]},{noisy.classes[truth[i]]},true" for i in np.random.default_rng(0).permutation(400)[:200]
    ]
    table = write_file(tmp_path / "checked.csv", "\n".join(["key,label,verified", *rows]))
    succeeds("relabel", root / "run", table, tmp_path / "checked", "--partial")
    succeeds("run", root / "run", f"data.train={tmp_path / 'checked'}", f"out={tmp_path / 'run'}")
    before, after = scores(root / "run")["estimate"], scores(tmp_path / "run")["estimate"]
    assert "200 verified images" in after["method"]
    assert after["high"] - after["low"] < before["high"] - before["low"]


def test_a_test_sets_noise_stands_beside_its_score(root, tmp_path):
    assert scores(root / "tested")["caveats"] == []
    succeeds("pack", write_class_folders(tmp_path / "photos", (100,) * 4, seed=6), tmp_path / "clean")
    succeeds("derive", tmp_path / "clean", tmp_path / "test", "--noise=0.3")
    run = shutil.copytree(root / "run", tmp_path / "run")
    assert (
        "of the test labels seem wrong" in succeeds("evaluate", run, f"data.test={tmp_path / 'test'}").stdout
    )
    assert scores(run)["label_noise"] == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize("first", ["run", "tested"])
def test_compare_tells_a_worse_setting_from_another_seed(root, tmp_path, first):
    succeeds("run", root / first, "finetune.epochs=5", f"out={tmp_path / 'same'}")
    succeeds("run", root / first, "recipe=erm", "finetune.head_lr=1e-6", f"out={tmp_path / 'worse'}")
    lines = succeeds("compare", root / first, tmp_path / "same", tmp_path / "worse").stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert (rows["recipe"], rows["finetune.epochs"]) == (["rcal+", "rcal+", "erm"], ["4", "5", "4"])
    assert "seed" not in rows
    same, worse = (line for line in lines if " against " in line)
    assert "no clear difference" in same and "worse, by more than chance" in worse


def test_compare_says_what_it_cannot_test(root, tmp_path):
    assert "different images" in succeeds("compare", root / "run", root / "tested").stdout
    assert "not a run's folder" in refused("compare", root / "run", tmp_path)
    assert "two runs" in refused("compare", root / "run")
