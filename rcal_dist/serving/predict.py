"""`rcal predict`: a row for each image of some files, folders and datasets. Ranks split the images."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from rcal_dist.config.schema import Data, Runtime
from rcal_dist.console import Progress, warn
from rcal_dist.data.csv_output import write_csv
from rcal_dist.data.dataset import Dataset, is_dataset
from rcal_dist.data.loading.prefetch import Batch, inference_batches, prefetch
from rcal_dist.data.loading.reader import Reader, open_reader
from rcal_dist.distributed.world import World, join
from rcal_dist.errors import UserError, some_of
from rcal_dist.ingest.build import WISHED
from rcal_dist.ingest.listing import printable
from rcal_dist.ingest.walk import walk
from rcal_dist.serving.images import batch_of
from rcal_dist.serving.model import Model
from rcal_dist.storage.ledger import OwnedFolder

Place = Path | tuple[Path, int]  # A file, or a dataset and a sample of it.
Entry = tuple[str, Place]  # With its name in the table.


def predict(run: Path, sources: Sequence[Path], out: Path, top_k: int) -> tuple[int, int]:
    """Returns how many rows were written, and how many of them are of unreadable images."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"--out must name a .csv file, not {out}.")
    folder = OwnedFolder(out.parent)
    folder.require([out.name], "Move it, or choose another --out.")
    model = Model.open(run)
    entries, skipped = _list(sources)
    header = ["path", *model.columns(top_k)]
    with join(Runtime()) as world, folder.scratch() as own:
        pieces = [Path(world.all_gather_object(own)[0], f"{rank}.csv") for rank in range(world.size)]
        failures = 0

        def rows() -> Iterator[Sequence[object]]:
            nonlocal failures
            for row in _own_rows(model.to(world.device), entries, top_k, world):
                failures += bool(row[header.index("error")])
                yield row
            if world.rank == world.size - 1:
                yield from ([key, *[None] * (len(header) - 3), reason, None] for key, reason in skipped)

        write_csv(pieces[world.rank], header, rows())
        failures = sum(world.all_gather_object(failures))
        world.on_main(lambda: _join(pieces, folder, out.name))
    return len(entries) + len(skipped), failures + len(skipped)


def _list(sources: Sequence[Path]) -> tuple[list[Entry], list[tuple[str, str]]]:
    """The images, and what the datasets among the sources left out when they were made, with the reason."""
    entries: list[Entry] = []
    skipped: list[tuple[str, str]] = []
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist.")
        if is_dataset(source):
            dataset = Dataset(source)
            keys = dataset.table(["key"])["key"].to_pylist()
            entries += [(key, (source, sample)) for sample, key in enumerate(keys)]
            left_out = dataset.skipped().to_pylist()
            skipped += [(row["key"], row["reason"]) for row in left_out if row["reason"] not in WISHED]
        elif files := _images_in(source) if source.is_dir() else [source]:
            entries += [(printable(str(file)), file) for file in files]
        else:
            raise UserError(f"{source} has no images in it. For tar shards, use `rcal index` first.")
    return entries, skipped


def _images_in(folder: Path) -> list[Path]:
    tree = walk(folder)
    if others := [f"{key}: {reason}" for key, reason in tree.others.items()]:
        warn(f"Left out of {folder}: {some_of(others, 3)}.")
    return sorted(folder / key for key in tree.images)


class _Load:
    def __init__(self, model: Model) -> None:
        self.view = model.view
        self.readers: dict[Path, Reader] = {}

    def __call__(self, places: Sequence[Place]) -> Batch:
        pixels, errors = batch_of([p if isinstance(p, Path) else self._read(*p) for p in places], self.view)
        as_tensor = torch.tensor(list(json.dumps(errors).encode()), dtype=torch.uint8)
        return {"pixels": pixels, "errors": as_tensor}

    def _read(self, dataset: Path, sample: int) -> bytes:
        if dataset not in self.readers:
            self.readers[dataset] = open_reader(Dataset(dataset), Data(train=dataset))
        return self.readers[dataset].read(sample)


def _own_rows(model: Model, entries: list[Entry], top_k: int, world: World) -> Iterator[list[object]]:
    everything = inference_batches(range(len(entries)), model.encoder.image_size, world)
    mine = [everything[place] for place in world.own_rows(len(everything)).tolist()]
    places = [[entries[row][1] for row in rows] for rows in mine]
    with (
        prefetch(_Load(model), places, world, workers=None) as batches,
        Progress("predict", sum(map(len, mine)), "img", of_all_ranks=len(entries)) as progress,
    ):
        for rows, batch in zip(mine, batches, strict=True):
            found = model.rows(batch["pixels"], json.loads(bytes(batch["errors"].tolist())), top_k)
            yield from ([entries[row][0], *cells] for row, cells in zip(rows, found, strict=True))
            progress.advance(len(rows))


def _join(pieces: list[Path], folder: OwnedFolder, name: str) -> None:
    with folder.writing(name) as temporary, temporary.open("wb") as whole:
        for piece in pieces:
            with piece.open("rb") as file:
                if whole.tell():
                    file.readline()  # The header.
                shutil.copyfileobj(file, whole)
