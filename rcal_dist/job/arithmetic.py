"""Whether a stage embeds in int8. Its folder keeps the choice, and later images are embedded alike."""

from pathlib import Path

from rcal_dist.config.schema import Runtime
from rcal_dist.distributed import hardware
from rcal_dist.distributed.world import World
from rcal_dist.job.job import Job
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import EMBEDDINGS_FILE, INT8_FILE


def takes_int8(runtime: Runtime, world: World, harmless: bool) -> bool:
    """For a frozen model. Only a `harmless` int8 is taken unasked."""
    slow = not (hardware.has_matrix_units() or hardware.uses_apples_gpu(runtime))
    chosen = runtime.precision == "int8" or (runtime.precision == "auto" and slow and harmless)
    return chosen and world.device.type == "cpu"


def choose_arithmetic(job: Job, folder: Path, harmless: bool) -> None:
    """Unless the stage has begun."""

    def mark() -> None:
        if takes_int8(job.config.runtime, job.world, harmless) and not (folder / EMBEDDINGS_FILE).exists():
            atomic.write_text(folder / INT8_FILE, "")

    job.world.on_main(mark)


def is_int8(folder: Path) -> bool:
    return (folder / INT8_FILE).exists()
