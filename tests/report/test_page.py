"""The report, in a real browser."""

import json
import re
import shutil
import time

import numpy as np
import pyarrow as pa
import torch

from rcal_dist.data.csv_output import as_typed
from rcal_dist.data.dataset import SKIPPED, Dataset, write_dataset
from rcal_dist.report import typical
from rcal_dist.storage import atomic
from rcal_dist.storage.tensor_file import save_tensors
from tests.support.commands import refused, succeeds
from tests.support.images import HOSTILE_CLASSES
from tests.support.runs import read_rows, scores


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
        "classes",
        "training",
    ]
    assert page.inner_text("#summary .lead b") == f"{scores(hostile_run)['balanced_top1']:.1f}%"

    flagged = [row for row in read_rows(hostile_run / "audit/samples.csv") if row["issue"] == "mislabelled"]
    cards = zip(
        *(page.locator(f"#wrong .{name}").all_inner_texts() for name in ("key", "given")), strict=True
    )
    assert set(cards) == {(as_typed(row["key"]), as_typed(row["label"])) for row in flagged} != set()
    assert page.inner_text("#pairs .suggested >> nth=0") == f"→ {HOSTILE_CLASSES[0]}"
    assert page.inner_text("#duplicates b >> nth=0") == "4 copies"
    assert page.locator("#skipped td").all_inner_texts() == ["<b>broken.png", "not an image"]

    tail = page.locator("#classes tr >> nth=-1").locator("td").all_inner_texts()
    drew_on = json.loads((hostile_run / "calibrate/calibration.json").read_text())["007"].keys() - {"007"}
    assert tail[0] == "007"
    assert drew_on and all(name in tail[-1] for name in drew_on)
    assert page.locator("#training .chart b").all_inner_texts() == ["Loss", "Images a second"]


def test_names_stay_text_and_fit_a_phone(browser, hostile_run):
    page = opened(browser, hostile_run)
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator("#model table:not(#thresholds) td:first-child").all_inner_texts() == HOSTILE_CLASSES
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    accuracy = page.locator("#model td:nth-child(2)").first.bounding_box()
    assert accuracy["x"] + accuracy["width"] <= 390
    assert page.locator(".chart span").first.bounding_box()["height"] >= 12


def test_the_first_screen_has_the_score_its_caveat_the_noise_and_the_next_step(browser, hostile_run):
    page = opened(browser, hostile_run)
    assert page.title().startswith(f"dataset · run · {time.strftime('%Y')}-")
    assert page.locator("header").bounding_box()["height"] < 600
    for words in "90% interval", "also in the training set", "labels are wrong", "rcal review":
        assert words in page.inner_text("header")
    assert page.inner_text("#next code").startswith("rcal review /")
    assert "first five" not in page.inner_text("main"), "there are four classes"
    assert re.search(r"(All \d+|\d+ of \d+), as given label", page.inner_text("#data"))


def test_pictures_enlarge_and_the_page_follows_the_dark_mode(browser, hostile_run):
    page = opened(browser, hostile_run)
    page.locator("#wrong .picture").first.click()
    assert page.locator("#wrong img").first.bounding_box()["width"] > 600
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"


def test_an_estimate_is_called_one(browser, frozen, tmp_path):
    succeeds("run", *frozen, f"out={tmp_path}")
    lead = opened(browser, tmp_path).inner_text("#summary .lead")
    estimate = scores(tmp_path)["estimate"]
    assert "estimated" in lead and lead.startswith("{low:.0f} to {high:.0f}%".format(**estimate))
    assert estimate["high"] - estimate["low"] > 15, "five images of a class are too few for a number"


def test_a_run_without_a_test_set_or_an_audit_says_so(browser, tiny, tmp_path):
    succeeds("run", *tiny, "recipe=erm", "data.test=", "finetune.epochs=1", f"out={tmp_path}")
    text = opened(browser, tmp_path).inner_text("body")
    assert "How good" not in text and "each class" not in text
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
    numbers = {
        "score": chance,
        "rival_probability": chance,
        "outlier_score": chance,
        "joint": torch.ones(1000, 1000),
    }
    ids = {"rival": torch.randint(1000, (count,)), "duplicate_of": torch.full((count,), -1)}
    save_tensors(run / "audit/findings.safetensors", flags | numbers | ids)
    shutil.copy(hostile_run / "audit/summary.json", run / "audit")

    succeeds("report", run)
    assert (run / "report.html").stat().st_size < 20e6
    page = opened(browser, run)
    page.click("#model summary")
    assert page.locator("#model td:first-child:visible").count() == 1000
    assert page.locator("img").count() < 200 + typical.MOST_CLASSES * typical.EXAMPLES
