import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import rcal_dist
from rcal_dist.data.dataset import Dataset
from rcal_dist.data.loading.sampler import Sampler
from rcal_dist.job.results import stored_audit, stored_embeddings
from rcal_dist.models.classifier import Classifier
from rcal_dist.stages import head
from rcal_dist.storage.findings_file import save_findings
from tests.support.commands import Ranks, command_line, succeeds
from tests.support.jobs import job_for
from tests.support.runs import model_bytes, scores, uncalibrated


def test_the_head_is_scikit_learns_logistic_regression(frozen, datasets, tmp_path):
    whole_batches = "finetune.batch_size=101", "finetune.epochs=600", "finetune.head_weight_decay=0.5"
    succeeds("finetune", *frozen, "recipe=erm", *whole_batches, f"out={tmp_path}")
    found = uncalibrated(tmp_path).head.requires_grad_(False)
    features = torch.from_numpy(np.load(tmp_path / "embed/embeddings.npy")).float()
    scaled = (features - found.centre) * found.gain
    expected = LogisticRegression(C=1 / (0.5 * 101), tol=1e-8).fit(scaled, Dataset(datasets / "train").labels)
    np.testing.assert_allclose(found(features).softmax(1), expected.predict_proba(scaled), atol=2e-3)


def test_a_frozen_run_imports_no_deepspeed(frozen, tmp_path):
    settings = dict(setting.split("=") for setting in frozen) | {"out": str(tmp_path)}
    script = f"import sys, rcal_dist; rcal_dist.run({settings!r}); assert 'deepspeed' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "estimate" in scores(tmp_path)


def stopping_at(step, *arguments):
    ids = Sampler.ids

    def signalling(self, number):
        if number == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return ids(self, number)

    Sampler.ids = signalling
    command_line(*arguments)


@pytest.mark.parametrize("more", [["recipe=rcal"], ["finetune.optimizer=adam"]])
def test_the_head_and_its_folds_resume_to_the_bit_on_other_ranks(frozen, tmp_path, more):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    succeeds("run", *frozen, *more, f"out={whole}")
    command = "run", *frozen, *more, f"out={stopped}"
    for ranks, name in (1, "head"), (2, "cross-validation"):
        job = Ranks(ranks, stopping_at, 9, *command)
        assert set(job.wait()) == {75} and f"{name} was saved at step 10" in job.output, job.output
    assert "cross-validation: resuming at step 10" in succeeds(*command).output
    assert (model_bytes(stopped), scores(stopped)) == (model_bytes(whole), scores(whole))


def test_a_resumed_training_keeps_the_rates_that_it_began_with(frozen, tmp_path, monkeypatch):
    assert Ranks(1, stopping_at, 9, "finetune", *frozen, f"out={tmp_path}").wait() == [75]
    monkeypatch.setitem(rcal_dist.job.recipe.HEAD_LR, "sgd", 100)
    assert "head_lr=0.05 " in succeeds("finetune", tmp_path).output
    assert json.loads((tmp_path / "head/recipe.json").read_text())["finetune"]["head_lr"] == 0.05


def test_prototypes_keep_doubted_images_but_not_the_surely_wrong_or_the_held_out(
    tiny, finished_run, tmp_path
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    with job_for(*tiny, f"out={run}") as job:
        found, held_out = stored_audit(job), np.array([3])
        found.score.zero_()[1:3] = torch.tensor([0.75, 1])
        save_findings(run / "reaudit/findings.safetensors", vars(found))
        assert head.prototype_targets(job).weights[:3, 0].tolist() == [1, 0.5, 0]

        def head_with_row_moved(row):
            trained = Classifier.load(run / "finetune/model.safetensors").head
            features = np.array(stored_embeddings(job, "reembed"))
            features[row] *= -1
            head.finish(job, trained, features, held_out)
            return trained.weight

        unmoved = head_with_row_moved([])
        assert [torch.equal(head_with_row_moved(row), unmoved) for row in (1, 2, 3)] == [False, True, True]
