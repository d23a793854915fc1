"""Tell a slow rank from a dead one, so that ranks may wait for each other without limit."""

import os
import sys
import threading

import torch
import torch.distributed as dist

from rcal_dist.distributed import preemption

SECONDS_BETWEEN_BEATS = 0.5


class Heartbeat(threading.Thread):
    """All ranks meet twice a second on a group of their own. When a meeting fails, the process ends."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(daemon=True)
        self._group = group
        self._finished = threading.Event()
        self.failing = False  # This rank is already reporting an error of its own.

    def run(self) -> None:
        while True:
            self._finished.wait(SECONDS_BETWEEN_BEATS)
            news = torch.tensor([preemption.requested(), not self._finished.is_set()], dtype=torch.int32)
            try:
                dist.all_reduce(news, group=self._group)
            except RuntimeError:
                if self.failing:
                    return
                message = "lost contact with another rank. Run the same command again to resume."
                print(f"error: rank {dist.get_rank()} {message}", file=sys.stderr, flush=True)
                os._exit(1)  # The main thread may be blocked in a collective that never returns.
            stopping, working = news.tolist()
            if not working:
                return
            if stopping:
                preemption.request()

    def finish(self) -> None:
        self._finished.set()
        self.join()
