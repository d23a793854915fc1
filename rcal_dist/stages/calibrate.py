"""Steps 3 to 6: outliers out, a Gaussian for each class, calibration, sampling. Ranks split the classes."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rcal_dist import atomic
from rcal_dist.config.schema import Calibrate
from rcal_dist.console import warn
from rcal_dist.data.rows import create_rows, open_rows, take_rows, write_rows
from rcal_dist.method import calibration
from rcal_dist.method.lof import inliers, local_outlier_factor
from rcal_dist.method.moments import Moments
from rcal_dist.method.neighbors import has_gpu_search
from rcal_dist.runtime.sharing import Share
from rcal_dist.runtime.world import World
from rcal_dist.stages.embed import stored_embeddings
from rcal_dist.stages.job import Job
from rcal_dist.tensor_file import load_tensors, save_tensors

SAMPLES_FILE, STATISTICS_FILE, BLENDS_FILE = "samples.npy", "statistics.safetensors", "calibration.json"
FEWEST_SAMPLES, MOST_SAMPLES = 512, 4096
MOMENT_ROWS = 8192
FACTORS_HELD = 8


def inputs(job: Job) -> dict[str, Any]:
    return {"labels": job.train.fingerprint, "seed": job.config.seed, **job.config.calibrate.model_dump()}


def run(job: Job, folder: Path) -> None:
    config = job.config
    calibrate(
        stored_embeddings(job),
        job.train.labels,
        job.train.classes,
        config.calibrate,
        config.seed,
        folder,
        job.world,
    )


def calibrate(
    embeddings: NDArray[np.float16],
    labels: NDArray[np.integer],
    classes: list[str],
    settings: Calibrate,
    seed: int,
    folder: Path,
    world: World,
) -> None:
    """A rank holds one class at a time. Factors wait on disk, and only means and samples are kept."""
    if world.device.type == "cuda" and not has_gpu_search():
        warn("This FAISS has no GPU support, so neighbours are searched on the CPU. Install faiss-gpu.")
    counts, dim, scratch = (
        np.bincount(labels, minlength=len(classes)),
        embeddings.shape[1],
        folder / "scratch",
    )
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])

    for label in Share("calibrate: fit", counts.tolist(), scratch / "fitted", world):
        fitted = _fit(embeddings, members[label], settings, world.device)
        save_tensors(scratch / f"{label}.factor", {"factor": fitted.pop("factor")})
        save_tensors(scratch / f"{label}.summary", fitted)

    means, lof = torch.zeros(len(classes), dim, dtype=torch.float64), torch.zeros(len(labels))
    for label in np.flatnonzero(counts)[world.rank :: world.size]:
        summary = load_tensors(scratch / f"{label}.summary")[0]
        means[label], lof[members[label]] = summary["mean"], summary["lof"]
    means, lof = world.total(means), world.total(lof)
    blends = calibration.calibrate(
        means.numpy(), counts, settings.q, settings.gamma, settings.alpha / dim, settings.weighting
    )

    @functools.lru_cache(FACTORS_HELD)
    def factor_of(label: int) -> Tensor:
        return load_tensors(scratch / f"{label}.factor")[0]["factor"].to(world.device)

    each = settings.samples_per_class or samples_per_class(len(labels), len(classes))
    world.on_leader(lambda: create_rows(folder / SAMPLES_FILE, len(classes) * each, dim))
    centres = means.to(world.device, torch.float32)
    for label in Share("calibrate: sample", (each * (counts > 0)).tolist(), scratch / "sampled", world):
        generator = torch.Generator(world.device)
        generator.manual_seed(int(np.random.SeedSequence([seed, label]).generate_state(1)[0]))
        write_rows(
            folder / SAMPLES_FILE,
            label * each,
            calibration.sample(blends[label], centres, factor_of, each, generator),
        )

    if world.leads:
        save_tensors(
            folder / STATISTICS_FILE, {"means": means, "lof": lof, "counts": torch.from_numpy(counts)}
        )
        named = {
            classes[k]: {classes[c]: share for c, share in blend.weights.items()}
            for k, blend in blends.items()
        }
        atomic.write_json(folder / BLENDS_FILE, named)


def samples_per_class(num_images: int, num_classes: int) -> int:
    return min(max(num_images // (2 * num_classes), FEWEST_SAMPLES), MOST_SAMPLES)


def stored_samples(job: Job) -> NDArray[np.float16]:
    """[K · samples a class, D], class after class."""
    return open_rows(job.folder("calibrate") / SAMPLES_FILE)


def _fit(
    embeddings: NDArray[np.float16], ids: NDArray[np.intp], settings: Calibrate, device: torch.device
) -> dict[str, Tensor]:
    features = take_rows(embeddings, ids)
    lof = local_outlier_factor(features.numpy(), settings.neighbors, settings.exact, device.index)
    chunks = torch.from_numpy(inliers(lof, settings.outlier_fraction)).split(MOMENT_ROWS)
    moments = functools.reduce(Moments.merge, (Moments.of(features[rows].to(device)) for rows in chunks))
    return {"mean": moments.mean, "factor": moments.factor().float(), "lof": torch.from_numpy(lof).float()}
