"""The review's requests, on a real server."""

import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

from rcal_dist.data.run_datasets import dataset_at
from rcal_dist.storage.predictions_file import Predictions
from tests.review.conftest import true_class
from tests.support.commands import refused, succeeds
from tests.support.datasets import labels
from tests.support.images import write_file
from tests.support.review import reviewing
from tests.support.runs import read_rows, scores, snapshot

CLASSES = ["blue", "green", "grey", "red"]


@pytest.fixture(scope="module")
def review(scraped_run, tmp_path_factory):
    """For tests that decide nothing."""
    with reviewing(shutil.copytree(scraped_run, tmp_path_factory.mktemp("review") / "run")) as server:
        yield server


def keys(cards):
    return {card["key"] for card in cards}


def tell_the_truth(review, cards, **more):
    for name in {true_class(card) for card in cards}:
        some = [card for card in cards if true_class(card) == name]
        verdict = {"label": CLASSES.index(name)} if name in CLASSES else {}
        review.decide("relabel" if verdict else "drop", some, **verdict, **more)


def test_filters_agree_with_the_audits_table(review, scraped_run):
    rows = read_rows(scraped_run / "audit/samples.csv")
    wrong = [row for row in rows if row["issue"] == "mislabelled"]
    assert keys(review.cards(kind="all")) == keys(rows)
    assert keys(review.cards(kind="mislabelled")) == keys(wrong) <= keys(review.cards()) != set()
    pair = review.api("pairs")[0]
    expected = Counter((row["label"], row["suggested_label"]) for row in wrong)
    assert pair["count"] == len(review.cards(label=pair["label"], suggested=pair["suggested"]))
    found = review.cards(kind="mislabelled", label=pair["label"], suggested=pair["suggested"])
    assert (
        len(found) == expected[CLASSES[pair["label"]], CLASSES[pair["suggested"]]] == max(expected.values())
    )
    assert keys(review.cards(kind="duplicate", label=0)) == {"red/red-0.png", "blue/red-copy.png"}


def test_junk_is_found_by_likeness_and_as_a_cluster(review):
    junk = next(card for card in review.cards(kind="all") if true_class(card) == "junk")
    assert [true_class(card) for card in review.cards(like=junk["id"], kind="all")[:12]] == ["junk"] * 12
    clusters = [review.cards(label=2, cluster=n, kind="all") for n in range(len(review.api("clusters/2")))]
    assert sum(len(cards) for cards in clusters if set(map(true_class, cards)) == {"junk"}) == 12


def test_a_picture_is_that_of_its_file(review, scraped_run):
    card = review.cards()[0]
    shown = Image.open(io.BytesIO(review.request(f"pictures/large/{card['id']}")[1]))
    original = Image.open(scraped_run.parent / "photos" / card["key"])
    assert np.abs(np.array(shown, float) - np.array(original)).mean() < 8


def test_it_answers_only_its_own_page_and_only_with_the_runs_images(review):
    assert review.root.startswith("http://127.0.0.1:")
    for path in "", "static/main.js", "api/about", "pictures/small/0", "decisions.csv":
        assert (review.request(path)[0], review.request(path, token="é")[0]) == (200, 403)
    drop = {"verdict": "drop", "images": [[0, 0]]}
    for headers in (
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
    ):
        assert review.request("api/decide", drop, headers)[0] == 403
    assert review.request("api/about", None, {"Host": "localhost:9999"})[0] == 200, "through a tunnel"
    for path in "pictures/small/99999", "pictures/small/-1", "static/..%2Fserver.py":
        assert review.request(path)[0] == 404
    assert review.request("api/decide", {"verdict": "relabel", "label": 99, "images": [[0, 0]]})[0] == 409
    assert review.api("steps")["steps"] == []


def test_it_starts_without_torch():
    script = "import sys, rcal_dist.review.server; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_two_servers_lose_nothing_to_each_other_or_to_a_kill(run):
    with reviewing(run) as one, reviewing(run) as two:
        first, second, *_ = one.cards()
        dropped = one.decide("drop", [first])
        late = two.decide("keep", [first, second])
        assert (late["count"], late["stale"]) == (1, [first["id"]])
        overruled = two.decide("accept", [card for card in late["cards"] if card["id"] == first["id"]])
        assert one.api("undo", {"action": overruled["step"]["action"]})["cards"] == dropped["cards"]
    with reviewing(run) as again:
        assert [keys(again.cards(state=state)) for state in ("drop", "keep")] == [
            {first["key"]},
            {second["key"]},
        ]
        assert [bool(undone) for _, _, undone in again.api(f"images/{first['id']}")["history"]] == [
            False,
            True,
        ]


def test_decisions_outlive_repacking_and_name_the_users_files(run, scraped_run, tmp_path):
    photos = shutil.copytree(scraped_run.parent / "photos", tmp_path / "photos")
    succeeds("run", run, f"data.train={photos}")
    before = snapshot(photos)
    with reviewing(run) as review:
        tell_the_truth(review, review.cards(kind="all"))
        exported = list(csv.DictReader(review.request("decisions.csv")[1].decode().splitlines()))
    succeeds("review", run, "--export", tmp_path / "decisions.csv")
    assert read_rows(tmp_path / "decisions.csv") == exported and snapshot(photos) == before
    assert Counter(row["decision"] for row in exported)["drop"] == 12
    assert all(Path(row["path"]).is_file() for row in exported)

    (photos / "grey/junk-0.png").rename(photos / "grey/junk-renamed.png")
    output = succeeds("run", run).output
    assert "12 dropped. Exact copies of those that stay are left out: 1" in output
    trained = labels(dataset_at(run).folder)
    assert len(trained) == 220 and all(true_class({"key": key}) == label for key, label in trained.items())
    with reviewing(run.rename(tmp_path / "moved")) as review:
        assert review.cards(kind="all") == [] and len(review.cards(kind="all", state="drop")) == 12


def test_decisions_settle_their_images_and_leave_the_other_findings(run):
    before = {row["key"]: row for row in read_rows(run / "audit/samples.csv")}
    with reviewing(run) as review:
        review.decide(
            "accept", settled := [c for c in review.cards(kind="mislabelled") if c["group"] < 0][:30]
        )
    rate = json.loads((run / "audit/summary.json").read_text())["noise_rate"]
    succeeds("run", run, f"data.decisions={run / 'review/decisions.sqlite'}")
    for row in read_rows(run / "audit/samples.csv"):
        assert row["issue_score"] == (
            "0.0" if row["key"] in keys(settled) else before[row["key"]]["issue_score"]
        )
    assert json.loads((run / "audit/summary.json").read_text())["noise_rate"] == pytest.approx(
        rate - 30 / 233, abs=0.01
    )


def test_the_random_check_hides_the_suggestion_and_corrects_the_estimate(run):
    succeeds("run", run, "model.name=convnet6")  # It cannot tell grey, and nor can the audit.
    assert any("'grey' as" in caveat for caveat in scores(run)["caveats"])
    predictions, dataset = Predictions.load(run / "evaluate/predictions.safetensors"), dataset_at(run)
    names = dict(
        zip(dataset.column("hash"), map(true_class, dataset.table(["key"]).to_pylist()), strict=True)
    )
    pairs = [(names[h], CLASSES[k]) for h, k in zip(predictions.hashes, predictions.predicted, strict=True)]
    true = 100 * balanced_accuracy_score(*zip(*(pair for pair in pairs if pair[0] != "junk"), strict=True))
    with reviewing(run) as review:
        for _ in range(2):
            cards = review.api("sample")["cards"]
            assert not any(card["suggested"] or card["reason"] for card in cards)
            tell_the_truth(review, cards, sampled=True)
        found = review.api("estimate")
    stored = scores(run)["estimate"]
    assert found["before"] == pytest.approx([stored[name] for name in ("balanced_top1", "low", "high")])
    assert found["checked"] >= 120 and found["estimate"][1] < true < found["estimate"][2]
    assert np.ptp(found["before"]) > max(np.ptp(found["estimate"]), 15), "the dispute made it a range"
    assert found["wrong"][1] < 100 * (44 + 12 + 1) / 233 < found["wrong"][2]
    succeeds("run", run, f"data.decisions={run / 'review/decisions.sqlite'}")
    assert "drawn at random" in scores(run)["estimate"]["method"]


def test_only_what_the_random_check_showed_counts_and_it_stays(run):
    with reviewing(run) as review:
        drawn = review.api("sample")["cards"]
        review.decide_all("keep", kind="all", label=CLASSES.index("red"))
        assert review.api("estimate")["checked"] == 0
        cards = review.api("sample")["cards"][:52]
        assert keys(cards) == keys(drawn[:52]), "nobody has looked at those"
        for card in cards[::4]:
            review.api("skip", {"image": card["id"]})
        answered = [card for place, card in enumerate(cards) if place % 4]
        tell_the_truth(review, answered, sampled=True)
        assert review.api("estimate")["checked"] == 39
        while "junk" not in map(true_class, answered):  # A drop takes its image out of the next run.
            tell_the_truth(review, more := review.api("sample")["cards"][:5], sampled=True)
            answered += more
        before, waiting = review.api("estimate"), review.api("sample")["cards"]
    assert before["checked"] == len(answered) and 0 < before["narrowest"] < np.ptp(before["estimate"]) + 0.01
    succeeds("run", run, f"data.decisions={run / 'review/decisions.sqlite'}")
    with reviewing(run) as review:
        assert review.api("sample")["cards"][:20] == waiting[:20], "it goes on in its first order"
        after = review.api("estimate")
    assert after["checked"] == len(answered) and after["wrong"] == pytest.approx(before["wrong"], abs=0.5)


def test_an_audit_of_ones_own_embeddings_is_reviewed_too(scraped_run, tmp_path):
    rows = read_rows(scraped_run / "audit/samples.csv")
    table = write_file(
        tmp_path / "labels.csv", "path,label\n" + "".join(f"{r['key']},{r['label']}\n" for r in rows)
    )
    succeeds("audit", scraped_run / "embed/embeddings.npy", table, "--out", tmp_path / "found")
    assert "--images" in refused("review", tmp_path / "found")
    with reviewing(tmp_path / "found", "--images", scraped_run.parent / "photos") as review:
        cards = review.cards(kind="mislabelled")
        assert keys(cards) == {row["key"] for row in rows if row["issue"] == "mislabelled"}
        assert review.cards(like=cards[0]["id"], kind="all")[0] == cards[0]
        assert review.decide("accept", cards)["progress"]["relabel"] >= len(cards)


def test_a_file_that_is_not_ours_is_left_alone(run, tmp_path):
    assert "neither a run" in refused("review", tmp_path)
    (run / "review").mkdir()
    sqlite3.connect(path := run / "review/decisions.sqlite").executescript("CREATE TABLE mine (x)")
    before = path.read_bytes()
    assert "does not hold rcal's" in refused("review", run, "--no-browser")
    assert "does not exist" in refused("run", run, "data.decisions=absent.sqlite")
    assert path.read_bytes() == before
