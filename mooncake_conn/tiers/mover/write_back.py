"""Gives a tier the blocks of a request's prefix that it lacks. One that lost a chain's head cannot serve the rest.

A prefix is offered in runs of blocks. A hash stands for all the blocks before it, so a run is remembered by its last
one, and a request costs no work for the blocks of a run that was offered lately.
"""

from collections.abc import Iterator

from ...pool.index.table import Keys, Table
from ..blocks import Name
from .ipc import FetchRequest
from .write_queue import WriteQueue

RUN_BLOCKS = 64


def write_back(queue: WriteQueue, table: Table, request: FetchRequest, keys: Keys, end: int) -> None:
    """Offer what the pool has of a hit of length `end`, first block first, until the queue has no room."""
    index = request.index
    for group_index, group in enumerate(index.groups):
        layouts = index.layouts[group_index]
        for run in _runs(group.needed(end)):
            hashes = request.hashes[group.positions(run)]
            run_name = Name(layouts[0][0], hashes[-1])
            if queue.is_run_offered(run_name):
                continue
            layout_indices = index.locate(table, keys, group_index, run).tolist()
            names = [
                Name(namespace, block_hash)
                for block_hash, layout_index in zip(hashes, layout_indices, strict=True)
                if layout_index >= 0
                for namespace in layouts[layout_index]
            ]
            if not queue.offer_unseen(names):
                return
            if len(run) == RUN_BLOCKS:
                queue.note_run_offered(run_name)


def _runs(blocks: range) -> Iterator[range]:
    """Cut the blocks at multiples of RUN_BLOCKS, so that requests with one prefix have the same runs."""
    start = blocks.start
    while start < blocks.stop:
        stop = min(blocks.stop, start - start % RUN_BLOCKS + RUN_BLOCKS)
        yield range(start, stop)
        start = stop
