import os
import shutil
import tempfile

os.environ["OMP_NUM_THREADS"] = "1"  # Ranks share the cores, and results repeat bit for bit.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["RCAL_CACHE_DIR"] = tempfile.mkdtemp(prefix="rcal-cache-")

import pytest
from hypothesis import settings

from tests.support.commands import rcal
from tests.support.images import write_class_folders, write_hostile_table

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The files with slow tests go first, so that no worker is left alone with one at the end."""
    slow = (
        "test_demo",
        "test_faults",
        "test_network",
        "test_slurm",
        "test_device",
        "test_ranks",
        "test_mlflow",
    )
    items.sort(key=lambda item: item.path.stem not in slow)


def pytest_unconfigure():
    shutil.rmtree(os.environ["RCAL_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(autouse=True)
def forget_the_store():
    """An MLflow client leaves its store in the environment, where the next test's run would find it."""
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """101 training images in shards of 50, 50 and 1, and 101 test images, under a path with a space."""
    root = tmp_path_factory.mktemp("some data")
    for name, counts, seed in ("train", (60, 25, 11, 5), 0), ("test", (26, 25, 25, 25), 1):
        write_class_folders(root / f"{name} images", counts, seed)
        assert rcal("pack", root / f"{name} images", root / name, "--shard-size=50").code == 0
    return root


@pytest.fixture(scope="session")
def tiny(datasets):
    """Settings for a pipeline that takes a second or two, under the default recipe: 8 steps an epoch."""
    return [
        f"data.train={datasets / 'train'}",
        f"data.test={datasets / 'test'}",
        "data.image_size=16",
        "data.workers=0",
        "model.name=convnet6",
        "pretrain.epochs=2",
        "pretrain.batch_size=12",
        "finetune.epochs=3",
        "finetune.batch_size=12",
        "calibrate.samples_per_class=64",
        "runtime.device=cpu",
        "runtime.precision=fp32",
        "tracking.enabled=false",
        "tracking.every_steps=1",
    ]


@pytest.fixture(scope="session")
def frozen(datasets):
    """Settings for a head on a random backbone, which tells the colours apart. There is no test set."""
    return [
        f"data.train={datasets / 'train'}",
        "data.image_size=16",
        "data.workers=0",
        "model.name=convnet6",
        "pretrain.epochs=0",
        "finetune.freeze_backbone=true",
        "finetune.epochs=4",
        "finetune.batch_size=16",
        "runtime.device=cpu",
        "runtime.precision=fp32",
        "tracking.enabled=false",
    ]


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """The setting for a tiny image-text model that knows the colours, and calls yellow "soup"."""
    from tests.support.image_text import write_colour_model

    return f"text.model={write_colour_model(tmp_path_factory.mktemp('image-text'))}"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """Or what a test embeds would depend on the tests before it."""
    monkeypatch.setenv("RCAL_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="session")
def finished_run(tiny, tmp_path_factory):
    """Copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "finished"
    result = rcal("run", *tiny, f"out={out}")
    assert result.code == 0, result.output
    return out


@pytest.fixture(scope="session")
def paper_run(finished_run, tmp_path_factory):
    """The same under `recipe=rcal`, which has the parts that the default recipe lacks."""
    out = shutil.copytree(finished_run, tmp_path_factory.mktemp("runs") / "paper")
    result = rcal("run", out, "recipe=rcal")
    assert result.code == 0, result.output
    shutil.rmtree(out / "previous")
    return out


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory):
    """A run on a timm backbone whose classes and files are named like markup and formulas.

    Of its 124 files, 6 are mislabelled, 3 are copies and 1 is broken. It is scored on them too.
    """
    root = tmp_path_factory.mktemp("hostile")
    write_hostile_table(root)
    assert rcal("pack", root / "labels.csv", root / "dataset", "--truth-column=truth").code == 0
    settings = [f"data.{split}={root / 'dataset'}" for split in ("train", "test")]
    settings += ["model.name=resnet10t", "data.image_size=32", "data.crop_fraction=0.9", "data.workers=0"]
    settings += ["pretrain.epochs=0", "finetune.freeze_backbone=true", "finetune.batch_size=16"]
    settings += ["finetune.epochs=8", "parts.calibration=true", "tracking.enabled=false"]
    result = rcal("run", *settings, "tracking.every_steps=5", f"out={root / 'run'}")
    assert result.code == 0, result.output
    return root / "run"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright  # Not at the top: a GPU host need not have it.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
