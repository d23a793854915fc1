"""The JSON and XML files of labelling tools, as rows with a `path` and a `label`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from rcal_dist.data.classes import normal_form

SEVERAL = "\0several labels"  # In a cell, for an image that has more than one.

Record = dict[str, Any]


def one_label(labels: Iterable[object]) -> object:
    distinct = list(dict.fromkeys(map(str, labels)))
    return SEVERAL if len(distinct) > 1 else "".join(distinct)


def flat_record(record: Record, prefix: str = "") -> Record:
    """Nested fields get dotted names. A list of plain values is taken for labels."""
    flat: Record = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= (
                {prefix + name: one_label(value["choices"])}
                if "choices" in value
                else flat_record(value, f"{prefix}{name}.")
            )
        else:
            flat[prefix + name] = one_label(value) if isinstance(value, list) else value
    return flat


def json_records(text: str) -> list[Record]:
    """Empty for a file of another kind, such as settings."""
    match content := json.loads(text):
        case [{"data": dict(), "annotations": list()}, *_]:
            return [row for task in content for row in _label_studio(task)]
        case [{"image": str(), "annotations": list()}, *_]:  # CreateML, as Roboflow writes it.
            return [_row(each["image"], (box["label"] for box in each["annotations"])) for each in content]
        case [dict(), *_]:
            return list(map(flat_record, content))
        case {"images": list(), "annotations": list(), "categories": list()}:
            return list(_coco(content))
        case {"items": list(), "categories": {"label": {"labels": list(names)}}}:
            return [_datumaro(item, [each["name"] for each in names]) for item in content["items"]]
        case {"labels": dict(labels)}:  # FiftyOne's ImageClassificationDataset.
            return [_row(name, _fiftyone(label, content.get("classes"))) for name, label in labels.items()]
        case {"samples": [{"filepath": str()}, *_] as samples}:
            return list(map(_fiftyone_sample, samples))
        case dict() if all(isinstance(label, str | int | None) for label in content.values()):
            return [{"path": name, "label": label} for name, label in content.items()]
    return []


def xml_records(text: str) -> list[Record]:
    """CVAT for images. A tag labels the whole image; failing that, its shapes do."""
    images = (each for each in ElementTree.fromstring(text).iter("image") if "name" in each.attrib)
    return [
        _row(
            image.get("name"),
            (each.get("label") for each in image.findall("tag") or image.findall("*[@label]")),
        )
        | ({"split": image.get("subset")} if image.get("subset") else {})
        for image in images
    ]


def _row(path: object, labels: Iterable[object]) -> Record:
    return {"path": path, "label": one_label(labels)}


def _label_studio(task: Record) -> Iterator[Record]:
    """A row for each person, and a column for each question. A model's `predictions` are no labels."""
    data = {f"data.{name}": value for name, value in task["data"].items() if isinstance(value, str)}
    for annotation in [each for each in task["annotations"] if not each.get("was_cancelled")] or [{}]:
        answers = {
            result.get("from_name", "label"): one_label(result["value"]["choices"])
            for result in annotation.get("result", [])
            if "choices" in result.get("value", {})
        }
        yield data | answers


def _coco(content: Record) -> Iterator[Record]:
    names, labels = {each["id"]: each["name"] for each in content["categories"]}, defaultdict(list)
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].append(names[annotation["category_id"]])
    return (_row(image["file_name"], labels[image["id"]]) for image in content["images"])


def _datumaro(item: Record, names: list[str]) -> Record:
    labels = (
        names[each["label_id"]] for each in item.get("annotations", []) if each.get("label_id") is not None
    )
    return _row(item.get("image", {}).get("path") or item["id"], labels)


def _fiftyone(label: Any, classes: list[str] | None) -> list[object]:
    """Each is a name or a place in `classes`, alone or with its confidence."""
    labels = (
        each["label"] if isinstance(each, dict) else each
        for each in (label if isinstance(label, list) else [label])
    )
    texts = [normal_form(str(each)) for each in labels if each is not None and each == each]  # Not NaN.
    return [
        classes[int(text)]
        if classes and text.isdecimal() and (text not in classes or isinstance(label, int))
        else text
        for text in texts
    ]


def _fiftyone_sample(sample: Record) -> Record:
    labels = {
        name: field.get("label")
        for name, field in sample.items()
        if isinstance(field, dict) and field.get("_cls") == "Classification"
    }
    splits = [tag for tag in sample.get("tags") or [] if tag in ("train", "val", "validation", "test")]
    return {"path": sample["filepath"], **labels} | ({"split": splits[0]} if splits else {})
