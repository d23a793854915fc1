"""The review page, in a real browser."""

import shlex
import shutil

from playwright.sync_api import expect

from rcal_dist.data.run_datasets import dataset_at
from tests.support.browser import pick, press, shown_keys, take_steps
from tests.support.commands import succeeds
from tests.support.datasets import labels
from tests.support.images import HOSTILE_CLASSES, picture, write_file
from tests.support.review import reviewing


def test_reviewing_restarting_and_retraining(open_page, run):
    with reviewing(run) as review:
        page = open_page(review, "#kind=mislabelled")
        keys, suggested = shown_keys(page), page.locator("#grid .suggested").nth(2).inner_text().split()[2]
        take_steps(page, "k", "d", "a", "d", "z")
        press(page, "r")
        pick(page, "GRE")
        expect(page.locator("#grid .verdict")).to_have_text(
            ["Kept", "Dropped", f"Now {suggested}", "Now green"]
        )
    press(page, "d")
    expect(page.locator("#message")).to_contain_text("did not reach rcal")
    expect(page.locator("#grid .verdict")).to_have_count(4)

    with reviewing(run) as review:
        page = open_page(review, "#kind=mislabelled")
        assert shown_keys(page) == keys[4:]
        page.click("text=Finish")
        expect(page.locator("#totals b").nth(2)).to_have_text("1")
        succeeds(*shlex.split(page.inner_text("#command"))[1:])
    trained = labels(dataset_at(run).folder)
    assert [trained.get(key) for key in keys[:4]] == [keys[0].split("/")[0], None, suggested, "green"]

    with reviewing(run) as review:
        page = open_page(review)
        assert not set(shown_keys(page)) & set(keys[:4])
        page.select_option("[name=state]", "decided")
        page.select_option("[name=kind]", "all")
        expect(page.locator("#grid .verdict")).to_have_count(4)


def test_junk_goes_in_bulk_by_mouse_and_comes_back_by_undo(open_page, run):
    with reviewing(run) as review:
        junk = next(card for card in review.cards(kind="all") if "junk" in card["key"])
        page = open_page(review, f"#like={junk['id']}&kind=all")
        page.locator("#grid figure").nth(11).click(modifiers=["Shift"])
        page.click("footer .drop")
        expect(page.locator("#message")).to_have_text("Dropped 12 images.")
        assert all("junk" in card["key"] for card in review.cards(kind="all", state="drop"))
        page.click("#undo")
        expect(page.locator("#grid .verdict")).to_have_count(0)

        press(page, "c")
        size = page.locator("article b").first.inner_text()
        page.locator("article .drop").first.click()
        expect(page.locator("#message")).to_have_text(f"Dropped {size}.")

        page.goto(review.url + "#kind=all")
        shown_keys(page)
        press(page, "Control+a", "Control+a")
        expect(page.locator("#chosen")).to_contain_text("of them not shown")
        take_steps(page, "k")
        assert review.cards(kind="all") == []


def test_a_second_tab_does_not_overrule_the_first_unawares(open_page, run):
    with reviewing(run) as review:
        first, second = open_page(review), open_page(review)
        assert shown_keys(first) == shown_keys(second)
        press(first, "d")
        expect(first.locator("#grid .verdict")).to_have_text(["Dropped"])
        press(second, "k")
        expect(second.locator("#message")).to_contain_text("Another tab")
        expect(second.locator("#grid .verdict")).to_have_text(["Dropped"])


def test_the_enlarged_view_and_the_random_check(open_page, run):
    with reviewing(run) as review:
        page = open_page(review, "#kind=mislabelled")
        keys = shown_keys(page)
        press(page, "e")
        expect(page.locator("#enlarged h3")).to_have_count(2)
        take_steps(page, "a")
        expect(page.locator("#enlarged .key")).to_have_text(keys[1])
        press(page, "Escape")
        page.click("text=Random check")
        expect(page.locator("#sample-card img")).to_be_visible()
        assert page.inner_text("#sample-card") in ("red", "green", "blue", "grey")
        take_steps(page, *"kksk")
        expect(page.locator("#estimate")).to_contain_text("of the labels are wrong")
        expect(page.locator("#progress")).to_contain_text("4 decided")


def test_names_stay_text_and_fit_a_phone(open_page, hostile_run, tmp_path):
    with reviewing(shutil.copytree(hostile_run, tmp_path / "run")) as review:
        page = open_page(review, "#kind=all")
        page.set_viewport_size({"width": 390, "height": 800})
        assert any("<img src=x" in key for key in shown_keys(page))
        press(page, "r")
        expect(page.locator("[role=option]")).to_have_count(4)
        assert all(name in page.inner_text("#picker") for name in HOSTILE_CLASSES)
        assert page.locator("body script, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        review.decide("relabel", review.cards()[:1], label=review.api("about")["classes"].index("=1+1"))
        assert b",'=1+1," in review.request("decisions.csv")[1]


def test_a_class_is_chosen_among_a_thousand(open_page, frozen, tmp_path):
    for number in range(1000):
        write_file(tmp_path / f"photos/Café {number}/a.png", picture(number))
    succeeds(
        "finetune",
        *frozen,
        "finetune.epochs=1",
        f"data.train={tmp_path / 'photos'}",
        f"out={tmp_path / 'run'}",
    )
    with reviewing(tmp_path / "run") as review:
        page = open_page(review, "#kind=all")
        shown_keys(page)
        press(page, "r")
        expect(page.locator("#picker")).to_contain_text("50 of 1,000")
        pick(page, "cafe 98")
        expect(page.locator("#grid .verdict")).to_have_text(["Now Café 98"])


def test_searching_by_words_and_dropping_the_matches(named_run, open_page, tmp_path):
    with reviewing(shutil.copytree(named_run, tmp_path / "run")) as review:
        page = open_page(review, "#kind=outlier")
        expect(page.locator("#grid figure", has_text="junk-0.png")).to_contain_text("Looks like soup")
        press(page, "/")
        expect(page.get_by_label("Search by words")).to_be_focused()
        page.keyboard.type("dark")  # Each of these letters is a command outside the box.
        page.get_by_label("Search by words").fill("Soup")
        press(page, "Enter")
        expect(page.locator("#heading")).to_contain_text("12 images. They look more like", timeout=60_000)
        assert sorted(shown_keys(page)) == sorted(f"grey/junk-{number}.png" for number in range(12))
        press(page, "Control+a", "d")
        expect(page.locator("#message")).to_contain_text("Dropped 12 images.")
        assert len(review.cards(kind="all", state="decided")) == 12

        reds = [card["key"] for card in review.cards(kind="all", words="red")]
        assert len(reds) == 91 and all("/red-" in key for key in reds)
        closest = review.cards(kind="all", state="any", words="soup", reach="closest")
        assert len(closest) == 233 and all("junk" in card["key"] for card in closest[:12])


def test_a_run_without_the_names_offers_no_search(run, open_page):
    with reviewing(run) as review:
        page = open_page(review)
        assert shown_keys(page)
        expect(page.get_by_label("Search by words")).to_be_hidden()
        status, answer = review.request("api/images", words="soup")
        assert status == 409 and b"text.enabled=true" in answer
