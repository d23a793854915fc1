"""A decision applies to what the person saw, and whatever does not apply is reported."""

import re
import shlex
import shutil

import pytest
from PIL import Image, PngImagePlugin

from rcal_dist.data.run_datasets import dataset_at
from rcal_dist.storage import layout
from tests.support.commands import refused, succeeds
from tests.support.datasets import labels
from tests.support.images import COLOURS, picture, write_file
from tests.support.review import reviewing
from tests.support.runs import read_rows, scores, snapshot

CLASSES = ["blue", "green", "grey", "red"]


def decide(run, verdicts):
    """By key: keep, drop or a class."""
    with reviewing(run) as review:
        cards = {card["key"]: card for card in review.cards(kind="all", state="any")}
        for key, verdict in verdicts.items():
            label = {"label": CLASSES.index(verdict)} if verdict in CLASSES else {}
            review.decide("relabel" if label else verdict, [cards[key]], **label)


def trained(run):
    return labels(dataset_at(run).folder)


def verified(run):
    return {row["key"] for row in dataset_at(run).table().to_pylist() if row["verified"]}


def exported(run):
    succeeds("review", run, "--export", table := run.parent / "decisions.csv")
    return {row["path"].partition("photos/")[2]: row["decision"] for row in read_rows(table)}


def test_dropping_a_copy_spares_its_original(own_run, photos):
    decide(own_run, {"blue/red-copy.png": "drop"})
    assert "0 kept, 0 relabelled, 1 dropped\n" in succeeds("run", own_run).output
    decide(own_run, {"red/red-0.png": "keep"})
    assert exported(own_run) == {"red/red-0.png": "keep", "blue/red-copy.png": "drop"}
    (photos / "blue/red-copy.png").unlink()
    (photos / "red/red-0.png").rename(photos / "red/renamed.png")
    succeeds("run", own_run)
    assert verified(own_run) == {"red/renamed.png"}


def test_each_run_holds_its_own_decisions(run, frozen, scraped_run, tmp_path):
    decide(run, {"grey/junk-0.png": "drop"})
    first_command = (
        *frozen,
        "model.name=resnet10t",
        f"data.train={scraped_run.parent / 'photos'}",
        f"out={run}",
    )
    assert "1 dropped" in succeeds("run", *first_command).output
    copy, told = tmp_path / "copy", tmp_path / "told"
    succeeds("run", run, f"out={copy}")
    succeeds("run", run, f"out={told}", f"data.decisions={run / layout.DECISIONS_FILE}")
    decide(run, {"grey/junk-1.png": "drop"})
    decide(told, {"grey/junk-2.png": "drop"})
    assert [len(exported(each)) for each in (run, copy, told)] == [2, 1, 3]

    (run / layout.DECISIONS_FILE).unlink()
    for command in "run", "review":
        assert "is missing" in refused(command, run)
    assert not (run / layout.DECISIONS_FILE).exists()
    shutil.rmtree(run)
    assert "3 dropped" in succeeds("run", told).output
    assert (
        "not used" in succeeds("run", copy, "data.use_decisions=false").output and len(trained(copy)) == 233
    )


def test_later_acts_on_the_files_win_and_are_reported(own_run, photos):
    moved, edited, replaced, renamed = (
        "red/red-1.png",
        "grey/junk-0.png",
        "grey/junk-1.png",
        "grey/junk-2.png",
    )
    decide(own_run, {moved: "keep", edited: "drop", replaced: "drop", renamed: "drop"})
    (photos / moved).rename(photos / "green/red-1.png")
    (notes := PngImagePlugin.PngInfo()).add_text("Author", "me")
    Image.open(photos / edited).save(photos / edited, pnginfo=notes)
    write_file(photos / replaced, picture(77, COLOURS["grey"]))
    (photos / renamed).rename(photos / "grey/other.png")
    assert exported(own_run) == {"green/red-1.png": "keep", "grey/other.png": "drop"}, "before the next run"

    output = succeeds("run", own_run).output
    assert "0 kept, 0 relabelled, 1 dropped" in output and "do not apply: 3" in output
    assert {row["key"]: row["reason"] for row in read_rows(own_run / layout.LAPSED_FILE)} == {
        moved: "the source has since labelled it 'green'",
        **dict.fromkeys([edited, replaced], "its file has been edited or replaced"),
    }
    assert trained(own_run)["green/red-1.png"] == "green" and verified(own_run) == set()
    assert exported(own_run) == {"grey/other.png": "drop"}


def test_a_renamed_folder_keeps_its_decisions(own_run, photos, tmp_path):
    decide(own_run, {"grey/grey-0.png": "keep", "grey/junk-0.png": "drop", "red/red-1.png": "grey"})
    (photos / "grey").rename(photos / "ash")
    assert "there is no class 'grey' any more" in succeeds("run", own_run).output
    assert verified(own_run) == {"ash/grey-0.png"} and "ash/junk-0.png" not in trained(own_run)
    with reviewing(own_run) as review:
        flagged = {
            row["key"] for row in read_rows(own_run / "audit/samples.csv") if row["issue"] == "mislabelled"
        }
        assert {card["key"] for card in review.cards(kind="mislabelled")} == flagged
    succeeds(
        "run", own_run, f"data.class_map={write_file(tmp_path / 'map.csv', 'from,to' + chr(10) + 'grey,ash')}"
    )
    assert trained(own_run)["red/red-1.png"] == "ash" and not (own_run / layout.LAPSED_FILE).exists()


def test_the_class_map_holds_for_sources_decisions_and_test_sets(own_run, photos, datasets, tmp_path):
    decide(own_run, {"red/red-1.png": "blue", "grey/grey-0.png": "red"})
    table = write_file(
        tmp_path / "map.csv", "Our classes\n\nFrom;To\nBLUE;cold\ngreen;cold\n;\ngrey;\ngray;\n"
    )
    write_file(photos / "blue/next week.png", picture(5, COLOURS["blue"]))
    output = succeeds("run", own_run, f"data.class_map={table}", f"data.test={datasets / 'test'}").output
    assert "no source has: 'gray'" in output
    found = trained(own_run)
    assert list(scores(own_run)["per_class"]) == dataset_at(own_run).classes == ["cold", "red"]
    assert scores(own_run)["per_class"]["cold"]["test_samples"] == 50 and scores(own_run)["num_samples"] == 76
    assert found["red/red-1.png"] == found["blue/next week.png"] == "cold"
    assert {key: label for key, label in found.items() if key.startswith("grey/")} == {
        "grey/grey-0.png": "red"
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("red,blue\nblue,red", "and also turns that into"),
        ("red,blue\nblue,", "and also drops that"),
        ("red,blue\nRed,green", "disagree"),
        (",red", "nothing under `from`"),
        ("red,\ngreen,\nblue,\ngrey,", "drops every image"),
    ],
)
def test_an_ambiguous_class_map_is_refused_and_changes_nothing(run, tmp_path, rows, message):
    before, table = snapshot(run), write_file(tmp_path / "map.csv", f"from,to\n{rows}")
    assert message in refused("run", run, f"data.class_map={table}")
    assert snapshot(run) == before


def test_a_drop_that_is_undone_after_training_is_back_with_its_finding(run):
    with reviewing(run) as review:
        before, card = review.api("progress"), review.cards(kind="mislabelled")[0]
        after = review.decide("drop", [card])
    assert before["left"] - after["progress"]["left"] in (0, 1)
    assert "head: up to date" in succeeds("evaluate", run).output, "scoring takes no new decisions"
    succeeds("run", run)
    with reviewing(run) as review:
        review.api("undo", {"action": review.api("steps")["steps"][0]["action"]})
        assert card in review.cards(kind="mislabelled")


def test_the_count_of_errors_falls_by_their_scores_and_typical_images_are_trusted(run):
    score = {row["key"]: float(row["issue_score"]) for row in read_rows(run / "audit/samples.csv")}
    with reviewing(run) as review:
        before, cards = review.api("progress")["left"], review.cards(kind="mislabelled")[:30]
        fall = before - review.decide("accept", cards)["progress"]["left"]
        assert fall == pytest.approx(sum(score[card["key"]] for card in cards), abs=1)
        suspects = {card["id"] for card in review.cards()}
        review.decide(
            "drop", [card for card in review.cards(kind="all", label=2) if card["id"] not in suspects]
        )
        flagged = review.cards(label=2)[0]
        assert review.api(f"images/{flagged['id']}")["typical"][0] == {"label": 2, "ids": []}


def test_a_stopped_training_resumes_before_it_takes_new_decisions(tiny, tmp_path, monkeypatch):
    from rcal_dist.training import checkpoint

    def save_and_die(*arguments, **options):
        save(*arguments, **options)
        raise OSError("killed")

    command, save = (
        ("run", *tiny, "pretrain.epochs=0", "checkpoint.every_steps=4", f"out={tmp_path}"),
        checkpoint.save,
    )
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save", save_and_die)
        refused(*command)
    decide(tmp_path, {"red/0.png": "drop"})
    assert "wait until the training" in succeeds(*command).output and len(trained(tmp_path)) == 101
    assert "1 dropped" in succeeds(*command).output


def test_every_printed_command_runs_from_another_folder(hostile_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hostile_run, "my run")
    succeeds("report", "my run")
    with reviewing("my run") as review:
        about = review.api("about")
    report = (tmp_path / "my run/report.html").read_text().replace("&#39;", "'")
    commands = {about["command"], about["clean"], *re.findall(r"<code>(rcal .*?)</code>", report)}
    monkeypatch.chdir(hostile_run.parent)
    assert {shlex.split(each)[1] for each in commands} >= {"run", "clean", "inspect", "review"}
    for _, name, *words in map(shlex.split, sorted(commands)):
        succeeds(name, *words, *(["--export", tmp_path / "decisions.csv"] if name == "review" else []))
