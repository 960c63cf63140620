"""Turns a request's block tables into the transfers of a load or a save."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from mooncake_conn.pool.segment import slot_bytes
from mooncake_conn.pool.slots import Slots
from mooncake_conn.pool.table import ROW, Table, table_bytes

from .catalog import Catalog, Tracked
from .compat import NULL_BLOCK, RECURRENT
from .jobs import Job, Transfer

Blocks = list[tuple[int, int]]  # Each one's place in its group's block table, and its id.


def held_blocks(block_table: Sequence[int], places: range) -> Blocks:
    """Leave out what a sliding window has passed."""
    return [(place, block_table[place]) for place in places if block_table[place] != NULL_BLOCK]


class Planner:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._is_in_one_part = sum(parts.shards * len(parts.block_bytes) for parts in catalog.parts) == 1
        self._saving: set[tuple[bytes, int, bytes]] = set()  # Siblings in one batch often share a prefix.

    def plan_load(self, table: Table, tracked: Tracked, wanted: Iterable[Blocks]) -> list[Transfer]:
        """Return nothing if a block has gone since the lookup."""
        transfers = []
        for index, blocks in enumerate(wanted):
            located = self._locate(table, tracked, index, blocks)
            for shards, run in itertools.groupby(zip(located, blocks, strict=True), key=lambda pair: pair[0]):
                if not shards:
                    return []
                places, block_ids = zip(*(block for _, block in run), strict=True)
                transfers.append(Transfer(index, shards, self._names(tracked, index, places), block_ids))
        return transfers

    def longest_save(self, slots: Slots, start: int, end: int) -> int:
        """Cut a chain to what the pool can hold, or one rank or group could fill it with parts of no use alone."""
        budget = slots.block_budget()
        if self._footprint(start, end) < budget // 2 or self._is_in_one_part:
            return end
        rows = slots.table.rows
        budget -= int(rows.size[rows.is_record != 0].sum()) + table_bytes(rows.count)
        ends = range(start, end + 1)
        return ends[max(bisect.bisect_right(ends, budget, key=lambda each: self._footprint(start, each)) - 1, 0)]

    def _footprint(self, start: int, end: int) -> int:
        """The memory of the blocks that a save from `start` to `end` writes or keeps, with their rows in the table."""
        total = 0
        for parts in self._catalog.parts:
            first = parts.group.needed(start).start
            count = 2 if parts.kind == RECURRENT else end // parts.group.stride - first
            total += (
                count * parts.shards * sum(slot_bytes(size) + 2 * ROW.itemsize for size in parts.block_bytes.values())
            )
        return total

    def plan_save(self, table: Table, tracked: Tracked, offered: Iterable[Blocks]) -> list[Transfer]:
        """Choose the blocks that are neither stored nor on their way."""
        transfers = []
        for index, blocks in enumerate(offered):
            names = self._names(tracked, index, [place for place, _ in blocks])
            located = self._locate(table, tracked, index, blocks)
            chosen = [
                (name, *block)
                for name, block, shards in zip(names, blocks, located, strict=True)
                if not shards and (tracked.base, index, name) not in self._saving
            ]
            if chosen:
                hashes, places, block_ids = zip(*chosen, strict=True)
                stamps = tracked.chain.priorities(self._positions(index, places))
                transfers.append(Transfer(index, self._catalog.parts[index].shards, hashes, block_ids, stamps))
        self._saving.update((tracked.base, each.group, name) for each in transfers for name in each.hashes)
        return transfers

    def end_save(self, job: Job) -> None:
        self._saving.difference_update((job.base, each.group, name) for each in job.transfers for name in each.hashes)

    def _locate(self, table: Table, tracked: Tracked, index: int, blocks: Blocks) -> list[int]:
        if not blocks:
            return []
        first = blocks[0][0]
        found = self._catalog.locate(table, tracked, index, range(first, blocks[-1][0] + 1)).tolist()
        return [found[place - first] for place, _ in blocks]

    def _positions(self, index: int, places: Sequence[int]) -> list[int]:
        stride = self._catalog.groups[index].stride
        return [(place + 1) * stride - 1 for place in places]

    def _names(self, tracked: Tracked, index: int, places: Sequence[int]) -> list[bytes]:
        return [tracked.request.block_hashes[tracked.shift + each] for each in self._positions(index, places)]
