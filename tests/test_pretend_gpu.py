"""Every stage on a pretend GPU, which finds most CUDA mistakes without one."""

import pytest
import torch

from rcal_dist.pipeline.plan import STAGES
from tests.support.commands import succeeds
from tests.support.pretend_gpu import GPU, Finding, pretend_gpu
from tests.support.runs import scores

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|CUDA is not available)")
EAGER = "runtime.cuda_graphs=false"


def test_every_stage_obeys_the_devices_rules(tiny, frozen, text_model, datasets, tmp_path):
    short, names = ("pretrain.epochs=1", "finetune.epochs=1"), ("text.enabled=true", text_model)
    runs = {
        "taught": [*tiny, *short, "data.test=", "estimate.held_out=0.4", "parts.strong_augmentation=true"],
        "paper": [*tiny, *short, "recipe=rcal", "data.resident=true"],
        "frozen": [*frozen, *names],
    }
    with pretend_gpu() as device:
        for name, settings in runs.items():
            succeeds("run", *settings, EAGER, f"out={tmp_path / name}")
        succeeds("predict", tmp_path / "frozen", datasets / "test", f"--out={tmp_path / 'found.csv'}")
    assert {folder.name for folder in tmp_path.glob("*/*")} >= STAGES.keys()
    assert device.operations > 10_000

    succeeds("run", *runs["frozen"], f"out={tmp_path / 'host'}")
    there, here = (scores(tmp_path / name)["estimate"]["balanced_top1"] for name in ("frozen", "host"))
    assert there == pytest.approx(here, abs=1)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda x: x + torch.ones(3), "mixes"),
        (lambda x: torch.ones(3)[x.long()], "mixes"),
        (lambda x: (2 * x)[1:].numpy(), "numpy"),
        (lambda x: torch.randn(3, device=x.device, generator=torch.Generator()), "generator"),
    ],
)
def test_planted_faults_are_found(fault, finding):
    with pretend_gpu(), pytest.raises(Finding, match=finding):
        fault(torch.ones(3).to(GPU))


@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu()])
def test_a_wait_is_found_only_in_a_step(fault):
    with pretend_gpu() as device:
        fault(torch.ones(3, device=GPU))
        device.in_step = True
        with pytest.raises(Finding, match="wait"):
            fault(torch.ones(3, device=GPU))
