"""The page's requests. Images are named by their ids alone, so no request can name a file.

A decision lists its images, each with the state in which the page has seen it. None takes a filter.
"""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, NonNegativeInt, StringConstraints

from rcal_dist.data.class_map import ClassChange
from rcal_dist.data.csv_output import write_csv_to
from rcal_dist.data.decisions.verdicts import DROPPED, Ids
from rcal_dist.data.decode import thumbnail
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.errors import UserError
from rcal_dist.review import cards, overview, steps
from rcal_dist.review.board import Board
from rcal_dist.review.export import COLUMNS, table
from rcal_dist.review.listing import Filter
from rcal_dist.review.review_data import ReviewData

PAGE, MOST_AT_ONCE = 60, 100_000
SIDES = {"small": 320, "large": 1280}

Json = dict[str, Any]
Number = Annotated[int, Body(embed=True, ge=0, lt=2**31)]


class PageQuery(Filter):
    start: NonNegativeInt = 0


class Verdict(BaseModel):
    verdict: Literal["keep", "accept", "relabel", "drop"]
    label: NonNegativeInt | None = None  # To relabel with.
    images: list[tuple[NonNegativeInt, NonNegativeInt]]  # Each id, with the action that the page saw.
    sampled: bool = False


class NewName(BaseModel):
    label: NonNegativeInt | None = None  # None adds a class.
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    merge: bool = False


def make_app(review: ReviewData) -> FastAPI:
    app, board = FastAPI(docs_url=None, redoc_url=None, openapi_url=None), Board(review)
    reader, lock, reading = open_reader(review.dataset, review.settings), threading.Lock(), threading.Lock()

    @contextmanager
    def current(request: Request | None = None) -> Iterator[None]:
        """A `request` that holds numbers of classes must have been made for today's classes."""
        with lock:
            board.refresh()
            if request and request.query_params.get("revision", board.revision) != board.revision:
                raise HTTPException(412, "The classes were changed in another tab, so that was not done.")
            yield

    def require_images(*images: int) -> None:
        if not all(0 <= image < len(review.dataset) for image in images):
            raise HTTPException(404, "There is no such image.")

    def class_name(label: int | None) -> str:
        if label is None or label >= len(board.verdicts.classes):
            raise UserError("There is no such class. Reload the page, and choose one from the list.")
        return board.verdicts.classes[label]

    def outcome(action: int | None, changed: Ids | None = None) -> Json:
        return {
            "step": action and steps.step(board.verdicts, action),
            "cards": [] if changed is None else cards.states(board.verdicts, changed),
            "progress": board.progress(),
            "revision": board.revision,
        }

    @app.exception_handler(UserError)
    def explain(request: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.get("/api/about")
    def about() -> Json:
        with current():
            return overview.about(board)

    @app.get("/api/progress")
    def progress(request: Request) -> Json:
        with current(request):
            return board.progress()

    @app.get("/api/pairs")
    def pairs(request: Request) -> list[dict[str, int]]:
        with current(request):
            return board.listing.pairs()

    @app.get("/api/images")
    def images(request: Request, query: Annotated[PageQuery, Query()]) -> Json:
        if query.words:
            board.listing.search(query.words)  # It may take seconds, in which other tabs can still save.
        with current(request):
            ids, total, following = board.listing.page(query, query.start, PAGE)
            return {"cards": cards.cards(board.listing, ids), "total": total, "next": following}

    @app.get("/api/matching")
    def matching(request: Request, query: Annotated[Filter, Query()]) -> list[Json]:
        with current(request):
            ids = board.listing.all(query)
            return cards.states(board.verdicts, _few_enough(ids[board.verdicts.open[ids]]))

    @app.get("/api/images/{image}")
    def details(request: Request, image: int) -> Json:
        require_images(image)
        with current(request):
            return overview.details(board, image)

    @app.get("/api/clusters/{label}")
    def clusters(request: Request, label: NonNegativeInt) -> list[Json]:
        with current(request):
            return overview.clusters(board, label)

    @app.get("/api/classes")
    def classes(request: Request) -> Json:
        with current(request):
            return overview.classes(board)

    @app.get("/api/steps")
    def recent_steps(start: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> Json:
        with current():
            return {"steps": steps.recent_steps(board.verdicts, start), "lapsed": overview.lapsed(board)}

    @app.get("/api/sample")
    def sample(request: Request) -> Json:
        with current(request):
            hidden = {"suggested": None, "reason": "", "flagged": False}
            return {
                "cards": [card | hidden for card in cards.cards(board.listing, board.random_check.next(PAGE))]
            }

    @app.get("/api/estimate")
    def estimate() -> Json:
        with current():
            return board.random_check.result()

    @app.post("/api/decide")
    def decide(request: Request, body: Verdict) -> Json:
        require_images(*(image for image, _ in body.images))
        with current(request):
            ids, seen = np.array(list(dict(body.images).items()), np.intp).reshape(-1, 2).T
            if body.verdict == "relabel":
                class_name(body.label)
            labels = _labels(body, _few_enough(ids), board)
            possible = (labels >= 0) | (body.verdict == "drop")
            action, changed, stale = board.decide(
                ids[possible], seen[possible], labels[possible], body.sampled
            )
            return outcome(action, changed) | {
                "count": int(possible.sum()) - len(stale),
                "stale": stale.tolist(),
                "impossible": int((~possible).sum()),
                "open_copies": changed[board.verdicts.open[changed]].tolist(),
            }

    @app.post("/api/skip")
    def skip(image: Number) -> Json:
        require_images(image)
        with current():
            return outcome(board.skip(image))

    @app.post("/api/classes")
    def change_class(request: Request, body: NewName) -> Json:
        with current(request):
            was = None if body.label is None and not body.merge else class_name(body.label)
            return outcome(board.change_class(ClassChange(was, body.name), body.merge))

    @app.post("/api/undo")
    def undo(action: Number) -> Json:
        with current():
            changed = board.undo(action)
            return outcome(None if changed is None else action, changed)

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
            write_csv_to(text := io.StringIO(), COLUMNS, table(review, board.verdicts))
        return Response(text.getvalue(), media_type="text/csv", headers={"Content-Disposition": "attachment"})

    return app


def _few_enough(ids: Ids) -> Ids:
    if len(ids) > MOST_AT_ONCE:
        raise UserError(f"One action takes at most {MOST_AT_ONCE:,} images. Narrow the filter.")
    return ids


def _labels(body: Verdict, ids: Ids, board: Board) -> Ids:
    """Each image's new label. −1 if it is dropped, or has no label to keep or no suggestion to accept."""
    if body.verdict == "keep":
        return board.verdicts.given[ids].astype(np.intp)
    if body.verdict == "accept":
        return board.listing.suggested[ids].astype(np.intp)
    return np.full(len(ids), DROPPED if body.verdict == "drop" else body.label)
