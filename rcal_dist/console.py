"""What the user sees: messages, and progress as a bar on a terminal or as plain lines elsewhere."""

import os
import time
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rcal_dist.redaction import redact

SECONDS_BETWEEN_LINES = 15

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_main_rank() -> bool:
    """Only the first rank prints."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str, style: str | None = None) -> None:
    if is_main_rank():
        _console.print(redact(message), style=style)


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


class Progress:
    """Shows the share done, the rate, the time left and a note. A count stands for `per_count` units."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0, per_count: int = 1) -> None:
        self.title, self.total, self.unit, self.per_count = title, total, unit, per_count
        self.done = self._done_before = done
        self.note = ""
        self._started = self._printed = time.monotonic()
        self._live = (
            Live(console=_console, auto_refresh=False, transient=True)
            if _console.is_terminal and is_main_rank()
            else None
        )

    def __enter__(self) -> "Progress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._live:
            self._live.stop()
        if error is None:
            say(f"{self.title}: {self._status()}")

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if now - self._printed < (0.1 if self._live else SECONDS_BETWEEN_LINES):
            return
        self._printed = now
        if self._live:
            row = Table.grid(padding=(0, 1))
            row.add_row(self.title, ProgressBar(self.total, self.done, width=20), Text(self._status()))
            self._live.update(row, refresh=True)
        else:
            say(f"{self.title}: {self._status()}")

    def _status(self) -> str:
        elapsed = time.monotonic() - self._started
        rate = (self.done - self._done_before) / max(elapsed, 1e-9)
        if self.done < self.total and rate:
            clock = f"{timedelta(seconds=round((self.total - self.done) / rate))} left"
        else:
            clock = f"took {timedelta(seconds=round(elapsed))}"
        speed = f"{rate * self.per_count:,.{0 if rate * self.per_count >= 10 else 2}f} {self.unit}/s"
        return ", ".join(filter(None, [f"{self.done:,}/{self.total:,}", speed, clock, self.note]))
