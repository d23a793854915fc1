"""All that release 0.1 offered is still there. More may be added."""

import json
from pathlib import Path

import numpy as np
import pytest

import rcal_dist
from tests.release.conftest import RELEASE
from tests.release.record import SETTINGS, interface
from tests.support.commands import Ranks, command_line, rcal, succeeds, wait_until
from tests.support.runs import logged, read_rows, scores

RELEASED = json.loads((RELEASE / "interface.json").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_arguments_and_flags(command):
    then, now = RELEASED["commands"][command], interface()["commands"][command]
    assert then.items() <= now.items()
    assert not [name for name in now.keys() - then.keys() if now[name]["required"]]


@pytest.mark.parametrize("kind", ["settings", "presets"])
def test_settings_keep_their_defaults_and_presets_their_names(kind):
    assert RELEASED[kind].items() <= interface()[kind].items()


def test_the_package_keeps_its_functions():
    for name, parameters in RELEASED["functions"].items():
        assert parameters.items() <= interface()["functions"][name].items()


def starts_with(columns, table):
    released = list(read_rows(table)[0])
    return list(columns)[: len(released)] == released


def test_outputs_keep_their_columns_and_keys(released):
    succeeds("run", *SETTINGS, "out=new")
    succeeds("predict", "new", "images", "--out=new.csv")
    succeeds("export", "new", "--format=safetensors")
    assert starts_with(read_rows(Path("new.csv"))[0], Path("predictions.csv"))
    for table in "audit/samples.csv", "audit/classes.csv":
        assert starts_with(read_rows(Path("new", table))[0], Path(table))
    frame = rcal_dist.audit(np.load("new/embed/embeddings.npy"), np.arange(64) % 3)
    assert starts_with(frame.columns, Path("audit/samples.csv"))
    assert starts_with(frame.attrs["classes"][0], Path("audit/classes.csv"))

    for file in "audit/summary.json", "export/model.json":
        assert json.loads(Path(file).read_text()).keys() <= json.loads(Path("new", file).read_text()).keys()
    assert scores(Path("finished")).keys() <= scores(Path("new")).keys()
    assert (
        scores(Path("finished"))["per_class"]["red"].keys() <= scores(Path("new"))["per_class"]["red"].keys()
    )


def test_exit_codes_and_the_stop_file(released, monkeypatch):
    assert rcal("inspect", "packed").code == 0
    assert rcal("doctor", "out=/proc/none", "tracking.enabled=false").code == 1
    assert rcal("inspect", "absent").code == rcal("inspect", "--no-such-flag").code == 2

    settings = [setting.replace("=packed", f"={released}/packed") for setting in SETTINGS]
    job = Ranks(
        1, command_line, "run", *settings, "data.test=", "pretrain.epochs=9999", f"out={released}/new"
    )
    wait_until(lambda: logged(released / "new", "pretrain"))
    job.processes[0].terminate()
    assert job.wait() == [75]

    monkeypatch.setenv("RCAL_STOP_FILE", str(released / "predictions.csv"))
    assert rcal("run", "pretraining").code == 75
