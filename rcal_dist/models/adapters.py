"""Low-rank adapters (LoRA, Hu et al., 2022), through peft, merged into the weights after training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from rcal_dist.errors import import_extra
from rcal_dist.models.encoder import Encoder


@contextmanager
def adapted(encoder: Encoder, rank: int) -> Iterator[None]:
    """Within the block, adapters are the backbone's only trainable weights. Rank 0 adds none."""
    if not rank:
        yield
        return
    peft = import_extra("peft", "adapters")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=_layers_in_use(encoder))
    tuner = peft.LoraModel(encoder.backbone, config, "default")
    yield
    tuner.merge_and_unload()


def _layers_in_use(encoder: Encoder) -> list[str]:
    """Found by a pass, because some networks read a layer's weight without calling the layer."""
    called: set[nn.Module] = set()
    size = encoder.image_size
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)),
        torch.no_grad(),
    ):
        encoder.eval()(encoder.mean.new_zeros(1, 3, size, size))
    return [
        name
        for name, module in encoder.backbone.named_modules()
        if module in called
        and (isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1))
    ]
