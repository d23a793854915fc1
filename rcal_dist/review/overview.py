"""What the page shows besides its lists of cards."""

from typing import Any

import numpy as np

from rcal_dist.data.dataset import UNKNOWN
from rcal_dist.data.decisions.in_words import lapsed_rows
from rcal_dist.review import cards
from rcal_dist.review.board import Board
from rcal_dist.review.findings import todays_numbers
from rcal_dist.review.steps import history

CLUSTER_PICTURES, MOST_LAPSED = 12, 100

Json = dict[str, Any]


def about(board: Board) -> Json:
    review, verdicts, listing = board.review, board.verdicts, board.listing
    open_new = listing.new & verdicts.open
    unseen = board.store.last_time() < review.arrived
    return {
        "name": review.folder.name,
        "images": len(review.dataset),
        "classes": verdicts.classes,
        "counts": _by_class(board, verdicts.labels),
        "revision": board.revision,
        "new": int(listing.new.sum()),
        "start_with_new": bool((open_new & (listing.suspect | unseen)).any()),
        "searchable": bool(board.words),
        "command": review.train_command,
        "clean": review.clean_command,
    }


def details(board: Board, image: int) -> Json:
    [card] = cards.cards(board.listing, np.array([image]))
    labels = [label for label in (card["label"], card["suggested"]) if label not in (None, UNKNOWN)]
    return {
        "typical": [{"label": k, "ids": board.listing.typical(k, image).tolist()} for k in labels],
        "history": history(board.store, board.verdicts.hashes[image].view(np.int64).item()),
    }


def clusters(board: Board, label: int) -> list[Json]:
    found, is_open = [], board.verdicts.open
    for ids in (ids[is_open[ids]] for ids in board.listing.clusters(label)):
        # From the centre to the edge, so that a mixed cluster shows as mixed.
        shown = ids[np.unique(np.linspace(0, len(ids) - 1, min(CLUSTER_PICTURES, len(ids)), dtype=int))]
        found.append(
            {
                "members": cards.states(board.verdicts, ids),
                "flagged": int(board.listing.flagged[ids].sum()),
                "cards": cards.cards(board.listing, shown),
            }
        )
    return found


def classes(board: Board) -> Json:
    audited, verdicts = board.review.audited_classes, board.verdicts
    today = todays_numbers(audited, verdicts.class_map)
    pairs = {
        tuple(sorted(int(today[audited.number_of(name)]) for name in pair))
        for pair in board.review.overlapping
    }
    return {
        "counts": _by_class(board, verdicts.labels),
        "flagged": _by_class(board, verdicts.given[board.listing.flagged & verdicts.open]),
        "overlaps": [
            [{"label": label, "ids": board.listing.typical(label).tolist()} for label in pair]
            for pair in sorted(pairs)
            if UNKNOWN not in pair and pair[0] != pair[1]
        ],
    }


def lapsed(board: Board) -> Json:
    rows = lapsed_rows(board.verdicts)
    return {"count": len(rows), "rows": rows[:MOST_LAPSED]}


def _by_class(board: Board, labels: Any) -> list[int]:
    return np.bincount(labels + 1, minlength=len(board.verdicts.classes) + 1)[1:].tolist()
