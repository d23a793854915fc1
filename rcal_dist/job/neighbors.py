"""Search for every row's neighbors, and join the rows into groups. Ranks split the rows, then the cells."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from rcal_dist.console import Progress
from rcal_dist.data.dataset import Dataset
from rcal_dist.distributed import preemption
from rcal_dist.distributed.work_queue import assign
from rcal_dist.distributed.world import World
from rcal_dist.method.audit.space import AllReduce, Embeddings, fit_space, read
from rcal_dist.method.groups import graph
from rcal_dist.method.groups.graph import Floats, Graph, Ints
from rcal_dist.method.groups.grouping import Clues, Groups, find_groups
from rcal_dist.storage.quality_file import Quality
from rcal_dist.storage.rows import create_rows, open_rows, write_rows

LONGEST_NUMBER = 20


def clues_of(dataset: Dataset, labels: Ints, quality: Quality) -> Clues:
    orders = [in_order_of(dataset.table(["key"])["key"]), np.argsort(dataset.column("place"), kind="stable")]
    return Clues(labels, orders, dataset.column("hash"), dataset.column("group"), quality.thumbnail)


def in_order_of(names: pa.Array | pa.ChunkedArray) -> Ints:
    """With frame_9 before frame_10."""
    padded = pc.replace_substring_regex(
        names.cast(pa.large_string()), r"(\d+)", r"%s\1" % ("0" * LONGEST_NUMBER)
    )
    return (
        pc.sort_indices(pc.replace_substring_regex(padded, rf"0*(\d{{{LONGEST_NUMBER},}})", r"\1"))
        .to_numpy()
        .astype(np.intp)
    )


def group_rows(embeddings: Embeddings, clues: Clues, scratch: Path, world: World) -> tuple[Groups, Ints]:
    """On every rank. Also gives each row's nearest cells. Only a few numbers a row are held in memory."""
    total = world.stoppable_sum("the search for neighbors")
    points = _project(embeddings, scratch / "points.npy", world, total)
    centres = world.on_main(lambda: graph.cell_centres(points, seed=0))
    cells = np.zeros((len(points), min(graph.CELLS_A_ROW, len(centres))), np.int32)
    for rows in world.own_rows(len(points)).split(graph.BLOCK_ROWS):
        cells[rows.numpy()] = graph.nearest_cells(points[rows.numpy()], centres)
    cells = total(torch.from_numpy(cells)).numpy()
    found = Graph(*(total(torch.from_numpy(each)).numpy() for each in _search(points, cells, world)))
    return world.on_main(lambda: find_groups(points, found, clues)), cells


def _project(embeddings: Embeddings, path: Path, world: World, total: AllReduce) -> Floats:
    own = world.own_rows(len(embeddings))
    space = fit_space(embeddings, own, total, seed=0)
    world.on_main(lambda: path.unlink(missing_ok=True))
    world.on_main(lambda: create_rows(path, len(embeddings), graph.width(space), np.float32))
    for rows in filter(len, own.split(graph.BLOCK_ROWS)):
        write_rows(path, int(rows[0]), graph.project(space, read(embeddings, rows)))
    world.barrier()
    return np.asarray(open_rows(path))


def _search(points: Floats, cells: Ints, world: World) -> Graph:
    """Zeros for the rows of other ranks."""
    found, searches = Graph.blank(len(points)), list(graph.searches(cells))
    own = assign([len(rows) * len(among) for rows, among in searches], world.size)[world.rank]
    with Progress(
        "neighbors", sum(len(searches[i][0]) for i in own), "img", of_all_ranks=len(points)
    ) as progress:
        for rows, among in (searches[i] for i in own if not preemption.requested()):
            for column, values in zip(found, graph.search(points, rows, among), strict=True):
                column[rows] = values
            progress.advance(len(rows))
    return found
