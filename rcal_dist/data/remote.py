"""Files behind fsspec URLs: a request outlasts an outage, and a failure names the URL."""

import email.utils
import errno
import time
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from rcal_dist.console import warn
from rcal_dist.errors import UserError

PAUSE = tenacity.wait_exponential(multiplier=0.1, exp_base=3, max=20)
TRIES, QUIET_TRIES = 15, 4  # With those pauses, three minutes in all.
SILENCE_SECONDS = 30
MOST_RETRY_AFTER = 600
TRY_AGAIN = (408, 429)
HTTP = ("http://", "https://")

T = TypeVar("T")

_without_credentials: set[str] = set()  # Protocols for which this process has found none.


class NotThere(UserError):
    """The file does not exist, or is not ours to read. Without the right to list, S3 does not say which."""


class _Outage(Exception):
    """A failure that may pass. `retry_after` is the server's header, in seconds or as a date."""

    def __init__(self, problem: str, retry_after: str) -> None:
        super().__init__(problem)
        date = email.utils.parsedate_tz(retry_after)
        seconds = int(retry_after) if retry_after.isdecimal() else 0
        self.retry_after = min(
            email.utils.mktime_tz(date) - time.time() if date else seconds, MOST_RETRY_AFTER
        )


def without_query(url: str) -> str:
    return url.partition("?")[0] if url.startswith(HTTP) else url


def filesystem(url: str) -> Any:
    import aiohttp
    import fsspec

    protocol = url.partition("://")[0] if "://" in url else "file"
    options: dict[str, Any] = {}
    if url.startswith(HTTP):
        client = {
            # aiohttp's default limits a whole download, which a large shard can outlast.
            "timeout": aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
            "trust_env": True,  # For ~/.netrc and proxies.
            "requote_redirect_url": False,  # A signature holds for the URL only as it was spelt.
        }
        options = {"client_kwargs": client, "encoded": "?" in url}
    elif protocol in _without_credentials:
        options = {"anon": True}
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from None


def request(url: str, call: Callable[[Any], T]) -> T:
    """Call a function on the URL's file system until it succeeds, or fails in a way that will last."""

    def attempt() -> T:
        try:
            return call(filesystem(url))
        except Exception as error:  # Each back end has its own exception types.
            protocol = url.partition("://")[0]
            if type(error).__name__ == "NoCredentialsError" and protocol not in _without_credentials:
                _without_credentials.add(protocol)  # A public bucket needs none.
                return attempt()
            if isinstance(error, UserError) or getattr(error, "errno", None) == errno.ENOSPC:
                raise
            raise _classified(url, error) from None

    def pause(state: Any) -> float:
        return max(PAUSE(state), state.outcome.exception().retry_after)

    def announce(state: Any) -> None:
        if state.attempt_number == QUIET_TRIES:
            warn(f"Cannot read {url} ({state.outcome.exception()}). Trying for 3 minutes.")

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Outage),
            stop=tenacity.stop_after_attempt(TRIES),
            wait=pause,
            before_sleep=announce,
            reraise=True,
        )(attempt)
    except _Outage as outage:
        raise UserError(f"Cannot read {url} after {TRIES} tries: {outage}") from None


def version(url: str) -> list[object]:
    """What changes when the file does."""
    details = request(url, lambda system: system.info(url))
    return [details.get("size"), details.get("mtime"), details.get("ETag", details.get("blob_id"))]


def _classified(url: str, error: Exception) -> Exception:
    # fsspec reports any failure over HTTP as a missing file.
    cause = (error.__cause__ or error) if url.startswith(HTTP) else error
    response = getattr(cause, "response", cause)  # aiohttp's errors are their own response.
    status = getattr(response, "status", 0) or getattr(response, "status_code", 0)
    problem = f"{type(cause).__name__}: {cause}"
    if isinstance(cause, FileNotFoundError | PermissionError) or status in (401, 403, 404):
        return NotThere(f"Cannot read {url}: it is missing, or access is denied ({problem})")
    if (400 <= status < 500 and status not in TRY_AGAIN) or isinstance(cause, ValueError) or "://" not in url:
        return UserError(f"Cannot read {url}: {problem}")
    return _Outage(problem, (getattr(response, "headers", None) or {}).get("Retry-After", ""))
