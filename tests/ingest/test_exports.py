"""What labelling tools and downloaders write. In each, images 0 to 5 are a cat, a dog, a cat, and so on."""

import json
from pathlib import Path

import numpy as np
import pytest

from rcal_dist.data.dataset import DISPUTED, UNANIMOUS, Dataset
from tests.support.commands import refused, succeeds
from tests.support.datasets import contents, skipped
from tests.support.images import picture, write_file

pytestmark = pytest.mark.usefixtures("in_tmp_path")
NAMES, ROWS = ["cat", "dog"], range(6)


def name(n):
    return NAMES[n % 2]


def write_images(pattern="in/data/pet {n}.png", numbers=ROWS):
    for n in numbers:
        write_file(pattern.format(n=n), picture(n))


def packed(*arguments):
    """Each picture's label, in the pictures' order."""
    succeeds("pack", *arguments, out := f"set {len(list(Path().iterdir()))}")
    found = sorted(([picture(n) for n in range(9)].index(data), label) for _, label, data in contents(out))
    return [label for _, label in found]


def answer(*labels, **more):
    return {"result": [{"from_name": "animal", "type": "choices", "value": {"choices": labels}}], **more}


def upload(n):
    return f"/data/upload/3/0123abc{n}-pet_{n}.png"


EXPORTS = {
    "Label Studio": [
        {
            "id": n,
            "data": {"image": upload(n)},
            "annotations": [answer("bird", was_cancelled=True), answer(name(n))],
            "predictions": [answer("fox")],
        }
        for n in ROWS
    ],
    "Label Studio, minimal": [
        {"image": f"/data/local-files/?d=data/pet%20{n}.png", "id": n, "choice": name(n), "annotator": 1}
        for n in ROWS
    ],
    "FiftyOne": {"classes": NAMES, "labels": {f"pet {n}": n % 2 for n in ROWS}},
    "FiftyOne through pandas": {"classes": NAMES, "labels": {f"pet {n}": float(n % 2) for n in ROWS}},
    "FiftyOne with confidences": {
        "classes": None,
        "labels": {f"pet {n}": {"label": name(n), "confidence": 1} for n in ROWS},
    },
    "FiftyOne's samples": {
        "samples": [
            {
                "filepath": f"data/pet {n}.png",
                "tags": [],
                "truth": {"_cls": "Classification", "label": name(n)},
            }
            for n in ROWS
        ]
    },
    "COCO": {
        "images": [{"id": n + 10, "file_name": f"pet {n}.png"} for n in ROWS],
        "categories": [{"id": 0, "name": "pets"}, {"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}],
        "annotations": [{"image_id": n + 10, "category_id": 7 + n % 2} for n in [*ROWS, 0]],
    },
    "Datumaro": {
        "categories": {"label": {"labels": [{"name": each} for each in NAMES]}},
        "items": [{"id": f"pet {n}", "annotations": [{"type": "label", "label_id": n % 2}]} for n in ROWS],
    },
    "CreateML": [{"image": f"pet {n}.png", "annotations": [{"label": name(n)}]} for n in ROWS],
    "a mapping": {f"pet {n}.png": name(n) for n in ROWS},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_json_by_its_file_and_by_its_folder(tool):
    write_images()
    write_file("in/metadata.json", json.dumps({"name": "pets", "info": {}}))
    write_file("in/export.json", json.dumps(EXPORTS[tool]))
    assert packed("in/export.json") == packed("in") == NAMES * 3


def test_a_table_wins_over_the_json_beside_it():
    write_images()
    write_file("in/about.json", json.dumps({"homepage": "https://example.org"}))
    write_file("in/export.json", json.dumps({f"pet {n}.png": "old" for n in ROWS}))
    write_file("in/labels.csv", "\n".join(["id,label", *(f"pet {n},{name(n)}" for n in ROWS)]))
    assert packed("in") == NAMES * 3


def test_cvats_xml():
    write_images(numbers=range(8))
    tags = [f'<tag label="{name(n)}"/>' for n in ROWS] + ["", '<tag label="cat"/><tag label="dog"/>']
    images = "".join(f'<image id="{n}" name="pet {n}.png">{tag}</image>' for n, tag in enumerate(tags))
    write_file("in/annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")
    assert packed("in") == [*NAMES * 3, None]
    assert "several labels" in skipped("set 1").values()


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("a.json", '{"labels": {"pet 0": 9}, "classes": ["cat"]}', "cannot be read as labels"),
        ("a.json", '[{"image": "pet 0.png", ', "cannot be read as labels"),
        ("a.json", "[" * 100_000, "cannot be read as labels"),
        ("a.xml", "<annotations><image", "cannot be read as labels"),
        ("a.jsonl", '{"a":' * 100_000, "line 1"),
        ("a.csv", f"path,label\npet 0.png,{'x' * 100_000}", "100,000 characters"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_named(file, text, message):
    write_images()
    assert message in refused("pack", write_file(f"in/{file}", text), "set")


def test_several_annotators_make_one_image():
    write_images()
    rows = [f"{who},{name(n + (who == 1 and n < 2))},{upload(n)}" for who in (1, 2, 3) for n in ROWS]
    write_file("in/export.csv", "\n".join(["annotator,choice,image", *rows]))
    assert packed("in") == NAMES * 3
    assert np.bincount(Dataset(Path("set 1")).column("agreement"))[[UNANIMOUS, DISPUTED]].tolist() == [4, 2]
    assert (
        "18 rows name 6 images; 2 have differing labels" in succeeds("pack", "in/export.csv", "again").output
    )


@pytest.mark.parametrize("places", [{4: '"Old Mill" pond'}, {1: '"Old Mill pond', 4: 'a log of 12"'}])
def test_between_tabs_a_quotation_mark_is_plain_text(places):
    write_images()
    rows = [f'pet {n}\t"{name(n)}"\t{places.get(n, "meadow, wet")}\t2020' for n in ROWS]
    assert packed(write_file("in/t.csv", "\n".join(["id\tspecies\tplace\tyear", *rows]))) == NAMES * 3


def test_img2datasets_folders_are_no_classes():
    for n in ROWS:
        key = f"{n // 3:05d}/{n // 3:05d}{n % 3:04d}"
        write_file(f"in/{key}.jpg", picture(n))
        write_file(
            f"in/{key}.json", json.dumps({"kind": name(n), "url": "u", "key": key, "status": "success"})
        )
        write_file(f"in/{n // 3:05d}.csv", "key,kind\n" + f"{key},{name(n)}")
    assert "--label-column" in refused("pack", "in", "set")
    assert packed("in", "--label-column=kind") == NAMES * 3


@pytest.mark.parametrize("sidecar", ["{n}.txt", "{n}.cls", "{n}.png.json"])
def test_sidecar_files_label_their_images_and_keep_the_splits_apart(sidecar):
    for n in range(8):
        folder = "in/train" if n < 6 else "in/test"
        write_file(f"{folder}/{n}.png", picture(n))
        write_file(
            f"{folder}/{sidecar.format(n=n)}",
            json.dumps({"label": [name(n)]}) if "json" in sidecar else name(n),
        )
    assert "--split" in refused("pack", "in", "set")
    assert packed("in", "--split=train") == NAMES * 3


def test_class_folders_win_over_captions_and_no_label_is_no_class():
    for n in range(8):
        write_file(f"in/{name(n) if n < 6 else 'No_Label'}/{n}.png", picture(n))
        write_file(f"in/{name(n) if n < 6 else 'No_Label'}/{n}.txt", "a pet")
    assert packed("in") == [*NAMES * 3, None, None]
