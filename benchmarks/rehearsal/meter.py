"""Time, memory and idleness of some processes, by the step that they are in."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

TICK = 0.25
IDLE = 0.1  # A rank waits if it takes less than this share of the other's CPU time.


@dataclass
class Usage:
    seconds: float = 0
    alone: float = 0  # Seconds in which only one of several ranks worked.
    memory: int = 0  # The most anonymous bytes of one process.


class Meter:
    def __init__(self) -> None:
        self.steps: dict[str, Usage] = defaultdict(Usage)

    def watch(
        self, processes: Sequence[psutil.Process], step: Callable[[], str], done: Callable[[], bool]
    ) -> None:
        before, last = list(map(_cpu_seconds, processes)), time.monotonic()
        while not done():
            time.sleep(TICK)
            usage, spent, now = self.steps[step()], list(map(_cpu_seconds, processes)), time.monotonic()
            worked = [max(after - earlier, 0) for after, earlier in zip(spent, before, strict=True)]
            usage.seconds += now - last
            usage.alone += (now - last) * (min(worked) < IDLE * max(worked))
            usage.memory = max(usage.memory, *map(anonymous_bytes, processes))
            before, last = spent, now

    def rows(self) -> Iterator[list[str]]:
        for name, usage in self.steps.items():
            yield [name, f"{usage.seconds:,.0f}", f"{usage.alone:,.0f}", f"{usage.memory / 1e9:.2f}"]


def _cpu_seconds(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0


def anonymous_bytes(process: psutil.Process) -> int:
    with suppress(OSError, IndexError):  # It has ended.
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0])
    return 0
