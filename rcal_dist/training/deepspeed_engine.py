"""Steps on the DeepSpeed engine, with gradient accumulation and ZeRO stages 0 to 2."""

import contextlib
import io
import json
import logging
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from rcal_dist.config.schema import Finetune
from rcal_dist.data.loading.prefetch import Batch
from rcal_dist.distributed.world import World
from rcal_dist.errors import UserError
from rcal_dist.training.engine import Engine
from rcal_dist.training.optimizer import follow_parameters
from rcal_dist.training.task import Metrics, Task

BUCKET_ELEMENTS = 25_000_000

# DeepSpeed keys that rcal's own settings decide.
RESERVED = {
    "train_batch_size": "finetune.batch_size",
    "train_micro_batch_size_per_gpu": "finetune.batch_size",
    "gradient_accumulation_steps": "finetune.accumulation",
    "optimizer": "finetune.optimizer",
    "scheduler": "finetune.milestones",
    **dict.fromkeys(["fp16", "bf16", "bfloat16", "amp", "torch_autocast"], "runtime.precision"),
}


class DeepSpeedEngine(Engine):
    wrapped: Any

    def __init__(
        self, task: Task, optimizer: torch.optim.Optimizer, world: World, settings: Finetune
    ) -> None:
        self.deepspeed = import_deepspeed(world.device)
        self.config, self.passes = deepspeed_config(settings), settings.accumulation
        self.partitioned = is_partitioned(settings)
        super().__init__(task, optimizer, world)

    def close(self) -> None:
        self.wrapped.destroy()
        # A single rank's process groups end with the job. This makes DeepSpeed forget the one it cached.
        if torch.distributed.get_world_size() == 1:
            self.deepspeed.comm.destroy_process_group(self.wrapped.data_parallel_group)
        super().close()

    def _wrap(self, task: nn.Module, world: World) -> nn.Module:
        os.environ.setdefault("LOCAL_RANK", "0")
        engine = self.deepspeed.initialize(model=task, optimizer=self.optimizer, config=self.config)[0]
        # On one rank without ZeRO, the all-reduce would only copy the gradients.
        engine.enable_backward_allreduce = world.size > 1 or self.partitioned
        follow_parameters(self.optimizer)  # `offload_optimizer` has moved them to the host.
        return engine

    def _update(self, batch: Batch | None) -> Metrics:
        totals: Metrics = {}
        for index in range(self.passes):
            rows = batch and {name: tensor.chunk(self.passes)[index] for name, tensor in batch.items()}
            metrics = self.wrapped(rows)
            totals = {
                name: value.detach() / self.passes + totals.get(name, 0) for name, value in metrics.items()
            }
            self.wrapped.backward(metrics["loss"])
            self.wrapped.step()
        return totals

    def _get(self, parameter: Tensor, key: str) -> Tensor:
        if self.partitioned:
            return self.deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        return super()._get(parameter, key)

    def _set(self, parameter: Tensor, key: str, value: Tensor) -> None:
        if self.partitioned:
            self.deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)
        else:
            super()._set(parameter, key, value)


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # ZeRO calls this in every step, and some releases of torch warn of it.
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor` is deprecated")
    # On the CPU, DeepSpeed would spend a minute compiling a shared-memory op. There is no public switch.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    return deepspeed


def deepspeed_config(settings: Finetune) -> dict[str, Any]:
    """rcal's config, overlaid with the user's file. The encoder autocasts, so DeepSpeed sees only fp32."""
    own = read_user_config(settings)
    zero = {"stage": settings.zero_stage, "reduce_bucket_size": BUCKET_ELEMENTS}
    return {
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # It would wait for the device twice a step.
        **own,
        "zero_optimization": zero | own.get("zero_optimization", {}),
        "train_batch_size": settings.batch_size,
        "gradient_accumulation_steps": settings.accumulation,
    }


def is_partitioned(settings: Finetune) -> bool:
    return deepspeed_config(settings)["zero_optimization"]["stage"] > 0


def check_user_config(settings: Finetune, device: torch.device) -> None:
    """Have DeepSpeed read the user's file now, and not after days of pretraining."""
    if settings.deepspeed_config:
        config = deepspeed_config(settings)
        try:
            import_deepspeed(device).DeepSpeedConfig(config)
        except (ValueError, AssertionError, TypeError) as error:
            raise UserError(f"DeepSpeed refuses {settings.deepspeed_config}: {error}") from None


def read_user_config(settings: Finetune) -> dict[str, Any]:
    path = settings.deepspeed_config
    if path is None:
        return {}
    try:
        own = json.loads(path.read_bytes(), object_hook=lambda d: {k: v for k, v in d.items() if v != "auto"})
        stage = own.get("zero_optimization", {}).get("stage", 0)
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"finetune.deepspeed_config: {path} is not a readable JSON object: {error}") from None
    for key, setting in RESERVED.items():
        if key in own and own.pop(key) not in ({}, {"enabled": False}):
            raise UserError(f"{path} sets {key}. Remove it there, and use the setting {setting}.")
    if stage not in (0, 1, 2):
        raise UserError(f"{path} asks for ZeRO stage {stage}. rcal supports stages 0 to 2.")
    return own
