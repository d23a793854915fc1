"""Whether a stage embeds in int8. Its folder keeps the choice, and later images are embedded alike."""

from pathlib import Path

from rcal_dist.distributed import hardware
from rcal_dist.job.job import Job
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import EMBEDDINGS_FILE, INT8_FILE


def choose_arithmetic(job: Job, folder: Path, harmless: bool) -> None:
    """For a frozen model, unless the stage has begun. Only a `harmless` int8 is taken unasked."""
    runtime, world = job.config.runtime, job.world
    slow = not (hardware.has_matrix_units() or hardware.uses_apples_gpu(runtime))
    chosen = runtime.precision == "int8" or (runtime.precision == "auto" and slow and harmless)

    def mark() -> None:
        if chosen and world.device.type == "cpu" and not (folder / EMBEDDINGS_FILE).exists():
            atomic.write_text(folder / INT8_FILE, "")

    world.on_main(mark)


def is_int8(folder: Path) -> bool:
    return (folder / INT8_FILE).exists()
