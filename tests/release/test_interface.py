"""All that a release offered is still there. More may be added."""

import json
from pathlib import Path

import numpy as np
import pytest

import rcal_dist
from tests.release.conftest import HERE, RELEASES, only
from tests.release.record import RUN_SETTINGS, SETTINGS, interface
from tests.support.commands import Ranks, command_line, rcal, succeeds, wait_until
from tests.support.runs import logged, read_rows, scores


@pytest.fixture(params=RELEASES)
def offered(request):
    return json.loads((HERE / request.param / "interface.json").read_text())


def test_commands_keep_their_arguments_and_flags(offered):
    today = interface()["commands"]
    for command, then in offered["commands"].items():
        now = today[command]
        for name, parameter in then.items():  # One that was required may have become optional.
            assert now[name] in (parameter, parameter | {"required": False}), command
        assert not [name for name in now.keys() - then.keys() if now[name]["required"]], command


@pytest.mark.parametrize("kind", ["settings", "presets"])
def test_settings_keep_their_defaults_and_presets_their_names(offered, kind):
    assert offered[kind].items() <= interface()[kind].items()


def test_the_package_keeps_its_functions(offered):
    for name, parameters in offered["functions"].items():
        assert parameters.items() <= interface()["functions"][name].items()


def starts_with(columns, table):
    released = list(read_rows(table)[0])
    return list(columns)[: len(released)] == released


def test_outputs_keep_their_columns_and_keys(release):
    succeeds("run", *RUN_SETTINGS[release], "out=new")
    succeeds("predict", "new", "images", "--out=new.csv")
    succeeds("export", "new", "--format=safetensors")
    assert starts_with(read_rows(Path("new.csv"))[0], Path("predictions.csv"))
    for table in "audit/samples.csv", "audit/classes.csv":
        assert starts_with(read_rows(Path("new", table))[0], Path(table))
    embeddings = np.load("new/embed/embeddings.npy")
    frame = rcal_dist.audit(embeddings, np.arange(len(embeddings)) % 3)
    assert starts_with(frame.columns, Path("audit/samples.csv"))
    assert starts_with(frame.attrs["classes"][0], Path("audit/classes.csv"))

    for file in "audit/summary.json", "export/model.json":
        assert json.loads(Path(file).read_text()).keys() <= json.loads(Path("new", file).read_text()).keys()
    then, now = scores(Path("finished")), scores(Path("new"))
    assert then.keys() <= now.keys()
    if release == "0.2":  # Its run has no test set.
        then, now = then["estimate"], now["estimate"]
        assert then.keys() <= now.keys()
    assert then["per_class"]["red"].keys() <= now["per_class"]["red"].keys()


@only("0.1")
def test_exit_codes_and_the_stop_file(release, tmp_path, monkeypatch):
    assert rcal("inspect", "packed").code == 0
    assert rcal("doctor", "out=/proc/none", "tracking.enabled=false").code == 1
    assert rcal("inspect", "absent").code == rcal("inspect", "--no-such-flag").code == 2

    settings = [setting.replace("=packed", f"={tmp_path}/packed") for setting in SETTINGS]
    job = Ranks(
        1, command_line, "run", *settings, "data.test=", "pretrain.epochs=9999", f"out={tmp_path}/new"
    )
    wait_until(lambda: logged(tmp_path / "new", "pretrain"))
    job.processes[0].terminate()
    assert job.wait() == [75]

    monkeypatch.setenv("RCAL_STOP_FILE", str(tmp_path / "predictions.csv"))
    assert rcal("run", "pretraining").code == 75
