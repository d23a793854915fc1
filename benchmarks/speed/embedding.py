"""Embedding from shards with `quickstart`'s backbone, beside plain timm and plain ONNX Runtime.

    python -m benchmarks.speed.embedding DATASET [--images N]

All read the same images with one decoding thread and the same cores. Building a model is not timed.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torchvision import transforms

from benchmarks.runs import print_table
from rcal_dist.config import load_config
from rcal_dist.data.loading.prefetch import inference_batches
from rcal_dist.distributed import hardware, process
from rcal_dist.distributed.world import join
from rcal_dist.job.embedding import backbone_embedder, running
from rcal_dist.job.inference import outputs
from rcal_dist.job.job import Job

BATCH, ROUNDS = 32, 2
Work = Callable[[], object]


def peers(job: Job, count: int, folder: Path) -> Iterator[tuple[str, Work]]:
    size = job.config.data.image_size
    model = timm.create_model(job.config.model.name, pretrained=True, num_classes=0, img_size=size).eval()
    prepare = transforms.Compose(
        [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    )

    @torch.no_grad()
    def embed(forward: Callable[[torch.Tensor], object]) -> None:
        for ids in torch.arange(count).split(BATCH):
            forward(
                torch.stack(
                    [prepare(Image.open(io.BytesIO(job.reader.read(i))).convert("RGB")) for i in ids.tolist()]
                )
            )

    yield "timm, fp32", partial(embed, model)
    if hardware.has_bf16(job.world.device):
        yield (
            "timm, bf16",
            partial(embed, torch.autocast("cpu", torch.bfloat16)(lambda images: model(images))),
        )
    graph = torch.onnx.export(
        model,
        (torch.zeros(2, 3, size, size),),
        input_names=["x"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    ).model_proto
    (folder / "fp32").write_bytes(graph.SerializeToString())
    del graph.graph.value_info[:]
    quantize_dynamic(graph, folder / "int8", ["MatMul"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for kind in "fp32", "int8":
        session = onnxruntime.InferenceSession(folder / kind, options)
        yield (
            f"ONNX Runtime, {kind}",
            partial(embed, lambda images, run=session.run: run(None, {"x": images.numpy()})),
        )


def main(dataset: Path, images: int) -> None:
    process.keep_freed_memory()
    config = load_config("quickstart", [f"data.train={dataset}", "runtime.device=cpu"])
    with join(config.runtime) as world, tempfile.TemporaryDirectory() as folder:
        job = Job(config, world, logs=False)
        embedder = backbone_embedder(job)
        batches = inference_batches(range(images), embedder.view.size, world)

        def embed(model: Callable[[torch.Tensor], torch.Tensor]) -> None:
            with outputs(job, model, embedder.view, job.reader, batches) as found:
                list(found)

        with (
            running(job, embedder) as usual,
            running(job, embedder._replace(int8=True, encoder=backbone_embedder(job).encoder)) as int8,
        ):
            works = dict(peers(job, images, Path(folder))) | {
                "rcal": partial(embed, usual),
                "rcal, int8": partial(embed, int8),
            }
            seconds = dict.fromkeys(works, np.inf)
            for name, work in [*works.items()] * ROUNDS:
                started = time.perf_counter()
                work()
                seconds[name] = min(seconds[name], time.perf_counter() - started)
    rows = (
        [name, f"{images / each:.1f}", f"{seconds['timm, fp32'] / each:.2f}×"]
        for name, each in seconds.items()
    )
    print_table(["", "Images a second", "Against timm in fp32"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--images", type=int, default=128)
    main(**vars(parser.parse_args()))
