"""`rcal export`: a run's model as safetensors, for timm, as ONNX and for MLflow."""

import contextlib
import json
import logging
import shutil
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from rcal_dist.data.transforms.central import INTERPOLATION
from rcal_dist.errors import UserError
from rcal_dist.serving import pyfunc
from rcal_dist.serving.model import Model, model_file
from rcal_dist.storage import atomic, migrate
from rcal_dist.storage.layout import MODEL_FILE
from rcal_dist.storage.ledger import OwnedFolder, file_digest

Format = Literal["safetensors", "timm", "onnx", "mlflow"]

FORMAT_VERSION = 1
TIMM_MODES = {"crop": "center", "squash": "squash"}
ABOUT_FILE = "model.json"
PLACES = {"safetensors": MODEL_FILE, "timm": "timm", "onnx": "model.onnx", "mlflow": "mlflow"}
TITLES = {"safetensors": "safetensors: ", "timm": "timm: local-dir:", "onnx": "ONNX: ", "mlflow": "MLflow: "}


def export(run: Path, out: Path | None, formats: Collection[Format]) -> Iterator[str]:
    """Without `formats`, all that the backbone allows. Yields a line for each. A folder holds one model."""
    source = model_file(run)
    model, out = Model.load(source), out or (run if run.is_dir() else run.parent) / "export"
    about = _about(model) | {"digest": file_digest(source)}
    of_timm = model.encoder.library == "timm"
    if not of_timm and "timm" in formats:
        raise UserError(f"timm has no {model.encoder.name}. Export another format, or train a timm backbone.")
    chosen = [name for name in PLACES if name in (formats or PLACES) and (name != "timm" or of_timm)]
    folder, earlier = _open(out)
    replaced = {ABOUT_FILE, *(PLACES[name] for name in (chosen if earlier == about["digest"] else PLACES))}
    outdated = [name for name in folder.digests() if name.partition("/")[0] in replaced]
    folder.require(outdated, "Move it, or choose another --out.")

    with folder.scratch() as new:
        atomic.write_json(new / ABOUT_FILE, about)
        if "safetensors" in chosen:
            shutil.copyfile(source, new / MODEL_FILE)
        if "timm" in chosen:
            _for_timm(model, new / PLACES["timm"])
        if "onnx" in chosen:
            _as_onnx(model, new / PLACES["onnx"])
        if "mlflow" in chosen:
            pyfunc.save(source, model, new / PLACES["mlflow"])
        written = folder.take(new)
    folder.remove(
        name for name in outdated if name not in written and (out / name).resolve() != source.resolve()
    )
    if not formats and "timm" not in chosen:
        yield f"timm: left out, because timm has no {model.encoder.name}"
    yield from (f"{TITLES[name]}{out / PLACES[name]}" for name in chosen)


def _open(out: Path) -> tuple[OwnedFolder, str | None]:
    """The folder, and the digest of the model that it holds."""
    folder, about = OwnedFolder(out), {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        about = dict(json.loads((out / ABOUT_FILE).read_bytes()))
    migrate.adopt_export(out, about)
    if out.exists() and ABOUT_FILE not in folder.digests() and any(out.glob("[!.]*")):
        raise UserError(f"{out} is neither empty nor an earlier export. Choose another --out.")
    weights = out / MODEL_FILE
    return folder, about.get("digest") or (file_digest(weights) if weights.is_file() else None)


def _about(model: Model) -> dict[str, Any]:
    encoder = model.encoder
    return {
        "format_version": FORMAT_VERSION,
        "backbone": encoder.name,
        "image_size": encoder.image_size,
        "crop_fraction": model.crop_fraction,
        "fit": model.fit,
        "reject_above": model.reject_above,
        "interpolation": INTERPOLATION,
        "mean": [round(value, 6) for value in encoder.mean.flatten().tolist()],
        "std": [round(value, 6) for value in encoder.std.flatten().tolist()],
        "classes": model.classes,
    }


def _for_timm(model: Model, folder: Path) -> None:
    """The backbone alone: the head reads unit-length features, which timm's heads do not make."""
    backbone: Any = model.encoder.backbone
    about, size, original = _about(model), model.encoder.image_size, backbone.pretrained_cfg
    arguments = model.encoder.description["timm"]
    preprocessing = {name: about[name] for name in ("mean", "std", "interpolation")}
    config = {
        "architecture": original["architecture"],
        "num_classes": 0,
        "model_args": {k: v for k, v in arguments.items() if k not in ("model_name", "num_classes")},
        "pretrained_cfg": {
            **{name: original[name] for name in ("first_conv", "classifier") if name in original},
            **preprocessing,
            "input_size": [3, size, size],
            "crop_pct": model.crop_fraction,
            "crop_mode": TIMM_MODES[model.fit],
        },
    }
    model.encoder.save_backbone(folder / MODEL_FILE)
    atomic.write_json(folder / "config.json", config)


class _WithOutlierProbability(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.encoder, self.head, self.outlier = model.encoder, model.head, model.outlier

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.outlier
        features = self.encoder(images)
        return self.head(features), self.outlier(features)


def _as_onnx(model: Model, path: Path) -> None:
    if model.encoder.is_random:
        raise UserError(
            f"{model.encoder.name} draws random numbers, which ONNX cannot repeat. Use another --format."
        )
    size = model.encoder.image_size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter's notes on torch's own internals.
        program = torch.onnx.export(
            _WithOutlierProbability(model).eval() if model.outlier else model,
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["logits", "outlier_probability"] if model.outlier else ["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program
    program.model.metadata_props["rcal"] = json.dumps(_about(model))
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    path.write_bytes(program.model_proto.SerializeToString())
