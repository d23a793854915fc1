"""Embed a dataset's images: split among the ranks, resumably, and through the cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import DTypeLike, NDArray

from rcal_dist.console import say, warn
from rcal_dist.data.loading.prefetch import in_batches, inference_batches
from rcal_dist.data.loading.reader import Reader
from rcal_dist.data.transforms.central import View
from rcal_dist.distributed import hardware
from rcal_dist.distributed.work_queue import WorkQueue
from rcal_dist.errors import UserError
from rcal_dist.job.arithmetic import is_int8
from rcal_dist.job.backbone import pretrained_encoder
from rcal_dist.job.inference import Forward, backbone_view, outputs
from rcal_dist.job.job import Job
from rcal_dist.models.encoder import Encoder
from rcal_dist.models.image_text import ImageText
from rcal_dist.models.int8 import Int8Encoder
from rcal_dist.storage import atomic
from rcal_dist.storage.embedding_cache import EmbeddingCache, copy_rows
from rcal_dist.storage.layout import EMBEDDINGS_FILE, SCRATCH
from rcal_dist.storage.ledger import fingerprint
from rcal_dist.storage.rows import create_rows, open_rows, write_rows

PIECES, SMALLEST_PIECE, LARGEST_PIECE = 64, 32, 4096
VERSION = 1  # Raise it when the same encoder and view come to give other features.

Announce = Callable[[Forward, int], None]  # Is given the model as it runs, and the number of images to embed.


class Embedder(NamedTuple):
    title: str
    encoder: Encoder | ImageText
    view: View
    dtype: DTypeLike = np.float16
    shared: bool = False  # Whether other runs may have this encoder, so that the cache is of use.
    int8: bool = False

    def describe(self) -> dict[str, Any]:
        """What the features depend on. Weights are hashed, since those under a name on the hub can change."""
        encoder, weights = self.encoder, xxhash.xxh3_64()
        for tensor in encoder.state_dict().values():
            weights.update(np.ascontiguousarray(tensor.cpu()).data)
        about = {
            "backbone": encoder.name,
            "image_size": self.view.size,
            "crop_fraction": self.view.crop_fraction,
            "arithmetic": "int8" if self.int8 else "bf16" if encoder.bf16 else "fp32",
            "stored_as": np.dtype(self.dtype).name,
            "weights": weights.hexdigest(),
            "version": VERSION,
        }
        if self.view.fit != "crop":
            about["fit"] = self.view.fit
        return about | {"derandomised": True} if encoder.is_derandomised else about


def backbone_embedder(job: Job, folder: Path | None = None) -> Embedder:
    """As in the `folder` of the stage `embed`. By default, that is the finished one."""
    shared, int8 = not job.config.pretrains_itself, is_int8(folder or job.folder("embed"))
    return Embedder("embed", pretrained_encoder(job), backbone_view(job), shared=shared, int8=int8)


def text_embedder(job: Job, folder: Path | None = None) -> Embedder:
    view = View(job.image_text.image_size, crop_fraction=None)
    return Embedder("text", job.image_text, view, shared=True, int8=is_int8(folder or job.folder("text")))


def running(job: Job, embedder: Embedder) -> AbstractContextManager[Forward]:
    """The encoder, in the runtime that suits its arithmetic."""
    encoder = embedder.encoder.eval()
    if not embedder.int8:
        return hardware.on_apples_gpu(encoder, job.config.runtime)
    encoder.bf16 = False
    return nullcontext(Int8Encoder(encoder.cpu(), encoder.name, embedder.view.size, torch.get_num_threads()))


def embed(
    job: Job,
    embedder: Embedder,
    reader: Reader,
    folder: Path,
    ids: NDArray[np.intp] | None = None,
    announce: Announce = lambda model, images: None,
) -> NDArray[np.floating]:
    """A row for each of the reader's images, or of its `ids`."""
    ids = np.arange(len(reader.dataset)) if ids is None else ids
    world, hashes, dim = job.world, reader.dataset.column("hash")[ids], embedder.encoder.dim
    path, scratch = folder / EMBEDDINGS_FILE, folder / SCRATCH
    world.on_main(lambda: create_rows(path, len(hashes), dim, embedder.dtype))
    if not (embedder.shared and job.config.data.cache_embeddings):
        _compute(job, embedder, reader, ids, path, scratch, announce)
        return open_rows(path)

    about = embedder.describe()
    cache = EmbeddingCache(fingerprint(about))
    missing = world.on_main(lambda: _take_cached(cache, hashes, path, scratch / "missing.npy"))
    if known := len(hashes) - len(missing):
        say(f"{embedder.title}: {known:,} images from the cache, {len(missing):,} to embed")
    if len(missing):
        new = scratch / "new.npy" if known else path
        world.on_main(lambda: create_rows(new, len(missing), dim, embedder.dtype))
        _compute(job, embedder, reader, ids[missing], new, scratch, announce)
        if known:
            world.on_main(lambda: _insert(open_rows(new), path, missing))
        world.on_main(lambda: keep(cache, open_rows(new), hashes[missing], about))
    return open_rows(path)


def _compute(
    job: Job,
    embedder: Embedder,
    reader: Reader,
    ids: NDArray[np.intp],
    path: Path,
    markers: Path,
    announce: Announce,
) -> None:
    title, encoder, view, *_ = embedder
    # Pieces and batches do not depend on the number of ranks, so neither does the result.
    pieces = in_batches(range(len(ids)), min(max(len(ids) // PIECES, SMALLEST_PIECE), LARGEST_PIECE))
    queue = WorkQueue(title, [len(rows) for rows in pieces], markers, job.world)
    batches = {
        piece: inference_batches(ids[pieces[piece]].tolist(), view.size, job.world) for piece in queue.items
    }
    in_order = [batch for piece in queue.items for batch in batches[piece]]
    with (
        running(job, embedder) as model,
        outputs(job, model, view, reader, in_order) as found,
    ):
        announce(model, len(ids))
        for piece in queue:
            features = torch.cat([next(found) for _ in batches[piece]])
            if not features.isfinite().all():
                raise UserError(
                    f"{encoder.name} gives NaN near the id {ids[pieces[piece][0]]}. Check its weights."
                )
            write_rows(path, pieces[piece][0], features)


def _take_cached(
    cache: EmbeddingCache, hashes: NDArray[np.uint64], path: Path, note: Path
) -> NDArray[np.intp]:
    """Returns the ids that are left. A resumed job goes by the `note` of them, whatever the cache now has."""
    if not note.exists():
        begun = any(note.parent.glob("[0-9]*"))  # Without the cache, on pieces of all the ids.
        rows = np.load(path, "r+")
        missing = np.arange(len(hashes)) if begun else cache.fill(rows, hashes)
        rows.flush()
        atomic.write_array(note, missing)
    return np.load(note)


def _insert(new: NDArray[np.floating], path: Path, ids: NDArray[np.intp]) -> None:
    rows = np.load(path, "r+")
    copy_rows(new, np.arange(len(ids)), rows, ids)
    rows.flush()


def keep(cache: EmbeddingCache, rows: NDArray[np.floating], hashes: NDArray[np.uint64], about: Any) -> None:
    try:
        cache.add(rows, hashes, about)
    except OSError as error:
        warn(f"The embeddings are not kept for other runs: {error}. Set RCAL_CACHE_DIR to another place.")
