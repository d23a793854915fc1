"""Signals, kills, full disks and NaN, on real processes."""

import os
import resource
import shutil
import signal

import pytest
from safetensors.torch import load_file

from rcal_dist.distributed import work_queue
from rcal_dist.job import embedding
from rcal_dist.stages import calibrate
from rcal_dist.tasks.moco import MoCo
from rcal_dist.training import loader
from tests import kill_at_random
from tests.support.commands import Ranks, command_line, refused, succeeds, wait_until
from tests.support.runs import assert_close_weights, logged, model_bytes

STOPPED = 75


def with_fault(fault, rank, stage, step, *arguments):
    """Run the command, and on one rank make something happen just before one step."""
    finish = loader.Loader.finish

    def faulty(self, batch, number):
        here = "pretrain" if isinstance(self.task, MoCo) else "finetune"
        if (int(os.environ["RANK"]), here, number) == (rank, stage, step):
            if fault == "NaN":
                next(self.task.parameters()).data.fill_(float("nan"))
            elif fault == "full disk":
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            elif fault == "kill while saving":
                os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            else:
                os.kill(os.getpid(), fault)
        return finish(self, batch, number)

    loader.Loader.finish = faulty
    command_line(*arguments)


@pytest.fixture(scope="module")
def on_two_ranks(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    Ranks(2, command_line, "run", *tiny, f"out={out}").succeed()
    return out


def test_a_signal_to_one_rank_saves_the_same_step_on_all(tiny, tmp_path, on_two_ranks):
    command = "run", *tiny, "data.workers=1", f"out={tmp_path}"
    for number, rank, stage in (signal.SIGTERM, 1, "pretrain"), (signal.SIGUSR1, 0, "finetune"):
        job = Ranks(2, with_fault, number, rank, stage, 10, *command)
        assert job.wait() == [STOPPED, STOPPED], job.output
        assert f"{stage} was saved at step 11" in job.output
    assert "resuming at step 11" in Ranks(2, command_line, *command).succeed().output
    assert model_bytes(tmp_path) == model_bytes(on_two_ranks)


@pytest.mark.parametrize("fault", ["full disk", "kill while saving"])
def test_a_failed_save_leaves_the_previous_checkpoint(tiny, tmp_path, finished_run, fault):
    command = "run", *tiny, "checkpoint.every_steps=5", f"out={tmp_path}"
    job = Ranks(1, with_fault, fault, 0, "finetune", 7, *command)
    assert job.wait() == [2 if fault == "full disk" else -signal.SIGKILL], job.output
    assert "finetune: resuming at step 5" in succeeds(*command).output
    assert model_bytes(tmp_path) == model_bytes(finished_run)
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_nan_on_one_rank_stops_all_and_is_never_saved(tiny, tmp_path):
    command = "run", *tiny, "checkpoint.every_steps=3", "tracking.every_steps=100", f"out={tmp_path}"
    job = Ranks(2, with_fault, "NaN", 1, "pretrain", 4, *command)
    assert job.wait() == [2, 2], job.output
    assert "diverged: NaN or infinity by step 6" in job.output
    (checkpoint,) = tmp_path.rglob("checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint).values())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_when_a_rank_dies_or_freezes_the_others_end(tiny, tmp_path, fault):
    job = Ranks(
        2, with_fault, fault, 1, "pretrain", 3, "run", *tiny, "runtime.timeout_seconds=3", f"out={tmp_path}"
    )
    job.processes[0].join(60)
    assert job.wait(0)[0] not in (0, None), job.output


def stopping_after_one_part(title, *arguments):
    iterate = work_queue.WorkQueue.__iter__

    def interrupted(self):
        for part in iterate(self):
            if self.title == title:
                os.kill(os.getpid(), signal.SIGTERM)
            yield part

    work_queue.WorkQueue.__iter__ = interrupted
    command_line(*arguments)


@pytest.mark.parametrize(
    ("title", "module", "function"),
    [("embed", embedding, "write_rows"), ("calibrate: fit", calibrate, "_fit")],
)
def test_embedding_and_calibration_resume_by_part(
    tiny, tmp_path, paper_run, monkeypatch, title, module, function
):
    command = "calibrate", *tiny, "recipe=rcal", f"pretrain.reuse={paper_run}", f"out={tmp_path}"
    assert Ranks(1, stopping_after_one_part, title, *command).wait() == [STOPPED]
    calls, original = [], getattr(module, function)
    monkeypatch.setattr(module, function, lambda *arguments: calls.append(1) or original(*arguments))
    succeeds(*command)
    assert len(calls) == 3, "of four parts"
    for file in "embed/embeddings.npy", "calibrate/samples.npy":
        assert (tmp_path / file).read_bytes() == (paper_run / file).read_bytes()


@pytest.mark.parametrize(
    ("stage", "more"),
    [
        ("pretrain", ["recipe=rcal", "pretrain.bn_groups=4", "pretrain.lr=0.003", "pretrain.epochs=3"]),
        ("finetune", ["pretrain.epochs=0", "finetune.zero_stage=2", "parts.mixup=true"]),
        (
            "finetune",
            [
                "pretrain.epochs=0",
                "recipe=rcal",
                "finetune.zero_stage=1",
                "finetune.optimizer=adam",
                "finetune.head_lr=1e-3",
            ],
        ),
    ],
    ids=["moco", "zero2-sgd", "zero1-adam"],
)
def test_saved_on_two_ranks_and_resumed_on_one_and_four(tiny, tmp_path, stage, more):
    """The backbone has no BatchNorm. Weights agree within 1e-4, and each step's loss within 1e-3."""
    sizes = "pretrain.batch_size=24", "finetune.batch_size=16", "finetune.epochs=2"
    command = stage, *tiny, *sizes, "model.name=test_vit", "finetune.backbone_lr=1e-4", *more
    file = "pretrain/backbone.safetensors" if stage == "pretrain" else "model/model.safetensors"
    Ranks(2, command_line, *command, f"out={tmp_path / 'whole'}").succeed()
    job = Ranks(2, with_fault, signal.SIGTERM, 0, stage, 4, *command, f"out={tmp_path / 'saved'}")
    assert job.wait() == [STOPPED, STOPPED], job.output
    for ranks in 1, 4:
        run = shutil.copytree(tmp_path / "saved", tmp_path / str(ranks))
        assert "resuming at step 5" in Ranks(ranks, command_line, *command, f"out={run}").succeed().output
        assert logged(run, stage) == pytest.approx(logged(tmp_path / "whole", stage), abs=1e-3)
        assert_close_weights(run, tmp_path / "whole", 1e-4, file)


def test_a_second_job_on_the_folder_is_refused(tiny, tmp_path):
    command = "run", *tiny, "pretrain.epochs=10000", f"out={tmp_path}"
    first = Ranks(1, command_line, *command)
    try:
        wait_until(lambda: logged(tmp_path, "pretrain"))
        settings = (tmp_path / "config.yaml").read_text()
        assert "Another job is running" in refused(*command, "seed=1")
        assert (tmp_path / "config.yaml").read_text() == settings
    finally:
        first.processes[0].terminate()
    assert first.wait() == [STOPPED]


def test_the_short_form_of_the_fault_script(tmp_path):
    assert kill_at_random.trials(tmp_path, kills=9) == [True] * 9
