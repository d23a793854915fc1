"""What a run resolves, prints and stores."""

import json
import shutil

import pytest
import torch

from rcal_dist.job.recipe import resolve
from tests.support.commands import refused, succeeds
from tests.support.images import write_class_folders
from tests.support.jobs import job_for
from tests.support.runs import logged, scores

FROZEN, GIVEN = "finetune.freeze_backbone=true", "model.pretrained=true"


def convolution(filter_length):
    layer = torch.nn.Conv2d(1, 3, 2)
    torch.nn.init.constant_(layer.weight, filter_length / 2)
    return torch.nn.Sequential(layer, torch.nn.BatchNorm2d(3))


@pytest.mark.parametrize(
    ("settings", "backbone", "expected"),
    [
        ([], convolution(8), ("sgd", 0.05, 0.2, 0.064)),
        (["recipe=erm"], convolution(8), ("sgd", 0.1, 0.2, 0.064)),
        (["finetune.batch_size=16"], convolution(8), ("sgd", 0.0125, 0.05, 0.064)),
        (["finetune.optimizer=adam"], convolution(8), ("adam", 1e-3, 0.003, 0.064)),
        ([GIVEN], torch.nn.Linear(2, 2), ("adam", 1e-5, 0.003, 0.064)),
        ([GIVEN], convolution(0.5), ("adam", 1e-4, 0.003, 0.064)),
        ([GIVEN], convolution(8), ("adam", 8e-4, 0.003, 0.064)),
        ([GIVEN], convolution(50), ("adam", 1e-3, 0.003, 0.064)),
        ([GIVEN, FROZEN, "finetune.adapter_rank=4"], convolution(8), ("adam", 3e-4, 0.003, 0.064)),
        ([GIVEN, FROZEN], None, ("sgd", None, 0.2, 0.064)),
        ([GIVEN, FROZEN, "recipe=rcal"], None, ("sgd", None, 0.2, 1)),
        ([GIVEN, FROZEN, "recipe=erm"], None, ("sgd", None, 0.2, 0.25)),
        (
            ["finetune.backbone_lr=1", "finetune.head_lr=2", "finetune.head_weight_decay=0"],
            convolution(8),
            ("sgd", 1, 2, 0),
        ),
    ],
)
def test_the_rates_are_those_of_the_manual(tiny, settings, backbone, expected):
    with job_for(*tiny, "finetune.batch_size=64", *settings) as job:
        found = resolve(job, 100, backbone)
    assert (found.optimizer, found.backbone_lr, found.head_lr, found.head_weight_decay) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("epochs", "head_lr"), [(100, 1), (200, 1), (50, 0.5), (5, 0.2)])
def test_two_optimizers_keep_the_papers_rates_and_proportions(tiny, epochs, head_lr):
    with job_for(*tiny, "recipe=rcal", "finetune.batch_size=64", f"finetune.epochs={epochs}") as job:
        found = resolve(job, 96 * 64, convolution(8))
    assert (found.backbone_lr, found.head_lr, found.sampled_lr) == pytest.approx((0.01, head_lr, 0.001))
    assert found.milestones == pytest.approx([0.2 * epochs, 0.4 * epochs, 0.6 * epochs, 0.8 * epochs])


def test_what_is_printed_is_stored_and_is_what_trains(tiny, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    output = succeeds("finetune", run, "parts.prototypes=false", "finetune.beta=2").output
    assert "recipe rcal+: contrastive, balanced_loss, audit, pseudo_labels, teacher\n" in output
    assert "it has no use for finetune.beta" in output
    assert "optimizer=sgd backbone_lr=0.00938 head_lr=0.0375 head_weight_decay=0.0634" in output
    stored = json.loads((run / "finetune/recipe.json").read_text())
    assert stored["parts"] == ["contrastive", "balanced_loss", "audit", "pseudo_labels", "teacher"]
    assert max(logged(run, "finetune", "lr").values()) == pytest.approx(stored["finetune"]["backbone_lr"])


def test_a_runs_earlier_setting_gives_way_to_a_new_one_and_the_run_says_so(tiny, tmp_path):
    succeeds("embed", *tiny, "pretrain.epochs=0", "parts.teacher=true", f"out={tmp_path}")
    assert "without teacher, which needs a backbone that trains" in succeeds("run", tmp_path, FROZEN).output


@pytest.mark.parametrize(
    "settings", [["pretrain.epochs=0", FROZEN], ["demo", "pretrain.epochs=1", "finetune.epochs=40"]]
)
def test_a_set_smaller_than_the_usual_batch_trains(tmp_path, settings):
    photos, run = write_class_folders(tmp_path / "photos", (20, 15, 15)), tmp_path / "run"
    small = "model.name=convnet6", "data.image_size=16", "tracking.enabled=false", f"data.test={photos}"
    assert "batch_size=32" in succeeds("run", *settings, *small, f"data.train={photos}", f"out={run}").output
    assert scores(run)["balanced_top1"] > 90
    assert "head: up to date" in succeeds("run", run).output
    assert "more than the 50 training images" in refused("run", run, "finetune.batch_size=100")
