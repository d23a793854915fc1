"""Time contenders in turns, so that a machine's changing load falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(
    title: str,
    contenders: Mapping[str, Callable[[], object]],
    images: int,
    turns: int = 7,
    draining: int = 0,
) -> None:
    """Each call handles `images`. Prints median rates after a warm-up, and their ratio to the first.

    Workers queue batches during the others' turns, and lose that lead in `draining` untimed calls.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():
        timed(work)
    for _ in range(turns):
        for name, work in contenders.items():
            for _ in range(draining):
                timed(work)
            seconds[name].append(timed(work))
    rates = {name: images / statistics.median(column) for name, column in seconds.items()}
    first = next(iter(rates.values()))
    for name, rate in rates.items():
        print(f"== {title}, {name}: {rate:,.0f} img/s, {rate / first:.2f}×", flush=True)
