"""A frozen encoder in ONNX Runtime, with its matrix products in 8-bit integers. For CPUs that lack bf16."""

import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from rcal_dist.errors import UserError

LEAST_COSINE = 0.95  # To fp32, on the first batch. DINOv2 has 0.99, and SigLIP 0.7.


class Int8Encoder:
    """It takes one image at a time, or an image's scales would depend on its batch."""

    def __init__(self, encoder: nn.Module, name: str, size: int, threads: int) -> None:
        import onnxruntime  # Slow to import.
        from onnxruntime.quantization import quantize_dynamic

        self.unchecked: nn.Module | None = encoder
        self.name = name
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            try:
                program = torch.onnx.export(
                    encoder, (torch.zeros(1, 3, size, size),), input_names=["images"], verbose=False
                )
            except torch.onnx.OnnxExporterError as error:
                raise UserError(
                    f"{name} cannot run in int8. Set runtime.precision=auto. The cause: {error}"
                ) from None
            assert program
            graph, path = program.model_proto, Path(folder, "int8.onnx")
            del graph.graph.value_info[:]  # The quantizer changes some shapes, and would stumble over these.
            logging.root.addFilter(quiet := lambda record: False)
            try:
                # Weights of seven bits: with eight, AVX2 overflows, and CPUs would disagree.
                quantize_dynamic(graph, path, ["MatMul"], per_channel=True, reduce_range=True)
            finally:
                logging.root.removeFilter(quiet)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 3
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __call__(self, images: Tensor) -> Tensor:
        outputs = (
            self.session.run(None, {"images": image.contiguous().numpy()})[0] for image in images.split(1)
        )
        features = torch.from_numpy(np.concatenate(list(outputs)))
        if self.unchecked:
            cosine = float(torch.cosine_similarity(features, self.unchecked(images).detach()).mean())
            if cosine < LEAST_COSINE:
                raise UserError(
                    f"{self.name} is too inexact in int8: its embeddings have a cosine of {cosine:.2f} to "
                    "the true ones. Set runtime.precision=auto."
                )
            self.unchecked = None
        return features
