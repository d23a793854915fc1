"""Recognise what `rcal pack` was pointed at, and list its labelled images."""

from pathlib import Path

from rcal_dist.data.ingest.sources import cifar, clothing1m, plain, webvision
from rcal_dist.data.ingest.sources.listing import Listing, Sample
from rcal_dist.errors import UserError

__all__ = ["Listing", "Sample", "list_source"]


def list_source(
    source: Path,
    label_column: str | None = None,
    truth_column: str | None = None,
    split: str | None = None,
    subset: int | None = None,
) -> Listing:
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if subset and not webvision.is_root(source):
        raise UserError(f"--subset applies to a WebVision root, and {source} has no info/synsets.txt.")
    if source.is_dir() and (label_column or truth_column):
        raise UserError(f"--label-column and --truth-column apply to a table, and {source} is a folder.")
    if webvision.is_root(source):
        return webvision.list_split(source, split or "train", subset)
    if annotations := clothing1m.find_annotations(source):
        return clothing1m.list_split(source, annotations, split or "train")
    if batches := cifar.find_batches(source):
        return cifar.list_split(batches, split or "train")
    if split:
        raise UserError(f"--split applies to a WebVision, Clothing1M or CIFAR root, and {source} is none.")
    if source.is_dir():
        return plain.list_class_folders(source)
    return plain.list_table(source, label_column or "label", truth_column)
