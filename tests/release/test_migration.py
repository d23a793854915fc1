"""A folder is converted once, whenever the conversion is cut short, and the user's files stay."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch

import rcal_dist
from rcal_dist.config import load_config
from rcal_dist.data.run_files import open_folder
from rcal_dist.storage import migrate
from tests.release.conftest import only
from tests.support.commands import refused, succeeds
from tests.support.images import write_file
from tests.support.runs import model_bytes, snapshot, uncalibrated


def converted(run):
    open_folder(load_config(Path(run).absolute()))
    files = snapshot(Path(run)).items()
    return {path.relative_to(run): data for path, data in files if not path.name.startswith(".")}


def test_a_conversion_that_is_cut_short_ends_the_same(release, monkeypatch):
    write_record = migrate._write_record
    for run in filter(Path.exists, map(Path, ["finished", "finetuning", "pretraining", "frozen"])):
        expected = converted(shutil.copytree(run, f"{run}-whole"))
        for stop in itertools.count():
            copy, calls = shutil.copytree(run, f"{run}-{stop}"), itertools.count()

            def failing(*arguments, calls=calls, stop=stop):
                if next(calls) == stop:
                    raise KeyboardInterrupt
                write_record(*arguments)

            monkeypatch.setattr(migrate, "_write_record", failing)
            try:
                assert converted(copy) == expected
                break
            except KeyboardInterrupt:
                assert converted(copy) == expected
            finally:
                monkeypatch.setattr(migrate, "_write_record", write_record)
        assert stop > 0


@only("0.2")
def test_the_users_files_and_edits_stay_where_they_are(release, audit_as_released):
    names = "frozen/finetune/notes.txt", "frozen/audit/samples.csv", "finished/audit/samples.csv"
    own = [write_file(Path(name), "mine") for name in names]
    for run in "frozen", "finished":
        succeeds("run", run)
    assert [file.read_text() for file in own] == ["mine"] * 3


def test_a_users_folder_with_a_new_stages_name_is_refused(release):
    own, before = write_file(Path("finished/head/notes.txt"), "mine"), model_bytes(Path("finished"))
    assert "finished/head was not written by rcal" in refused("run", "finished")
    shutil.move(own.parent, "elsewhere")
    assert "head: up to date" in succeeds("run", "finished").output
    assert model_bytes(Path("finished")) == before


@pytest.mark.parametrize(("run", "stage"), [("frozen", "head"), ("strong", "finetune")])
def test_a_long_schedule_stays_as_it_was_trained_and_resumes_to_the_same_model(unpack, run, stage):
    unpack("0.2/long-schedules.tar.xz")
    before = model_bytes(Path(run))
    assert f"{stage}: up to date" in succeeds("run", run).output
    assert model_bytes(Path(run)) == before
    assert f"{stage}: resuming at step" in succeeds("run", f"{run}-stopped").output
    found, expected = uncalibrated(f"{run}-stopped"), rcal_dist.load_model(run)
    found.outlier = expected.outlier = None  # It is fitted after training, by today's code.
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-3, rtol=1e-3)
    assert load_config(f"{run}-stopped").uses("strong_augmentation") == (run == "strong")
