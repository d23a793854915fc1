"""Several ranks give one rank's results."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.transforms.central import View, as_floats
from rcal_dist.job.backbone import initial_encoder
from rcal_dist.models.classifier import Classifier
from rcal_dist.models.encoder import Encoder
from rcal_dist.training.loop import train
from tests.support.commands import BIN, Ranks, command_line, free_port, succeeds
from tests.support.datasets import contents
from tests.support.jobs import finetuning, job_for
from tests.support.runs import model_bytes, scores


def all_images(dataset):
    return as_floats(torch.stack([View(16, 1, "squash").of(data) for *_, data in contents(dataset)]))


def test_row_i_is_the_embedding_of_id_i(finished_run, datasets):
    encoder = Encoder("convnet6", 16)
    encoder.load_backbone(finished_run / "pretrain/backbone.safetensors")
    expected = encoder(all_images(datasets / "train")).detach()
    np.testing.assert_allclose(np.load(finished_run / "embed/embeddings.npy"), expected, atol=1e-3)


@pytest.mark.parametrize("ranks", [2, 3])
def test_embeddings_statistics_and_metrics_are_one_ranks(paper_run, tmp_path, ranks):
    """With the same threads a rank, the tolerance is zero; the audit's float32 sums agree within 1e-3."""
    run = shutil.copytree(paper_run, tmp_path / "run")
    for stage in "embed", "lof", "audit", "calibrate", "evaluate":
        shutil.rmtree(run / stage)
    Ranks(ranks, command_line, "run", run).succeed()
    for file in "embed/embeddings.npy", "calibrate/samples.npy":
        np.testing.assert_array_equal(np.load(run / file), np.load(paper_run / file))
    np.testing.assert_equal(*(load_file(r / "calibrate/statistics.safetensors") for r in (run, paper_run)))
    found, expected = (load_file(r / "audit/findings.safetensors") for r in (run, paper_run))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-3, err_msg=name)
    assert scores(run) == scores(paper_run)
    assert scores(run)["num_samples"] == 101


def buffers_agree(folder, *settings):
    with job_for(*settings) as job:
        model = Classifier(initial_encoder(job), job.train.classes, 1)
        train(finetuning(job, model), folder, job.config, job.metrics)
        for tensor in model.state_dict().values():
            assert torch.equal(*job.world.all_gather(tensor[None]))


def test_buffers_agree_after_training(tiny, tmp_path):
    Ranks(2, buffers_agree, tmp_path, *tiny, "recipe=erm", "finetune.epochs=1").succeed()


def test_torchrun_and_deepspeed_give_the_same_model_and_it_reproduces_the_metric(tiny, datasets, tmp_path):
    launchers = {
        "torchrun": ["--standalone", "--nproc-per-node=2", "-m"],
        "deepspeed": ["--num_accelerators=2", f"--master_port={free_port()}", "--module"],
    }
    for name, options in launchers.items():
        command = [BIN / name, *options, "rcal_dist", "run", *tiny, f"out={tmp_path / name}"]
        subprocess.run(command, check=True, timeout=240)
    assert model_bytes(tmp_path / "torchrun") == model_bytes(tmp_path / "deepspeed")

    model = Classifier.load(tmp_path / "torchrun/model/model.safetensors")
    hits = model(all_images(datasets / "test")).argmax(1).numpy() == Dataset(datasets / "test").labels
    assert scores(tmp_path / "torchrun")["top1"] == pytest.approx(100 * hits.mean())
    assert hits.mean() > 0.5


def test_a_mistake_under_torchrun_is_printed_once(tiny, tmp_path):
    command = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", "-m", "rcal_dist", "run", *tiny]
    result = subprocess.run(
        [*command, "finetune.batch_size=13", f"out={tmp_path}"], capture_output=True, text=True
    )
    assert result.stderr.count("error: finetune.batch_size=13 does not divide among 2 ranks") == 1
    assert not list(tmp_path.iterdir())


def test_workers_and_hash_seeds_change_nothing(tiny, finished_run, tmp_path, monkeypatch):
    succeeds("run", *tiny, "data.workers=1", f"out={tmp_path / 'one'}")
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    subprocess.run([BIN / "rcal", "run", *tiny, "data.workers=3", f"out={tmp_path / 'three'}"], check=True)
    assert model_bytes(tmp_path / "one") == model_bytes(tmp_path / "three") == model_bytes(finished_run)
