import shutil

import pytest

from tests.support.commands import ROOT, Ranks, command_line
from tests.support.runs import model_bytes


@pytest.fixture(scope="session")
def launchers(tmp_path_factory):
    return shutil.copytree(ROOT / "launchers", tmp_path_factory.mktemp("scripts") / "with a space")


@pytest.fixture(scope="session")
def longer(tiny):
    """Enough steps for a fault to arrive in mid-training."""
    return [*tiny, "pretrain.epochs=1", "finetune.epochs=8", "checkpoint.every_steps=4"]


@pytest.fixture(scope="session")
def undisturbed(longer, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    Ranks(2, command_line, "run", *longer, f"out={out}").succeed()
    return model_bytes(out)
