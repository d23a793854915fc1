"""Read what a run has left in its folder."""

import csv
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import rcal_dist
from rcal_dist.storage.layout import read_json


def logged(run, stage, name="loss"):
    """Step → value. Of a step that was repeated after a resume, the last."""
    path = run / "metrics.jsonl"
    records = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else []
    return {record["step"]: record[name] for record in records if record["stage"] == stage and name in record}


def scores(run):
    return json.loads((run / "evaluate" / "metrics.json").read_text())


def model_bytes(run):
    return (run / "model" / "model.safetensors").read_bytes()


def assert_close_weights(run, other, tolerance, file="model/model.safetensors"):
    """The outlier head reaches 100, where float32 steps by 1e-5, so its tolerance is relative too."""
    ours, theirs = load_file(run / file), load_file(other / file)
    assert ours.keys() == theirs.keys()
    for name in ours:
        relative = tolerance / 10 if name.startswith("outlier.") else 0
        torch.testing.assert_close({name: ours[name]}, {name: theirs[name]}, atol=tolerance, rtol=relative)


def read_rows(table):
    with table.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def uncalibrated(run):
    """The model with its logits as training left them."""
    model, measured = rcal_dist.load_model(run), read_json(Path(run, "head/reliability.json"))
    model.head.scale(1 / measured.get("logit_scale", 1))
    return model
