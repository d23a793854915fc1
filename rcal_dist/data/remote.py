"""Shards behind fsspec URLs: every request is retried, and a failure names the URL."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from rcal_dist.errors import UserError

PAUSES = (0.1, 0.3, 1, 3, 10)
SILENCE_SECONDS = 30

T = TypeVar("T")


def filesystem(url: str) -> Any:
    import aiohttp
    import fsspec

    protocol = url.partition("://")[0] if "://" in url else "file"
    options = {}
    if protocol in ("http", "https"):
        # aiohttp's default limits a whole download, which a large shard can outlast.
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}  # For ~/.netrc and proxies.
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from None


def request(url: str, call: Callable[[Any], T]) -> T:
    """Call a function on the URL's file system until it succeeds."""
    system = filesystem(url)
    for pause in (*PAUSES, None):
        try:
            return call(system)
        except Exception as error:  # Each back end has its own exception types.
            failure = error
            if pause is not None:
                time.sleep(pause)
    cause = failure.__cause__ or failure
    raise UserError(f"Cannot read {url} after {len(PAUSES) + 1} tries: {type(cause).__name__}: {cause}")
