"""What the user sees: messages, and progress as a bar on a terminal or as plain lines elsewhere."""

import io
import os
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich import progress
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from rcal_dist.redaction import redact

SECONDS_BETWEEN_LINES = 15
RECENT_SECONDS = 60  # The rate is measured over this window, so that a slow start does not skew it.

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, style: str | None = None) -> None:
    if is_main_rank():
        _console.print(redact(message), style=style)


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], justify: JustifyMethod = "right", gap: int = 2
) -> str:
    """Aligned plain text, never wrapped or cut. `justify` is for the columns after the first."""
    grid = Table.grid(padding=(0, gap, 0, 0))
    for column in range(len(header)):
        grid.add_column(justify=justify if column else "left")
    for row in [header, *rows]:
        grid.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Progress:
    """Shows the share done, the rate, the time left and a note. One count is `per_count` units.

    Where the ranks split the work, `total` is this rank's, and is shown as the same share of `of_all_ranks`.
    """

    def __init__(
        self, title: str, total: int, unit: str, done: int = 0, per_count: int = 1, of_all_ranks: int = 0
    ) -> None:
        self.title, self.total, self.unit, self.per_count = title, total, unit, per_count
        self._scale = of_all_ranks / total if of_all_ranks and total else 1
        self.done = self._done_at_start = done
        self.note = ""
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=_console,
            refresh_per_second=4,
            transient=True,
            speed_estimate_period=RECENT_SECONDS,
            get_time=time.monotonic,
            disable=not (_console.is_interactive and is_main_rank()),
        )
        self._bar.add_task(title, total=total, completed=done, status="")
        self._task, self._last_shown = self._bar.tasks[0], time.monotonic()

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._bar.live.stop()
        if error is None:
            say(f"{self.title}: {self._status(self._mean_rate())}")

    def advance(self, count: int = 1) -> None:
        self.done += count
        if time.monotonic() - self._last_shown < (SECONDS_BETWEEN_LINES if self._bar.disable else 0.1):
            return
        self._last_shown = time.monotonic()
        self._bar.update(self._task.id, completed=self.done)
        status = self._status(self._task.speed or self._mean_rate())
        if self._bar.disable:
            say(f"{self.title}: {status}")
        else:
            self._bar.update(self._task.id, status=status)

    def _mean_rate(self) -> float:
        return (self.done - self._done_at_start) / (self._task.elapsed or 1e-9)

    def _status(self, rate: float) -> str:
        if self.done < self.total and rate:
            clock = f"{timedelta(seconds=round((self.total - self.done) / rate))} left"
        else:
            clock = f"took {timedelta(seconds=round(self._task.elapsed or 0))}"
        done, total, rate = (self._scale * each for each in (self.done, self.total, rate * self.per_count))
        speed = f"{rate:,.{0 if rate >= 10 else 2}f} {self.unit}/s"
        return ", ".join(filter(None, [f"{done:,.0f}/{total:,.0f}", speed, clock, self.note]))
