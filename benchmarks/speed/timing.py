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


def race(title: str, contenders: Mapping[str, Callable[[], object]], images: int, turns: int = 7) -> None:
    """Each call handles `images`. Prints median rates after a warm-up, and their ratio to the first."""
    seconds = [[timed(work) for work in contenders.values()] for _ in range(turns + 1)][1:]
    rates = [images / statistics.median(column) for column in zip(*seconds, strict=True)]
    print(title)
    for name, rate in zip(contenders, rates, strict=True):
        print(f"  {name}: {rate:,.0f} img/s, {rate / rates[0]:.2f}×", flush=True)
