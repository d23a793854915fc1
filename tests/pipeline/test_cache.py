"""A frozen backbone embeds an image once."""

import os
from pathlib import Path

import numpy as np
import pytest

from rcal_dist.data.transforms.central import View
from tests.support.commands import Ranks, command_line, succeeds
from tests.support.images import picture, write_class_folders, write_file

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def embedded(frozen, monkeypatch):
    """Runs a command on `photos`, and returns how many images the backbone saw."""
    write_class_folders(Path("photos"), (40, 20, 10, 10))
    seen, view = [], View.of
    monkeypatch.setattr(View, "of", lambda *arguments: seen.append(1) or view(*arguments))

    def count(command, *settings):
        seen.clear()
        succeeds(command, *frozen, "data.train=photos", "out=run", *settings)
        return len(seen)

    return count


def test_only_new_images_are_embedded(embedded, datasets):
    test = f"data.test={datasets / 'test'}"
    assert embedded("run", test) == 80 + 101
    for number in range(30):
        Path(f"photos/red/{number}.png").unlink()
    assert embedded("run", test) == 0
    Path("photos/blue/0.png").rename("photos/green/moved.png")
    assert embedded("run", "out=another") == 0
    for number in range(3):
        write_file(f"photos/red/new{number}.png", picture(number))
    assert embedded("embed") == 3
    assert embedded("embed", "data.cache_embeddings=false", "out=plain") == 53
    np.testing.assert_allclose(
        np.load("run/embed/embeddings.npy"), np.load("plain/embed/embeddings.npy"), atol=1e-3
    )


@pytest.mark.parametrize(
    "change", ["seed=1", "data.image_size=24", "data.crop_fraction=0.5", "data.fit=crop"]
)
def test_another_encoder_shares_nothing(embedded, change):
    assert embedded("embed") == embedded("embed", change) == 80


def test_the_cache_is_seen_and_cleared_and_its_damage_costs_only_time(embedded, empty_cache):
    embedded("embed")
    assert "80 images" in succeeds("cache").stdout
    rows = next(empty_cache.rglob("*.rows.npy"))
    os.truncate(rows, 200)
    assert embedded("embed", "out=second") == 80
    own = write_file(rows.with_name("notes.txt"), "mine")
    succeeds("cache", "--clear")
    assert "is empty" in succeeds("cache").stdout
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == [own]


def test_zeroed_rows_are_embedded_again(embedded, empty_cache):
    embedded("embed")
    stored = np.load(next(empty_cache.rglob("*.rows.npy")), "r+")
    stored[10:30] = 0
    stored.flush()
    assert (embedded("embed", "out=second"), embedded("embed", "out=third")) == (20, 0)
    np.testing.assert_allclose(
        np.load("second/embed/embeddings.npy"), np.load("run/embed/embeddings.npy"), atol=1e-3
    )


def test_a_cache_that_cannot_be_written_only_warns(frozen, monkeypatch):
    monkeypatch.setenv("RCAL_CACHE_DIR", str(write_file(Path("file").absolute(), "")))
    assert "not kept for other runs" in succeeds("embed", *frozen, "out=run").output


def test_two_jobs_fill_it_at_once(frozen, tmp_path):
    for job in [Ranks(2, command_line, "embed", *frozen, f"out={tmp_path / name}") for name in "ab"]:
        job.succeed()
    assert "101 images from the cache, 0 to embed" in succeeds("embed", *frozen, "out=c").output
    assert len({Path(name, "embed/embeddings.npy").read_bytes() for name in "abc"}) == 1
