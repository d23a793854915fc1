"""A frozen encoder in ONNX Runtime, with its matrix products in 8-bit integers."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcal_dist.errors import UserError

PROVEN = ("google/siglip2-base-patch16-224",)  # Image-text models whose audit is as good in int8.
LEAST_COSINE = 0.95  # Of another model's first batch to fp32. DINOv2 has 0.99.
REMEDY = "Set runtime.precision=auto."


class Int8Encoder:
    """It takes one image at a time, or an image's scales would depend on its batch."""

    def __init__(self, encoder: nn.Module, name: str, size: int, threads: int) -> None:
        import onnxruntime  # Slow to import.

        self.name, self.unchecked = name, None if name in PROVEN else encoder
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            _quantize(_exported(encoder, name, size), path := Path(folder, "int8.onnx"))
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __call__(self, images: Tensor) -> Tensor:
        images = images.cpu().contiguous()
        outputs = [self.session.run(None, {"images": image.numpy()})[0] for image in images.split(1)]
        features = torch.from_numpy(np.concatenate(outputs))
        if self.unchecked:
            cosine = float(torch.cosine_similarity(features, self.unchecked(images).detach()).mean())
            if cosine < LEAST_COSINE:
                raise UserError(
                    f"{self.name} is too inexact in int8: its embeddings have a cosine of {cosine:.2f} to "
                    f"the true ones. {REMEDY}"
                )
            self.unchecked = None
        return features


def _exported(encoder: nn.Module, name: str, size: int) -> Any:
    for library in "torch.onnx", "onnxscript":
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with _tokens_scaled(encoder):
            image = torch.zeros(1, 3, size, size)
            program = torch.onnx.export(encoder, (image,), input_names=["images"], verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"{name} cannot run in int8. {REMEDY} The cause: {error}") from None
    assert program
    return program.model_proto


def _quantize(model: Any, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    del model.graph.value_info[:]  # The quantizer changes some shapes, and would stumble over these.
    logging.root.addFilter(quiet := lambda record: False)
    try:
        # Weights of seven bits: with eight, AVX2 overflows, and CPUs would disagree.
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.root.removeFilter(quiet)


@contextmanager
def _tokens_scaled(encoder: nn.Module) -> Iterator[None]:
    """Each token gets a scale of its own, in the layer that ends an MLP.

    A few tokens have huge activations there (Sun et al., 2024), and on their scale the rest would round to 0.
    """
    layers = [m for m in encoder.modules() if type(m) is nn.Linear and m.in_features > m.out_features]
    for layer in layers:
        vars(layer)["forward"] = partial(_scaled_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _scaled_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)
    product = F.linear(x * scale.reciprocal(), layer.weight) * scale
    return product if layer.bias is None else product + layer.bias
