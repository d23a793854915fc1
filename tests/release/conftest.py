import tarfile
from pathlib import Path

import pytest

from tests.release.record import ROOT_MARK

RELEASE = Path(__file__).with_name("0.1")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder, holding the files that release 0.1 wrote."""
    with tarfile.open(RELEASE / "files.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*"):
        if path.suffix in (".yaml", ".json", ".jsonl", ".html"):
            path.write_text(path.read_text().replace(ROOT_MARK, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path
