"""Tell a slow rank from a dead or failed one, so that ranks may wait for each other without limit."""

import math
import os
import sys
import threading
import time
from typing import NoReturn

import torch
import torch.distributed as dist

from rcal_dist.distributed import preemption

SECONDS_BETWEEN_BEATS = 0.5


class Heartbeat(threading.Thread):
    """All ranks meet twice a second on a group of their own. When a meeting fails, the process ends.

    So does it when some ranks have failed and the others have not followed within the `patience`.
    """

    def __init__(self, group: dist.ProcessGroup, patience: float) -> None:
        super().__init__(daemon=True)
        self._group, self._patience = group, patience
        self._finished = threading.Event()
        self.failing = False  # This rank is already reporting an error of its own.

    def run(self) -> None:
        deadline = math.inf
        while True:
            self._finished.wait(SECONDS_BETWEEN_BEATS)
            working = not (self._finished.is_set() or self.failing)
            news = torch.tensor([preemption.requested(), working, self.failing], dtype=torch.int32)
            try:
                dist.all_reduce(news, group=self._group)
            except RuntimeError:
                if self.failing:
                    return
                _end("lost contact with another rank")
            stopping, working, failed = news.tolist()
            if not working:
                return
            if failed:
                deadline = min(deadline, time.monotonic() + self._patience)
            if time.monotonic() > deadline:
                _end("failed" if self.failing else "ends because another rank failed")
            if stopping:
                preemption.request()

    def finish(self) -> None:
        self._finished.set()
        self.join()


def _end(why: str) -> NoReturn:
    message = f"error: rank {dist.get_rank()} {why}. Run the same command again to resume."
    print(message, file=sys.stderr, flush=True)
    os._exit(1)  # The main thread may be blocked in a collective that never returns.
