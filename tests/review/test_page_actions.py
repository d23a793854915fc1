"""An action changes only what the person was looking at, once, and says what it changed."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from tests.support.browser import HeldSaves, look, pick, press, shown_keys, take_steps
from tests.support.commands import succeeds
from tests.support.images import COLOURS, names_in, picture, write_file
from tests.support.review import reviewing


@pytest.fixture
def review(run):
    with reviewing(run) as server:
        yield server


def decided(review):
    return {card["key"]: card["verdict"] for card in review.cards(kind="all", state="decided")}


def is_on_top(locator):
    script = "each => { const b = each.getBoundingClientRect(); return each.contains(document.elementFromPoint(b.x + b.width / 2, b.y + b.height / 2)) }"  # noqa: E501
    return locator.evaluate(script)


def test_the_enlarged_picture_is_the_only_target_and_its_messages_are_seen(open_page, review):
    page = open_page(review, "#kind=all")
    page.set_viewport_size({"width": 390, "height": 700})
    keys = shown_keys(page)
    press(page, "Control+a", "ArrowRight", "e")
    expect(page.locator("#typical h3").first).to_be_visible()
    assert is_on_top(page.locator("#enlarged-picture img")) and page.evaluate("enlarged.scrollTop") == 0
    look(page)
    page.dblclick("#enlarged .drop")
    expect(page.locator("#message")).to_have_text(f"Dropped {keys[1]}.")
    assert decided(review) == {keys[1]: "drop"}

    saves = HeldSaves(page)
    look(page)
    press(page, "d")
    saves.release(fail=True)
    expect(page.locator("#message")).to_contain_text("Not saved")
    assert is_on_top(page.locator("#message")) and len(decided(review)) == 1


def test_typing_is_only_typing_while_a_save_is_slow(open_page, review):
    review.api("classes", {"name": "dolphin_calf"})
    page = open_page(review)
    keys, saves = shown_keys(page), HeldSaves(page)
    press(page, "k", "r")
    page.keyboard.type("dolphin calf\n")
    saves.release()
    saves.release()
    expect(page.locator("#grid .verdict")).to_have_text(["Kept", "Now dolphin_calf"])

    page.focus("[name=kind]")
    page.keyboard.type("duplicates", delay=30)
    expect(page.locator("#heading")).to_contain_text("Copies stand")
    page.keyboard.type("dkad")
    assert not saves.waiting and decided(review) == {keys[0]: "keep", keys[1]: "relabel"}


def test_a_repeated_key_or_click_is_one_action(open_page, review):
    page = open_page(review)
    keys = shown_keys(page)
    page.dblclick("footer .drop", delay=60)
    expect(page.locator("#grid .verdict")).to_have_count(1)
    saves = HeldSaves(page)
    press(page, "d")
    expect(page.locator("#message")).to_have_text("Saving…")
    press(page, "d", "d")
    expect(page.locator("#message")).to_contain_text("still being saved")
    saves.release()
    expect(page.locator("#grid .verdict")).to_have_count(2)
    assert not saves.waiting and decided(review) == dict.fromkeys(keys[:2], "drop")

    page = open_page(review, "#screen=sample")
    expect(page.locator("#sample-card img")).to_be_visible()
    look(page)
    page.dblclick("footer .keep", delay=60)
    expect(page.locator("#estimate .tile", has_text="checked").locator("b")).to_have_text("1")
    look(page)
    press(page, "k", "d")  # The second comes before the next picture can be seen.
    expect(page.locator("#estimate .tile", has_text="checked").locator("b")).to_have_text("2")

    page = open_page(review, "#screen=clusters&label=2")
    size = page.locator("article b").first.inner_text()
    page.locator("article .drop").first.dblclick(delay=60)
    expect(page.locator("article b").first).to_have_text("Settled")
    assert len(steps := review.api("steps")["steps"]) == 5 and steps[0]["text"] == f"Dropped {size}."
    page.locator("article figure").last.click()
    expect(page.locator("#enlarged-picture img")).to_be_visible()


def test_a_tab_undoes_its_own_last_step_and_shows_which(open_page, review):
    first, second = open_page(review), open_page(review, "#screen=sample")
    keys = shown_keys(first)
    take_steps(first, "d")
    take_steps(second, "z")
    expect(second.locator("#message")).to_contain_text("no step to undo")
    asked = second.locator("#sample-card img").get_attribute("src")
    take_steps(second, "s", "z")
    expect(second.locator("#message")).to_have_text("Undone: Skipped an image.")
    expect(second.locator("#sample-card img")).to_have_attribute("src", asked)
    assert decided(review) == {keys[0]: "drop"}

    first.reload()
    assert keys[0] not in shown_keys(first)
    take_steps(first, "z")
    expect(first.locator("#message")).to_have_text(f"Undone: Dropped {keys[0]}.")
    expect(first.locator("#message img")).to_have_count(1)
    expect(first.locator("#grid .key").first).to_have_text(keys[0])


def test_the_images_in_conflict_are_offered(open_page, review):
    page = open_page(review)
    keys = shown_keys(page)
    review.decide("keep", review.cards()[1:3])
    press(page, *["Shift+ArrowRight"] * 3)
    take_steps(page, "d")
    assert list(map(decided(review).get, keys[:5])) == ["drop", "keep", "keep", "drop", None]
    expect(page.locator("#offers img")).to_have_count(2)
    page.click("text=Overrule: drop 2 images")
    expect(page.locator("#message")).to_have_text("Dropped 2 images.")
    assert decided(review) == dict.fromkeys(keys[:4], "drop")

    page = open_page(review, "#screen=sample")
    expect(page.locator("#sample-card img")).to_be_visible()
    review.decide("drop", asked := review.api("sample")["cards"][:1])
    take_steps(page, "k")
    page.click("text=Overrule: keep 1 image")
    expect(page.locator("#estimate .tile", has_text="checked").locator("b")).to_have_text("1")
    assert decided(review) == dict.fromkeys(keys[:4], "drop") | {asked[0]["key"]: "keep"}


def test_the_copies_of_a_dropped_image_are_offered_and_not_taken(open_page, review):
    page = open_page(review, "#kind=duplicate&label=0")
    keys = shown_keys(page)
    take_steps(page, "d")
    assert decided(review) == {keys[0]: "drop"}
    page.click("text=Drop 1 image too")
    expect(page.locator("#grid .verdict")).to_have_text(["Dropped"] * 2)


def test_a_pair_has_one_count_and_a_list_has_an_end(open_page, review):
    page = open_page(review)
    option = page.locator("[name=pair] option").nth(1)
    count, value = int(re.search(r"\((\d+)\)", option.inner_text())[1]), option.get_attribute("value")
    page.select_option("[name=pair]", value)
    expect(page.locator("#grid figure")).to_have_count(count)
    take_steps(page, "a")
    expect(page.locator(f"[name=pair] [value='{value}']")).to_contain_text(f"({count - 1})")
    press(page, "Control+a")
    take_steps(page, "a")
    expect(page.locator("#message")).to_contain_text("That was the last image")
    take_steps(page, "d")
    assert list(decided(review).values()) == ["relabel"] * count


def test_more_like_this_selects_from_its_first_image(open_page, review):
    page = open_page(review, "#like=0&kind=all")
    shown_keys(page)
    page.locator("#grid figure").nth(7).click()
    page.locator("#grid figure").nth(3).click(modifiers=["Shift"])
    expect(page.locator("#chosen")).to_have_text("4 selected")
    expect(page.locator("#grid figure").first).to_have_class(re.compile("selected"))


def test_classes_change_in_one_tab_and_no_other_relabels_by_an_old_number(open_page, review, run, tmp_path):
    page, other = open_page(review, "#screen=classes"), open_page(review, "#kind=all")
    shown_keys(other)
    page.locator("tr", has_text="blue").get_by_text("Merge into…").click()
    pick(page, "grey")
    expect(page.locator("#class-list tr")).to_have_count(3)
    page.locator("tr", has_text="grey").get_by_text("Rename…").click()
    page.keyboard.type("dark and dull\n")
    expect(page.locator("#class-list")).to_contain_text("dark and dull")

    press(other, "r")
    pick(other, "green")
    expect(other.locator("#message")).to_contain_text("The classes were changed")
    expect(other.locator("#grid")).to_contain_text("dark and dull")
    assert decided(review) == {}
    press(other, "r")
    pick(other, "yellow")  # No class has that name, so Enter does nothing.
    other.click("text=Add the class “yellow”")
    expect(other.locator("#grid .verdict")).to_have_text(["Now yellow"])

    other.click("text=Finish")
    expect(other.locator(".step")).to_have_count(4)
    other.select_option("[name=flagged]", label="keep what is flagged and undecided")
    succeeds(*shlex.split(other.inner_text("#clean"))[1:])
    assert names_in(tmp_path / "run-clean") == [
        ".rcal-clean",
        "changes.csv",
        "dark and dull",
        "green",
        "red",
        "yellow",
    ]
    other.locator(".step", has_text="grey became dark").get_by_text("Undo").click()
    expect(other.locator(".step")).to_have_count(3)
    assert review.api("about")["classes"] == ["grey", "green", "red", "yellow"]


def test_an_overlap_offers_its_merge(open_page, frozen, tmp_path):
    for number in range(240):
        name = ["red", "crimson", "green", "blue"][number % 4]
        write_file(
            tmp_path / f"photos/{name}/{number}.png", picture(number, COLOURS.get(name, COLOURS["red"]))
        )
    succeeds("run", *frozen, f"data.train={tmp_path / 'photos'}", f"out={tmp_path / 'run'}")
    with reviewing(tmp_path / "run") as review:
        page = open_page(review, "#screen=classes")
        page.click("text=Merge both as red")
        expect(page.locator("#class-list tr", has_text="red")).to_contain_text("120 images")
        expect(page.locator("#overlaps")).to_be_empty()


def test_the_page_opens_on_next_weeks_images_and_only_they_were_embedded(open_page, own_run, photos):
    with reviewing(own_run) as review:
        review.decide("drop", review.cards()[:3])
    succeeds("run", own_run, "data.image_size=20")  # This fills the cache.
    for week in 1, 2:
        for number in range(4):
            write_file(photos / f"red/week {week} {number}.png", picture([7, week, number], COLOURS["red"]))
        assert f"{226 + 4 * week} images from the cache, 4 to embed" in succeeds("run", own_run).output
    with reviewing(own_run) as review:
        keys = shown_keys(open_page(review))
        assert len(keys) == 8 and all("week" in key for key in keys)


def test_the_count_falls_by_the_errors_and_a_drop_comes_back_after_training(open_page, run):
    def left(page):
        return int(re.search(r"about (\d+)", page.inner_text("#progress"))[1])

    with reviewing(run) as review:
        page = open_page(review, "#kind=mislabelled&order=surest")
        keys, before = shown_keys(page), left(page)
        press(page, *["Shift+ArrowRight"] * 9)
        take_steps(page, "d")
        assert before - left(page) == pytest.approx(10, abs=1)
    succeeds("run", run)
    with reviewing(run) as review:
        page = open_page(review, "#screen=finish")
        page.locator(".step", has_text="Dropped 10 images").get_by_text("Undo").click()
        expect(page.locator("#message")).to_contain_text("Undone")
        page.click("nav >> text=Suspects")
        assert set(keys[:10]) <= set(shown_keys(page))


def test_a_class_without_trusted_images_shows_a_note(open_page, review):
    suspects = {card["id"] for card in review.cards()}
    review.decide("drop", [card for card in review.cards(kind="all", label=2) if card["id"] not in suspects])
    page = open_page(review, "#label=2")
    shown_keys(page)
    press(page, "e")
    expect(page.locator("#typical h3 + *").first).to_contain_text("trusts no other image")
