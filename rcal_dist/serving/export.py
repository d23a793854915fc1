"""`rcal export`: a run's model as safetensors, for timm, as ONNX and for MLflow."""

import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from rcal_dist import atomic
from rcal_dist.data.transforms.central import INTERPOLATION
from rcal_dist.errors import UserError
from rcal_dist.models import small
from rcal_dist.models.classifier import MODEL_FILE
from rcal_dist.serving import pyfunc
from rcal_dist.serving.model import Model, model_file
from rcal_dist.tensor_file import save_tensors

Format = Literal["safetensors", "timm", "onnx", "mlflow"]

FORMAT_VERSION = 1
ABOUT_FILE = "model.json"


def export(run: Path, out: Path | None, formats: Collection[Format]) -> Iterator[str]:
    """Without `formats`, all that the backbone allows. Yields a line for each as it is written."""
    source = model_file(run)
    model, out = Model.load(source), out or (run if run.is_dir() else run.parent) / "export"
    own_backbone = model.encoder.name in small.BACKBONES
    if own_backbone and "timm" in formats:
        raise UserError(f"timm has no {model.encoder.name}. Export another format, or train a timm backbone.")
    if out.exists() and not (out / ABOUT_FILE).exists() and any(out.iterdir()):
        raise UserError(f"{out} is neither empty nor an earlier export. Choose another --out.")

    atomic.write_json(out / ABOUT_FILE, _about(model))
    if not formats or "safetensors" in formats:
        with atomic.replacing(out / MODEL_FILE) as temporary:
            shutil.copyfile(source, temporary)
        yield f"safetensors: {out / MODEL_FILE}"
    if not formats and own_backbone:
        yield f"timm: left out, because timm has no {model.encoder.name}"
    elif not formats or "timm" in formats:
        _for_timm(model, out / "timm")
        yield f"timm: local-dir:{out / 'timm'}"
    if not formats or "onnx" in formats:
        _as_onnx(model, out / "model.onnx")
        yield f"ONNX: {out / 'model.onnx'}"
    if not formats or "mlflow" in formats:
        with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
            pyfunc.save(source, model, Path(scratch, "new"))
            if (out / "mlflow").exists():
                (out / "mlflow").rename(Path(scratch, "old"))
            Path(scratch, "new").rename(out / "mlflow")
        yield f"MLflow: {out / 'mlflow'}"


def _about(model: Model) -> dict[str, Any]:
    encoder = model.encoder
    return {
        "format_version": FORMAT_VERSION,
        "backbone": encoder.name,
        "image_size": encoder.image_size,
        "crop_fraction": model.crop_fraction,
        "interpolation": INTERPOLATION,
        "mean": [round(value, 6) for value in encoder.mean.flatten().tolist()],
        "std": [round(value, 6) for value in encoder.std.flatten().tolist()],
        "classes": model.classes,
    }


def _for_timm(model: Model, folder: Path) -> None:
    """The backbone alone: the head reads unit-length features, which timm's heads do not make."""
    backbone: Any = model.encoder.backbone
    about, size, original = _about(model), model.encoder.image_size, backbone.pretrained_cfg
    preprocessing = {name: about[name] for name in ("mean", "std", "interpolation")}
    config = {
        "architecture": original["architecture"],
        "num_classes": 0,
        "model_args": {"img_size": size} if original.get("fixed_input_size") else {},
        "pretrained_cfg": {
            **{name: original[name] for name in ("first_conv", "classifier") if name in original},
            **preprocessing,
            "input_size": [3, size, size],
            "crop_pct": model.crop_fraction,
        },
    }
    save_tensors(folder / MODEL_FILE, backbone.state_dict(), backbone=model.encoder.name)
    atomic.write_json(folder / "config.json", config)


def _as_onnx(model: Model, path: Path) -> None:
    size = model.encoder.image_size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter's notes on torch's own internals.
        program = torch.onnx.export(
            model,
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program
    program.model.metadata_props["rcal"] = json.dumps(_about(model))
    with atomic.replacing(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
