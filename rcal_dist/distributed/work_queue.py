"""Share independent items of work among the ranks. After a restart, finished items are skipped."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path

from rcal_dist.console import Progress
from rcal_dist.distributed import preemption
from rcal_dist.distributed.world import World
from rcal_dist.errors import Stopped


def assign(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's items: the costliest item left goes to the rank with the least work."""
    items_of: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, rank = heapq.heappop(loads)
        items_of[rank].append(item)
        heapq.heappush(loads, (load + costs[item], rank))
    return items_of


class WorkQueue:
    """This rank's unfinished items. Iterating marks each as finished when the next is asked for."""

    def __init__(self, title: str, sizes: Sequence[int], markers: Path, world: World) -> None:
        self.title, self.sizes, self.markers, self.world = title, sizes, markers, world
        finished = world.on_main(self._finished)
        left = [item for item, size in enumerate(sizes) if size and str(item) not in finished]
        self.items = [left[place] for place in assign([sizes[item] for item in left], world.size)[world.rank]]
        self.size_left = sum(sizes[item] for item in left)

    def __iter__(self) -> Iterator[int]:
        """Ends when all ranks have done their items, however long that takes."""
        total = sum(self.sizes[item] for item in self.items)
        with Progress(self.title, total, "img", of_all_ranks=self.size_left) as progress:
            for item in self.items:
                if preemption.requested():
                    break
                yield item
                (self.markers / str(item)).touch()
                progress.advance(self.sizes[item])
            if self.world.any(progress.done < total):
                raise Stopped(f"{self.title} has kept its finished items")

    def _finished(self) -> set[str]:
        self.markers.mkdir(parents=True, exist_ok=True)
        return {marker.name for marker in self.markers.iterdir()}
