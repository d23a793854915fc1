"""Small generated images in long-tailed classes, as WebDataset shards."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.generated import long_tailed
from rcal_dist.ingest.derive import add_noise

CLASSES, IMBALANCE, NOISE = 1000, 30, 0.2
SIDE, PATTERN, SHARD_IMAGES = 16, 4, 5000


def write_shards(folder: Path, images: int) -> str:
    """Each class is a pattern of colours, under noise. Returns the shards' names, in braces. It resumes."""
    random = np.random.default_rng(0)
    truth = random.permutation(np.repeat(np.arange(CLASSES), long_tailed(images, CLASSES, IMBALANCE)))
    labels = add_noise(truth, CLASSES, NOISE, "prior", random)
    patterns = random.normal(128, 50, (CLASSES, PATTERN, PATTERN, 3))
    folder.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(range(0, len(truth), SHARD_IMAGES)):
        if (path := folder / f"{number:05d}.tar").exists():
            continue
        own, noise = patterns[truth[start : start + SHARD_IMAGES]], np.random.default_rng(number).normal
        pixels = (own + noise(0, 25, own.shape)).repeat(SIDE // PATTERN, 1).repeat(SIDE // PATTERN, 2)
        with tarfile.open(path.with_suffix(".tmp"), "w", format=tarfile.USTAR_FORMAT) as shard:
            for row, image in enumerate(pixels.clip(0, 255).astype(np.uint8), start):
                Image.fromarray(image).save(jpeg := io.BytesIO(), "jpeg", quality=90)
                for suffix, data in ("jpg", jpeg.getvalue()), ("cls", b"%d" % labels[row]):
                    member = tarfile.TarInfo(f"{row:08d}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))
        path.with_suffix(".tmp").rename(path)
    return f"{{00000..{number:05d}}}.tar"
