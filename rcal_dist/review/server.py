"""Serve the page on loopback, to those who have its token."""

import contextlib
import re
import secrets
import socket
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from importlib.resources import files

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response

from rcal_dist.console import say
from rcal_dist.errors import UserError
from rcal_dist.review.app import make_app
from rcal_dist.review.review_data import ReviewData
from rcal_dist.storage.run_folder import shortened

LOOPBACK = r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?"  # On any port, because a tunnel may use another.
TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(review: ReviewData, port: int, browser: bool) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app, token = make_app(review), secrets.token_urlsafe(24)
    _add_page(app, token)
    _add_guard(app, token)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
    print(url, flush=True)
    say(f"Decisions are saved as you make them, in {shortened(review.decisions)}. Ctrl-C ends the review.")
    if browser:
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
    say(f"To write the clean copy: {review.clean_command}\nTo train on the decisions: {review.train_command}")


def _add_page(app: FastAPI, token: str) -> None:
    """The token is never a cookie, which a browser would send to every other port on this host."""
    sources = [files("rcal_dist") / "look.css", *(files(__package__) / "static").iterdir()]
    texts = {file.name: file.read_text("utf-8").replace("{{token}}", token) for file in sources}

    @app.get("/")
    @app.get("/static/{name}")
    def static(name: str = "index.html") -> Response:
        if name not in texts:
            raise HTTPException(404)
        return Response(texts[name], media_type=TYPES[name.rpartition(".")[2]])


def _add_guard(app: FastAPI, token: str) -> None:
    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        host = request.headers.get("host", "")
        if (
            not re.fullmatch(LOOPBACK, host)
            or request.headers.get("origin", f"http://{host}") != f"http://{host}"
        ):
            return Response(
                "Open this page at 127.0.0.1 or localhost. Other hosts and origins are refused.",
                403,
                media_type="text/plain",
            )
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
            return Response(
                "Open the address that `rcal review` printed, with its token.", 403, media_type="text/plain"
            )
        response = await answer(request)
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response
