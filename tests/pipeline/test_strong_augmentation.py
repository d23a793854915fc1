import json
import signal

import pytest

from rcal_dist.config import load_config
from tests.pipeline.test_faults import STOPPED, with_fault
from tests.support.commands import Ranks, succeeds
from tests.support.jobs import batch_of, job_for
from tests.support.runs import model_bytes
from tests.tasks.test_steps import of_stage

LONG = "finetune.epochs=51", "finetune.batch_size=64", "pretrain.epochs=0"


@pytest.mark.parametrize(
    ("settings", "strong"),
    [
        (["finetune.epochs=51"], True),
        (["finetune.epochs=50"], False),
        (["finetune.epochs=10", "parts.strong_augmentation=true"], True),
        (["finetune.epochs=11", "model.pretrained=true"], True),
        (["finetune.epochs=10", "model.pretrained=true"], False),
        (["finetune.epochs=51", "recipe=rcal"], False),
        (["finetune.freeze_backbone=true", "parts.strong_augmentation=true"], False),
    ],
)
def test_which_runs_have_it(settings, strong):
    assert load_config(None, ["data.train=images", *settings]).uses("strong_augmentation") == strong


def test_the_student_sees_it_and_the_teacher_does_not(tiny, finished_run):
    batches = []
    for switch in "false", "true":
        with job_for(*tiny, f"parts.strong_augmentation={switch}", f"out={finished_run}") as job:
            batches.append(batch_of(of_stage(job, "finetune"), 0))
    plain, strong = batches
    assert strong["weak"].equal(plain["weak"])
    grey = (strong["images"] == 0.5).float().mean((1, 2, 3))
    assert grey.min() >= 1 / 16 and grey.max() <= 1 / 4  # From a square on a corner to a whole one.


@pytest.mark.parametrize("begun_with", [True, False])
def test_stopped_training_goes_on_as_it_began(tiny, tmp_path, begun_with):
    whole, stopped = (("finetune", *tiny, *LONG, f"out={tmp_path / name}") for name in ("whole", "stopped"))
    switch = f"parts.strong_augmentation={begun_with}"
    succeeds(*whole, switch)
    assert Ranks(1, with_fault, signal.SIGTERM, 0, "finetune", 10, *stopped, switch).wait() == [STOPPED]
    if not begun_with:  # As a release from before this part recorded it.
        (file,) = tmp_path.glob("stopped/*/finetune-*/stage.json")
        record = json.loads(file.read_text())
        del record["inputs"]["parts.strong_augmentation"]
        file.write_text(json.dumps(record))
    assert "resuming at step 11" in succeeds(*stopped).output
    assert model_bytes(tmp_path / "stopped") == model_bytes(tmp_path / "whole")
