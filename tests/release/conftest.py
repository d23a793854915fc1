import dataclasses
import tarfile
from pathlib import Path

import pytest

from rcal_dist.pipeline.plan import STAGES
from tests.release.record import ROOT_MARK, TEXT_FILES, replace_text

HERE = Path(__file__).parent
RELEASES = "0.1", "0.2"


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Fills the working folder with one of the archives that record.py wrote. The cache is empty."""

    def unpack(archive):
        with tarfile.open(HERE / archive) as tar:
            tar.extractall(tmp_path, filter="data")
        for path in tmp_path.rglob("*"):
            if path.suffix in TEXT_FILES and ROOT_MARK.encode() in path.read_bytes():
                replace_text(path, ROOT_MARK, str(tmp_path))
        monkeypatch.chdir(tmp_path)

    return unpack


@pytest.fixture(params=RELEASES)
def release(request, unpack):
    """The name of each release in turn, with its files in the working folder."""
    unpack(f"{request.param}/files.tar.xz")
    return request.param


def only(name):
    """Marks a test of what just one release stored."""
    return pytest.mark.parametrize("release", [name], indirect=True)


@pytest.fixture
def audit_as_released(monkeypatch):
    """As if the audit and the estimate were still those of 0.2, whose files must then be read as they are."""
    for name in "audit", "reaudit", "evaluate":
        monkeypatch.setitem(STAGES, name, dataclasses.replace(STAGES[name], version=3))
    reads = STAGES["evaluate"].reads
    as_then = dataclasses.replace(STAGES["evaluate"], reads=lambda c: [s for s in reads(c) if s != "reaudit"])
    monkeypatch.setitem(STAGES, "evaluate", as_then)
