"""Work that falls into independent parts: dealt out among the ranks, and resumed by finished part."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path

from rcal_dist.console import Progress
from rcal_dist.distributed import preemption
from rcal_dist.distributed.world import World
from rcal_dist.errors import Stopped


def assign(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's parts: the costliest part left goes to the rank with the least work."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for part in sorted(range(len(costs)), key=lambda part: -costs[part]):
        load, rank = heapq.heappop(loads)
        hands[rank].append(part)
        heapq.heappush(loads, (load + costs[part], rank))
    return hands


class WorkQueue:
    """This rank's unfinished parts. Iterating marks each as finished when the next is asked for."""

    def __init__(self, title: str, sizes: Sequence[int], markers: Path, world: World) -> None:
        self.title, self.sizes, self.markers, self.world = title, sizes, markers, world
        finished = world.on_main(self._finished)
        left = [part for part, size in enumerate(sizes) if size and str(part) not in finished]
        self.parts = [left[place] for place in assign([sizes[part] for part in left], world.size)[world.rank]]

    def __iter__(self) -> Iterator[int]:
        """Ends when all ranks have done their parts, however long that takes."""
        total = sum(self.sizes[part] for part in self.parts)
        with Progress(self.title, total, "img", per_count=self.world.size) as progress:
            for part in self.parts:
                if preemption.requested():
                    break
                yield part
                (self.markers / str(part)).touch()
                progress.advance(self.sizes[part])
            if self.world.any(progress.done < total):
                raise Stopped(f"{self.title} has kept its finished parts")

    def _finished(self) -> set[str]:
        self.markers.mkdir(parents=True, exist_ok=True)
        return {marker.name for marker in self.markers.iterdir()}
