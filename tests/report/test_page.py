"""The report, in a real browser."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from playwright.sync_api import sync_playwright

from rcal_dist import atomic
from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.dataset import SKIPPED, Dataset, write_dataset
from rcal_dist.tensor_file import save_tensors
from tests.support.commands import ERM, refused, succeeds
from tests.support.images import HOSTILE_CLASSES
from tests.support.runs import read_rows, scores


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, run):
    """Fails if the page asks for anything outside itself, logs an error or has a broken picture."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto((run / "report.html").as_uri())
    assert [event for event in events if not event.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def test_the_four_answers_agree_with_the_runs_files(browser, hostile_run):
    page = opened(browser, hostile_run)
    assert page.eval_on_selector_all("section", "all => all.map(one => one.id)") == [
        "model",
        "data",
        "calibration",
        "training",
    ]
    assert page.inner_text("#model .lead b") == f"{scores(hostile_run)['balanced_top1']:.1f}%"

    flagged = [row for row in read_rows(hostile_run / "audit/samples.csv") if row["issue"] == "mislabelled"]
    cards = zip(
        *(page.locator(f"#wrong .{name}").all_inner_texts() for name in ("key", "given")), strict=True
    )
    assert set(cards) == {(as_typed(row["key"]), as_typed(row["label"])) for row in flagged} != set()
    assert page.inner_text("#pairs .suggested >> nth=0") == f"→ {HOSTILE_CLASSES[0]}"
    assert page.inner_text("#duplicates b >> nth=0") == "4 copies"
    assert page.locator("#skipped td").all_inner_texts() == ["<b>broken.png", "not an image"]

    tail = page.locator("#calibration tr >> nth=-1").locator("td").all_inner_texts()
    drew_on = json.loads((hostile_run / "calibrate/calibration.json").read_text())["007"].keys() - {"007"}
    assert tail[0] == "007"
    assert drew_on and all(name in tail[-1] for name in drew_on)
    assert page.locator("#training .chart").count() == 1


def test_names_stay_text_and_fit_a_phone(browser, hostile_run):
    page = opened(browser, hostile_run)
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator("#model td:first-child").all_inner_texts() == HOSTILE_CLASSES
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_a_run_without_a_test_set_or_an_audit_says_so(browser, tiny, tmp_path):
    succeeds("run", *tiny, *ERM, "data.test=", "finetune.epochs=1", f"out={tmp_path}")
    text = opened(browser, tmp_path).inner_text("main")
    assert "has no score" in text
    assert "has no audit" in text


def test_a_moved_run_and_lost_shards_cost_only_the_pictures(browser, hostile_run, tmp_path):
    run = shutil.copytree(hostile_run, tmp_path / "moved")
    dataset = shutil.copytree(hostile_run.parent / "dataset", tmp_path / "dataset")
    shutil.rmtree(dataset / "shards")
    settings = run / "config.yaml"
    settings.write_text(settings.read_text().replace(str(hostile_run.parent / "dataset"), str(dataset)))
    succeeds("report", run)
    page = opened(browser, run)
    assert "Cannot read the shard" in page.inner_text("#data")
    assert (
        page.locator("#wrong figure").count() == opened(browser, hostile_run).locator("#wrong figure").count()
    )

    shutil.rmtree(dataset)
    succeeds("derive", hostile_run.parent / "dataset", dataset, "--noise=0.5")
    assert "no longer the dataset" in refused("report", run)


def test_two_million_samples_in_a_thousand_classes_stay_under_20_mb(browser, hostile_run, tmp_path):
    count, names, random = 2_000_000, [f"class {k}" for k in range(1000)], np.random.default_rng(0)
    small = Dataset(hostile_run.parent / "dataset")
    samples = small.table().take(np.arange(count) % len(small)).drop_columns(["id", "label"])
    samples = samples.append_column("label", pa.array(random.zipf(1.2, count) % 1000))
    skipped = pa.table([["gone.jpg"] * 100_000, ["file not found"] * 100_000], schema=SKIPPED)
    large = write_dataset(tmp_path / "dataset", samples, skipped, names, small.shards, "")

    run, chance = tmp_path / "run", torch.rand(count)
    atomic.write_json(run / "config.yaml", {"data": {"train": str(large.folder), "test": "test"}})
    row = {"group": "few", "train_samples": 9, "test_samples": 2, "top1": 50}
    atomic.write_json(
        run / "evaluate/metrics.json", scores(hostile_run) | {"per_class": dict.fromkeys(names, row)}
    )
    atomic.write_json(
        run / "calibrate/calibration.json", {name: {name: 0.9, names[0]: 0.1} for name in names}
    )
    flags = {"mislabelled": chance > 0.7, "outlier": chance < 0.1, "informative": torch.tensor(True)}
    numbers = {"rival_probability": chance, "outlier_score": chance, "joint": torch.ones(1000, 1000)}
    ids = {"rival": torch.randint(1000, (count,)), "duplicate_of": torch.full((count,), -1)}
    save_tensors(run / "audit/findings.safetensors", flags | numbers | ids)
    shutil.copy(hostile_run / "audit/summary.json", run / "audit")

    succeeds("report", run)
    assert (run / "report.html").stat().st_size < 20e6
    page = opened(browser, run)
    page.click("#model summary")
    assert page.locator("#model td:first-child:visible").count() == 1000
    assert page.locator("img").count() < 200
