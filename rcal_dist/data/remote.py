"""Files behind fsspec URLs: a request outlasts an outage, and a failure names the URL."""

import asyncio
import email.utils
import errno
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rcal_dist.console import warn
from rcal_dist.errors import UserError

PAUSES = (0.1, 0.3, 1, 3, 6, 10, *[20] * 8)  # Three minutes in all.
QUIET_TRIES = 4
SILENCE_SECONDS = 30
MOST_RETRY_AFTER = 600
TRY_AGAIN = (408, 429)
HTTP = ("http://", "https://")

T = TypeVar("T")


class NotThere(UserError):
    """The file does not exist, or is not ours to read. Without the right to list, S3 does not say which."""


def without_query(url: str) -> str:
    return url.partition("?")[0] if url.startswith(HTTP) else url


def filesystem(url: str) -> Any:
    import aiohttp
    import fsspec

    protocol = url.partition("://")[0] if "://" in url else "file"
    options = {}
    if url.startswith(HTTP):
        client = {
            # aiohttp's default limits a whole download, which a large shard can outlast.
            "timeout": aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
            "trust_env": True,  # For ~/.netrc and proxies.
            "requote_redirect_url": False,  # A signature holds for the URL only as it was spelt.
            "middlewares": (_honour_retry_after,),
        }
        options = {"client_kwargs": client, "encoded": "?" in url}
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from None


def request(url: str, call: Callable[[Any], T]) -> T:
    """Call a function on the URL's file system until it succeeds, or fails in a way that will last."""
    system = filesystem(url)
    tries = 0
    while True:
        tries += 1
        try:
            return call(system)
        except UserError:
            raise
        except Exception as error:  # Each back end has its own exception types.
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise
            # fsspec reports any failure over HTTP as a missing file.
            cause = (error.__cause__ or error) if url.startswith(HTTP) else error
            status = getattr(cause, "status", None) or getattr(
                getattr(cause, "response", 0), "status_code", 0
            )
            problem = f"{type(cause).__name__}: {cause}"
            if isinstance(cause, FileNotFoundError | PermissionError) or status in (401, 403, 404):
                raise NotThere(f"Cannot read {url}: it is missing, or access is denied ({problem})") from None
            lasting = 400 <= status < 500 and status not in TRY_AGAIN
            if lasting or isinstance(cause, ValueError) or "://" not in url or tries > len(PAUSES):
                after = f" after {tries} tries" if tries > 1 else ""
                raise UserError(f"Cannot read {url}{after}: {problem}") from None
            if tries == QUIET_TRIES:
                warn(f"Cannot read {url} ({problem}). Trying for {sum(PAUSES) / 60:.0f} minutes.")
            time.sleep(PAUSES[tries - 1])


def version(url: str) -> list[object]:
    """What changes when the file does."""
    details = request(url, lambda system: system.info(url))
    return [details.get("size"), details.get("mtime"), details.get("ETag", details.get("blob_id"))]


async def _honour_retry_after(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Below fsspec, which would follow a refused HEAD with a GET at once."""
    deadline = time.time() + MOST_RETRY_AFTER
    while (response := await send(request)).status in (429, 503):
        asked = response.headers.get("Retry-After", "")
        date = email.utils.parsedate_tz(asked)
        if not (asked.isdecimal() or date) or time.time() >= deadline:
            break
        response.release()
        until = email.utils.mktime_tz(date) if date else time.time() + int(asked)
        await asyncio.sleep(max(min(until, deadline) - time.time(), 0.1))
    return response
