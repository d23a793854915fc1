"""The page's requests. Images are named by their ids alone, so no request can name a file."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, NonNegativeInt

from rcal_dist.data.csv_output import write_csv_to
from rcal_dist.data.decisions import Decisions
from rcal_dist.data.decode import thumbnail
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.errors import UserError
from rcal_dist.ingest.decided import DROPPED
from rcal_dist.review import cards
from rcal_dist.review.export import COLUMNS, table
from rcal_dist.review.listing import Filter, Listing
from rcal_dist.review.progress import progress
from rcal_dist.review.random_check import RandomCheck
from rcal_dist.review.review_data import ReviewData
from rcal_dist.review.state import Ids, State

PAGE, CLUSTER_PICTURES, MOST_AT_ONCE = 60, 12, 100_000
SIDES = {"small": 320, "large": 1280}

Json = dict[str, Any]


class PageQuery(Filter):
    start: NonNegativeInt = 0


class Verdict(BaseModel):
    verdict: Literal["keep", "accept", "relabel", "drop"]
    label: NonNegativeInt | None = None  # To relabel with.
    images: list[tuple[NonNegativeInt, NonNegativeInt]] = []  # Each id, with the action that the page saw.
    matching: Filter | None = None  # In their place, all open images that match.
    sampled: bool = False


def make_app(review: ReviewData) -> FastAPI:
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    dataset, lock = review.dataset, threading.Lock()
    state = State(dataset, Decisions(review.decisions, create=True))
    listing, reader, reading = (
        Listing(review, state),
        open_reader(dataset, review.settings),
        threading.Lock(),
    )
    random_check = cache(lambda: RandomCheck(review, state))

    @contextmanager
    def current() -> Iterator[None]:
        with lock:
            state.refresh()
            yield

    def shown(ids: Ids) -> list[Json]:
        return [cards.card(listing, image) for image in ids.tolist()]

    def require_images(*images: int) -> None:
        if not all(0 <= image < len(dataset) for image in images):
            raise HTTPException(404, "There is no such image.")

    @app.exception_handler(UserError)
    def explain(request: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.get("/api/about")
    def about() -> Json:
        return {
            "name": review.folder.absolute().name,
            "images": len(dataset),
            "classes": dataset.classes,
            "counts": dataset.class_counts.tolist(),
            "pairs": listing.pairs(),
            "searchable": bool(listing.words),
            "command": review.command_line,
        }

    @app.get("/api/progress")
    def get_progress() -> Json:
        with current():
            return progress(review, state)

    @app.get("/api/images")
    def images(query: Annotated[PageQuery, Query()]) -> Json:
        if query.words:
            listing.search(query.words)  # It may take seconds, in which other tabs can still save.
        with current():
            ids, total, following = listing.page(query, query.start, PAGE)
            return {"cards": shown(ids), "total": total, "next": following}

    @app.get("/api/images/{image}")
    def details(image: int) -> Json:
        require_images(image)
        with current():
            card = cards.card(listing, image)
            classes = [label for label in (card["label"], card["suggested"]) if label not in (None, -1)]
            return {
                "typical": [{"label": k, "ids": listing.typical(k, image).tolist()} for k in classes],
                "history": state.store.history(state.hashes[image].view(np.int64).item()),
            }

    @app.get("/api/clusters/{label}")
    def clusters(label: NonNegativeInt) -> list[Json]:
        with current():
            is_open, flagged = state.open, review.findings["mislabelled"] | review.findings["outlier"]
            return [
                {
                    "size": len(ids),
                    "open": len(left := ids[is_open[ids]]),
                    "flagged": int(flagged[left].sum()),
                    # From the centre to the edge, so that a mixed cluster shows as mixed.
                    "ids": left[
                        np.unique(np.linspace(0, len(left) - 1, min(CLUSTER_PICTURES, len(left)), dtype=int))
                    ].tolist(),
                }
                for ids in listing.clusters(label)
            ]

    @app.get("/api/sample")
    def sample() -> Json:
        with current():
            hidden = {"suggested": None, "reason": ""}
            return {"cards": [card | hidden for card in shown(random_check().next(PAGE))]}

    @app.post("/api/skip")
    def skip(image: Annotated[int, Body(embed=True)]) -> Json:
        require_images(image)
        with current():
            state.store.skip(state.hashes[image].view(np.int64).item())
        return {}

    @app.get("/api/estimate")
    def estimate() -> Json:
        with current():
            return random_check().result()

    @app.post("/api/decide")
    def decide(body: Verdict) -> Json:
        require_images(*(image for image, _ in body.images))
        with current():
            ids, seen = np.array(body.images, np.intp).reshape(-1, 2).T
            if body.matching:
                ids = listing.all(body.matching)
                ids = ids[state.open[ids]]
                seen = state.action[ids].astype(np.intp)
            if len(ids) > MOST_AT_ONCE:
                raise UserError(f"One action takes at most {MOST_AT_ONCE:,} images. Narrow the filter.")
            labels = _labels(body, ids, listing)
            possible = (labels >= 0) | (body.verdict == "drop")
            action, changed, stale = state.decide(
                ids[possible], seen[possible], labels[possible], body.sampled
            )
            counts = {
                "count": int(possible.sum()) - stale,
                "stale": stale,
                "impossible": int((~possible).sum()),
            }
            touched = np.zeros(0, np.intp) if body.matching else np.union1d(ids, changed)
            return counts | {"action": action, "cards": shown(touched), "progress": progress(review, state)}

    @app.post("/api/undo")
    def undo(action: Annotated[int, Body(embed=True, gt=0, lt=2**31)]) -> Json:
        with current():
            ids = state.undo(action)
            return {"count": len(ids), "cards": shown(ids[: 10 * PAGE]), "progress": progress(review, state)}

    @app.get("/pictures/{size}/{image}")
    def picture(size: Literal["small", "large"], image: int) -> Response:
        require_images(image)
        with reading:
            data = reader.read(image)
        headers = {"Cache-Control": "private, max-age=86400"}
        return Response(thumbnail(data, SIDES[size]), media_type="image/webp", headers=headers)

    @app.get("/decisions.csv")
    def export() -> Response:
        with current():
            write_csv_to(text := io.StringIO(), COLUMNS, table(dataset, state.store.current()))
        return Response(text.getvalue(), media_type="text/csv", headers={"Content-Disposition": "attachment"})

    return app


def _labels(body: Verdict, ids: Ids, listing: Listing) -> Ids:
    """Each image's new label. −1 if it is dropped, or has no label to keep or no suggestion to accept."""
    if body.verdict == "keep":
        return listing.labels[ids].astype(np.intp)
    if body.verdict == "accept":
        return cards.suggestions(listing, ids)
    if body.verdict == "relabel" and (
        body.label is None or body.label >= len(listing.review.dataset.classes)
    ):
        raise UserError("There is no such class. Reload the page, and choose one from the list.")
    return np.full(len(ids), DROPPED if body.verdict == "drop" else body.label)
