import shutil

import numpy as np
import pytest

from tests.support.commands import succeeds
from tests.support.images import COLOURS, picture, write_file

JUNK = (230, 230, 20)


@pytest.fixture(scope="session")
def scraped_run(frozen, tmp_path_factory):
    """A file's name starts with its true colour, and a fifth are misfiled.

    12 yellow images lie under `grey`, and one image has a copy under another label.
    """
    root, random = tmp_path_factory.mktemp("scraped"), np.random.default_rng(0)
    for label, ((name, colour), count) in enumerate(zip(COLOURS.items(), (90, 60, 40, 30), strict=True)):
        for number in range(count):
            folder = random.choice([other for other in COLOURS if other != name]) if number % 5 == 4 else name
            write_file(root / "photos" / folder / f"{name}-{number}.png", picture([label, number], colour))
    for number in range(12):
        write_file(root / f"photos/grey/junk-{number}.png", picture([9, number], JUNK))
    shutil.copy(root / "photos/red/red-0.png", root / "photos/blue/red-copy.png")
    succeeds("run", *frozen, "model.name=resnet10t", f"data.train={root / 'photos'}", f"out={root / 'run'}")
    return root / "run"


@pytest.fixture(scope="session")
def named_run(scraped_run, text_model, tmp_path_factory):
    """The same with the class names read. The model calls the yellow images "soup"."""
    out = shutil.copytree(scraped_run, tmp_path_factory.mktemp("named") / "run")
    succeeds("run", out, "text.enabled=true", text_model)
    return out


@pytest.fixture
def run(scraped_run, tmp_path):
    return shutil.copytree(scraped_run, tmp_path / "run")


@pytest.fixture
def photos(scraped_run, tmp_path):
    return shutil.copytree(scraped_run.parent / "photos", tmp_path / "photos")


@pytest.fixture
def own_run(run, photos):
    """A run whose source the test may change."""
    succeeds("run", run, f"data.train={photos}")
    return run


@pytest.fixture
def open_page(browser):
    """The test fails if a page asks for anything beyond its server, or a script raises."""
    faults, context = [], browser.new_context()

    def opened(review, place=""):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on(
            "request",
            lambda request: request.url.startswith((review.root, "data:")) or faults.append(request),
        )
        page.goto(review.url + place)
        return page

    yield opened
    context.close()
    assert not faults


def true_class(card):
    return card["key"].split("/")[-1].split("-")[0]
