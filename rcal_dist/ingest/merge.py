"""Several sources in one dataset: one list of classes, and keys that say where an image came from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from rcal_dist.data.classes import check_count, match_names, number_classes, refuse_unlisted
from rcal_dist.data.dataset import UNKNOWN, Dataset, is_remote
from rcal_dist.ingest.listing import Listing
from rcal_dist.redaction import redact

COLUMNS = [
    "shard",
    "offset",
    "size",
    "key",
    "hash",
    "label",
    "truth",
    "verified",
    "group",
    "place",
    "agreement",
]
UNLISTED = -2


def merge_classes(
    listings: Sequence[Listing], listed: list[str] | None, drop_unlisted: bool
) -> tuple[list[str], dict[str, int]]:
    """As `number_classes`. Classes that a source defines keep their order, and new ones follow."""
    labels = {text for listing in listings for s in listing.samples for text in (s.label, s.truth)}
    for dataset in filter(None, (listing.dataset for listing in listings)):
        used = np.union1d(dataset.labels, dataset.column("truth"))
        labels |= {dataset.classes[number] for number in used[used != UNKNOWN]}
    if not listed and any(listing.classes for listing in listings):
        listed = []
        for names in filter(None, (listing.classes for listing in listings)):
            known = match_names(names, listed)
            listed += [name for name in names if name not in known]
        free = {s.label for listing in listings if not listing.classes for s in listing.samples}
        listed += number_classes(free - match_names(free, listed).keys(), None)[0]
        check_count(listed)
    names, numbers = number_classes(labels, listed)
    if not drop_unlisted:
        refuse_unlisted(labels, numbers, "Add them, or pass --drop-unlisted to leave their images out.")
    return names, numbers


def with_distinct_keys(listings: Sequence[Listing]) -> list[Listing]:
    if sum(not listing.dataset for listing in listings) < 2:
        return list(listings)
    return [_prefixed(listing, listing.description["source"].partition("?")[0]) for listing in listings]


def _prefixed(listing: Listing, source: str) -> Listing:
    prefix = redact(source) if is_remote(source) or Path(source).is_dir() else Path(source).parent.as_posix()
    prefix = "" if prefix == "." else f"{prefix}/"
    return listing._replace(
        samples=[sample._replace(key=prefix + sample.key) for sample in listing.samples],
        skipped=[(prefix + key, reason) for key, reason in listing.skipped],
    )


def shared_rows(dataset: Dataset, numbers: dict[str, int], first_shard: int) -> pa.Table:
    """A dataset's rows in the new numbering. A label that has no number there becomes UNLISTED."""
    renumbered = np.array([*(numbers.get(name, UNLISTED) for name in dataset.classes), UNKNOWN], np.int32)
    columns = {name: dataset.column(name) for name in COLUMNS if name != "key"} | {
        "shard": dataset.column("shard").astype(np.int64) + first_shard,
        "key": dataset.table(["key"])["key"],
        "label": renumbered[dataset.labels],
        "truth": renumbered[dataset.column("truth")].clip(min=UNKNOWN),
    }
    return pa.table(columns).select(COLUMNS)
