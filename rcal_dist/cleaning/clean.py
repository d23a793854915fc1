"""Plan the clean copy, write it, and account for every file of the source."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcal_dist import console
from rcal_dist.cleaning import destination, names, splits
from rcal_dist.cleaning.formats import FORMATS, Format, Image
from rcal_dist.cleaning.selection import select
from rcal_dist.cleaning.summary import summary, warnings_about
from rcal_dist.data.csv_output import write_csv_to
from rcal_dist.data.dataset import content_hash, fingerprint
from rcal_dist.data.decisions.in_words import announce
from rcal_dist.data.decisions.of_run import read_store
from rcal_dist.data.decisions.verdicts import Verdicts
from rcal_dist.data.decode import suffix_by_content
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.errors import UserError
from rcal_dist.review.findings import in_todays_classes
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.source_files import source_paths
from rcal_dist.storage.layout import CHANGES_FILE
from rcal_dist.storage.ledger import file_digest

COLUMNS = "key", "change", "reason", "label_before", "label", "split", "file", "copy_of"

Row = list[object]


class Options(NamedTuple):
    format: str = "folders"
    val: float = 0
    test: float = 0
    only_decided: bool = False


def clean(review: ReviewData, out: Path, options: Options) -> str:
    """Returns what it did, in words."""
    if not options.val + options.test < 1:
        raise UserError("--val and --test are shares, such as 0.1, and must leave some images for training.")
    destination.check_place(out, [review.folder, review.dataset.folder, *source_paths(review.dataset)])
    copy = CleanCopy(review, options)
    with destination.claimed(out, copy.fingerprint()):
        if not (out / CHANGES_FILE).exists():
            copy.write(out)
    for warning in warnings_about(review, copy.selection, copy.split, copy.splits, options.format):
        console.warn(warning)
    return summary(out, copy.selection, copy.split, copy.splits, review.dataset.manifest["num_skipped"])


class CleanCopy:
    def __init__(self, review: ReviewData, options: Options) -> None:
        self.source, self.reader = review.dataset, open_reader(review.dataset, review.settings)
        with contextlib.closing(read_store(review.decisions)) as store:
            verdicts = Verdicts(self.source, store, review.class_table)
        announce(verdicts)
        found = in_todays_classes(review.findings, review.audited_classes, verdicts)
        self.selection, self.keys, self.hashes = (
            select(verdicts, found, options.only_decided),
            verdicts.keys,
            verdicts.hashes,
        )
        labels = self.selection.labels
        if not len(ids := np.flatnonzero(labels >= 0)):
            raise UserError(
                "No image has a label that stands. Accept the suggestions in `rcal review` first."
            )
        self.reader.check()

        shares = {name: share for name, share in [("val", options.val), ("test", options.test)] if share}
        self.options, self.splits, self.split = options, ["train", *shares], np.full(len(labels), -1, np.int8)
        self.split[ids] = 0
        if shares:
            self.split[ids] = splits.split(
                labels[ids], splits.things(review)[ids], self.hashes[ids], list(shares.values())
            )
        if empty := [name for number, name in enumerate(self.splits) if number not in self.split]:
            raise UserError(f"The classes have too few distinct images to spare any for --{empty[0]}.")

        self.format: Format = FORMATS[options.format](self.selection.classes, self.splits)
        self.clashes = np.zeros(len(labels), bool)
        if options.format == "folders":  # A file that moves in gives way to one that was there.
            ids = ids[
                np.lexsort((self.source.column("place")[ids], verdicts.labels[ids] != verdicts.given[ids]))
            ]
            self.clashes[ids] = names.clashes(
                self.keys, ids, labels[ids] * len(self.splits) + self.split[ids]
            )

    def fingerprint(self) -> str:
        chosen = (
            content_hash(each.data) for each in (self.selection.labels, self.selection.outcome, self.split)
        )
        index = file_digest(self.source.folder / "index.parquet")
        return fingerprint([index, self.source.classes, self.selection.classes, self.options, *chosen])

    def write(self, out: Path) -> None:
        """`changes.csv` appears last, and so tells that the copy is whole."""
        for name, text in self.format.extras().items():
            if text is None:
                (out / name).mkdir(parents=True, exist_ok=True)
            elif not (out / name).exists():
                with destination.appearing(out, name) as temporary:
                    temporary.write_text(text, encoding="utf-8")
        unfinished = out / f".{CHANGES_FILE}"
        with unfinished.open("w", encoding="utf-8", newline="") as file:
            write_csv_to(file, COLUMNS, itertools.chain(self._left_out(), self._write_images(out)))
        unfinished.rename(out / CHANGES_FILE)

    def _write_images(self, out: Path) -> Iterator[Row]:
        with console.Progress("clean", int((self.split >= 0).sum()), "img") as progress:
            for number, split in enumerate(self.splits):
                ids = np.flatnonzero(self.split == number)
                starts = np.fromiter(self.format.starts(self.source.column("size")[ids]), int)
                for place, (start, end) in enumerate(itertools.pairwise(np.append(starts, len(ids)))):
                    images = map(self._image, ids[start:end].tolist())
                    name = self.format.path(split, place, len(starts), first := next(images))
                    if not (out / name).exists():
                        with destination.appearing(out, name) as temporary:
                            self.format.write(temporary, itertools.chain([first], images))
                    elif (out / name).stat().st_size < self.source.column("size")[ids[start:end]].sum():
                        raise UserError(
                            f"{out / name} is cut short, or was edited. Delete it, and repeat the command."
                        )
                    yield from (self._row(image, split, name) for image in ids[start:end].tolist())
                    progress.advance(int(end - start))

    def _image(self, image: int) -> Image:
        data, (stem, suffix) = self.reader.read(image), names.stem_and_suffix(self.keys[image].as_py())
        stem += f"-{self.hashes[image]:016x}" if self.clashes[image] else ""
        name = stem + (suffix or f".{suffix_by_content(io.BytesIO(data))}")
        return Image(name, int(self.selection.labels[image]), data, int(self.hashes[image]))

    def _left_out(self) -> Iterator[Row]:
        yield from (self._row(int(image)) for image in np.flatnonzero(self.split < 0))
        for batch in self.source.skipped().to_batches(2**12):
            yield from ([row["key"], "skipped", row["reason"], *[""] * 5] for row in batch.to_pylist())

    def _row(self, image: int, split: str = "", file: str = "") -> Row:
        chosen, before = self.selection, self.source.labels[image]
        return [
            self.keys[image].as_py(),
            *chosen.outcomes[chosen.outcome[image]],
            self.source.classes[before] if before >= 0 else "",
            chosen.classes[chosen.labels[image]] if file else "",
            split,
            file,
            self.keys[chosen.original[image]].as_py() if chosen.original[image] != image else "",
        ]
