"""A dry run: the steps, memory, disk and traffic that a config needs, counted from its model and dataset."""

import dataclasses

import torch
from torch import Tensor

from rcal_dist.config import Config
from rcal_dist.data.dataset import Dataset
from rcal_dist.distributed.world import alone
from rcal_dist.method import moco
from rcal_dist.models.encoder import Encoder
from rcal_dist.pipeline.checks import check_settings
from rcal_dist.pipeline.plan import stage_graph
from rcal_dist.stages.calibrate import MOMENT_ROWS, samples_per_class

AUDIT_BYTES_A_ROW, TABLE_BYTES_A_ROW = 300, 150


def describe_costs(config: Config, ranks: int) -> str:
    train = Dataset(config.data.train)
    test = Dataset(config.data.test) if config.data.test else None
    check_settings(config, train, test, dataclasses.replace(alone(), size=ranks))
    encoder = Encoder(config.model.name, config.data.image_size)
    encoder.bf16 = config.runtime.precision != "fp32"
    images, classes, dim, counts = len(train), len(train.classes), encoder.dim, train.class_counts
    backbone, head, activations = _bytes(encoder), 4 * classes * dim, _activation_bytes(encoder)

    pre, fine = config.pretrain, config.finetune
    query = backbone + _bytes(moco.projection_head(dim))
    queue = min(pre.queue_size, images)
    exchanged = pre.batch_size * (3 * config.data.image_size**2 // ranks + 4 * moco.PROJECTION_DIM)
    trained = head if fine.freeze_backbone else head + backbone
    fine_activations = (
        0 if fine.freeze_backbone else activations * fine.batch_size // (ranks * fine.accumulation)
    )
    # Weights, gradients, and the optimizer's moments.
    copies = 3 if config.finetune_optimizer == "sgd" else 4
    samples = classes * (config.calibrate.samples_per_class or samples_per_class(images, classes))
    factors = 4 * dim * int(counts.clip(max=dim).sum())

    # Steps, memory a rank, disk at its peak, and bytes that a rank reduces or exchanges in a step.
    needs = {
        "pretrain": (
            pre.epochs * (images // pre.batch_size),
            4 * query + (activations + 12 * queue) * pre.batch_size // ranks,
            2 * (3 * query + 4 * queue * moco.PROJECTION_DIM),
            query + exchanged,
        ),
        "embed": (0, backbone, 2 * images * dim, 0),
        "lof": (0, 12 * dim * int(counts.max()), 4 * images, 0),
        "audit": (0, AUDIT_BYTES_A_ROW * images + 40 * classes**2, TABLE_BYTES_A_ROW * images, 0),
        "calibrate": (0, 32 * dim**2 + 12 * MOMENT_ROWS * dim, 2 * samples * dim + factors, 0),
        "finetune": (
            fine.epochs * (images // fine.batch_size),
            copies * trained + fine_activations,
            2 * copies * trained
            + (2 * images * dim if config.uses("prototypes") and not fine.freeze_backbone else 0),
            trained,
        ),
        "evaluate": (0, backbone + head, 0, 0),
    }
    lines = [
        f"{images:,} images in {classes:,} classes, {config.model.name} ({dim:,} features), {ranks} ranks",
        f"{'stage':<10}{'steps':>12}{'memory a rank':>16}{'peak disk':>14}{'sent a step':>14}",
    ]
    for stage in stage_graph(config):
        steps, memory, disk, sent = needs[stage]
        cells = f"{steps:,}" if steps else "-", _size(memory), _size(disk), _size(sent * (ranks > 1))
        lines.append("{:<10}{:>12}{:>16}{:>14}{:>14}".format(stage, *cells))
    return "\n".join([*lines, "These are estimates. Libraries and workers add about 1 GB a process."])


def _bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _activation_bytes(encoder: Encoder) -> int:
    """What autograd keeps for one more image."""

    def saved(images: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            encoder.train()(torch.zeros(images, 3, encoder.image_size, encoder.image_size))
        return sum(storages.values())

    return saved(3) - saved(2)


def _size(count: int) -> str:
    return "-" if not count else f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
