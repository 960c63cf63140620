"""The blocks of one identity: finding them, keeping them, and planning their loads and saves."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import MissReason
from ..identity import part_digest
from ..pool.eviction.chain import Chain, Demand
from ..pool.index.table import ROW, Field, Integers, Table
from ..pool.slots.allocator import Slots
from ..pool.store import Store
from . import tails
from .layout import GroupLayout, ModelLayout, Transfer
from .prefetch import Prefetch, Prefetcher
from .prefill_board import PrefillBoard
from .prefix import Prefix
from .stats import Stats
from .tenancy import DEFAULT_TENANCY, Tenancy
from .watcher import BlockWatcher

BlockIds = Mapping[int, int]
"""Some blocks of one group: the engine's id for each, by its index in the request's chain. Indices ascend."""


@dataclass(eq=False)
class SavePlan:
    """Blocks that are on their way to the pool. Hand it to `end_save`, whatever becomes of them."""

    prefix: Prefix
    transfers: list[Transfer]
    start: int  # Where in the prefix its blocks begin.
    is_tail: bool = False


class ModelCache:
    """Comes from `CacheClient.register`. Its identity never changes. Use it from one thread. Lengths count hashes."""

    def __init__(
        self, store: Store, prefetcher: Prefetcher, stats: Stats, namespace: bytes, layout: ModelLayout
    ) -> None:
        self.namespace = namespace
        self.groups = layout.groups
        self.alignment = layout.alignment  # A hit of whole blocks ends on a multiple of this.
        self.has_tails = tails.can_have_tails(layout.groups, layout.alignment)
        self.hit_unit = 1 if self.has_tails else layout.alignment  # Any hit ends on a multiple of this.
        self.is_closed = False
        self._store = store
        self._prefetcher = prefetcher
        self.stats = stats
        self._layout = layout
        self.prefill_board = PrefillBoard(store)
        self._open_saves: set[SavePlan] = set()
        self._saving: dict[tuple[bytes, int, bytes], SavePlan] = {}  # Requests in one batch often share a prefix.
        self._late_reservations: dict[SavePlan, set[Prefix]] = {}  # They need blocks that another request saves.
        self._records_read_at: tuple[int, int] | None = None
        self._num_record_bytes = 0

    def new_prefix(self, variant: object = None, tenancy: Tenancy = DEFAULT_TENANCY) -> Prefix:
        """Return an empty chain. A `variant` has the facts of something that changes KV, such as an adapter."""
        namespace = self.namespace if variant is None else part_digest(self.namespace, variant)
        return Prefix(Chain(self.namespace, *tenancy), namespace, self._layout)

    def new_watcher(self) -> BlockWatcher:
        return BlockWatcher(self._store, self._layout)

    def match(self, prefix: Prefix, start: int, limit: int) -> int:
        """Return the longest cached prefix up to `limit`, counting the blocks before `start` as present."""
        limit = min(limit, len(prefix))
        end = self._store.longest_hit(prefix.index, prefix.keys, start, limit - limit % self.alignment)
        while end % self.alignment and end > start:  # The index knows only the groups' own boundaries.
            end = self._store.longest_hit(prefix.index, prefix.keys, start, end - end % self.alignment)
        return tails.longest_hit(self._store, prefix, start, end, limit) if self.has_tails else end

    def count_stored(self, prefix: Prefix, start: int, end: int) -> int:
        """Return how many blocks between two lengths the pool has, of all groups, whether or not they make a hit."""
        count = 0
        with self._store.attempt() as slots:
            if slots:
                for index, group in enumerate(prefix.index.groups):
                    blocks = range(start // group.stride, end // group.stride)
                    count += int((prefix.index.locate(slots.table, prefix.keys, index, blocks) >= 0).sum())
        return count

    def prefetch(self, prefix: Prefix, start: int, limit: int, *, may_write: bool) -> Prefetch | None:
        """Start to copy the longest hit from the tiers into the pool. Return None if that is not worth waiting for.

        Give the result of `match` as `start`, so that the mover looks only at what is missing.
        With `may_write`, the tiers also get the blocks of this prefix that they lack.
        """
        limit -= limit % self.alignment  # The tiers have only whole blocks.
        if start >= limit or not self._prefetcher.has_tiers:
            return None
        request = 0
        with self._store.attempt() as slots:
            request = prefix.pin_for_fetch(slots.policy) if slots else 0
        return self._prefetcher.start(prefix, start - start % self.alignment, limit, request, may_write=may_write)

    def touch(self, prefix: Prefix, end: int, prompt_end: int, demand: Demand | None = None) -> None:
        """Tell eviction of a new request that has its first `end` blocks. Its prompt could hit up to `prompt_end`.

        Without a `demand`, it asked for all of its blocks.
        """
        demand = demand or Demand(0, 1)
        with self._store.attempt() as slots:
            if slots:
                prefix.admit(slots, min(end, len(prefix)), prompt_end - prompt_end % self.alignment, demand)

    def pin_writer(self, prefix: Prefix, end: int) -> None:
        """Until `touch`, keep the blocks of the request that is about to store this prefix up to `end`."""
        with self._store.attempt() as slots:
            if slots:
                prefix.pin_writer(slots.policy, end)

    def end_handoff(self, prefix: Prefix) -> None:
        """The decoder has what the prefill had reserved for it."""
        with self._store.attempt() as slots:
            if slots:
                prefix.unpin_prefill(slots.policy)

    def unpin(self, prefix: Prefix) -> None:
        """Call this when a request needs nothing more from the pool. Its blocks stay pinned until they are saved."""
        prefix.is_prefilled = True
        self._unpin_if_done(prefix)

    def retain(self, prefix: Prefix) -> None:
        """Call this when a request ends. The time for which it asked its blocks to be kept starts then."""
        if prefix.asks_for_retention and not self.is_closed:
            with self._store.attempt() as slots:
                if slots:
                    prefix.touch_again(slots.table)

    def plan_load(self, prefix: Prefix, blocks: Mapping[int, BlockIds]) -> list[Transfer]:
        """Return the transfers that fill these blocks, given by group. Return none if a block has gone."""
        with self._store.attempt() as slots:
            if slots:
                return self._plan_load(slots.table, prefix, blocks)
        return []

    def plan_tail_load(self, prefix: Prefix, end: int, block_ids: Mapping[int, int]) -> list[Transfer]:
        """Return the transfers that fill each group's block in which a hit ends. Return none if one has gone."""
        with self._store.attempt() as slots:
            if slots:
                prefix.touch_tail(slots.table, end)
                found = list(zip(self.groups, tails.locate(slots.table, prefix, end), strict=True))
                if all(index >= 0 for _, index in found):
                    return [tails.transfer(each, index, prefix, end, block_ids[each.id], None) for each, index in found]
        return []

    def plan_tail_save(self, prefix: Prefix, end: int, block_ids: Mapping[int, int]) -> SavePlan | None:
        """After `plan_save`, choose of each group's block in which `end` lies the ones that the pool lacks."""
        with self._store.attempt() as slots:
            if slots:
                prefix.touch_tail(slots.table, end)
                transfers = [
                    tails.transfer(each, 0, prefix, end, block_ids[each.id], prefix.priorities([end - 1]))
                    for each, index in zip(self.groups, tails.locate(slots.table, prefix, end), strict=True)
                    if index < 0 and (prefix.namespace, each.id, prefix.hashes[end - 1]) not in self._saving
                ]
                return self._open_save(SavePlan(prefix, transfers, end - 1, is_tail=True)) if transfers else None
        return None

    def plan_save(
        self, prefix: Prefix, blocks: Mapping[int, BlockIds], start: int, end: int, prompt_end: int | None
    ) -> SavePlan | None:
        """Touch the new blocks, and choose of those offered the ones that a hit can read and the pool is yet to get.

        The blocks, given by group, are what the request has computed from `start` to `end`. A further save of the same
        span gives no `prompt_end`, and touches nothing.
        """
        blocks = {each.id: _readable(each, blocks.get(each.id, {}), self.alignment) for each in self.groups}
        with self._store.attempt() as slots:
            if slots:
                if prompt_end is not None:
                    prefix.advance(slots, min(end, len(prefix)), prompt_end - prompt_end % self.alignment)
                transfers = self._choose_saves(slots.table, prefix, blocks, self._longest_save(slots, start, end))
                if transfers:
                    return self._open_save(SavePlan(prefix, transfers, start))
                prefix.unpin_if_done(slots.policy)
                return None
        self.stats.count_skipped(sum(map(len, blocks.values())), MissReason.ERROR)
        return None

    def end_save(self, plan: SavePlan, *, has_stored: bool) -> None:
        """Note that a save is over. If it stored any blocks, the tiers get them."""
        self._open_saves.remove(plan)
        for key in _saving_keys(plan):
            self._saving.pop(key, None)
        plan.prefix.num_open_saves -= 1
        reserved = self._late_reservations.pop(plan, set())
        if has_stored and not self.is_closed:
            self._extend_reservations(reserved)
            self._offer(plan)
        self._unpin_if_done(plan.prefix)

    def open_save_starts(self, prefix: Prefix) -> list[int]:
        return [plan.start for plan in self._open_saves if plan.prefix is prefix]

    def offer_unfinished_saves(self) -> None:
        """A script's last saves may be in the pool, with no step left that would report them."""
        for plan in self._open_saves:
            self._offer(plan)

    def close(self) -> None:
        self.is_closed = True
        self.prefill_board.close()

    def _plan_load(self, table: Table, prefix: Prefix, blocks: Mapping[int, BlockIds]) -> list[Transfer]:
        transfers = []
        for group_index, layout in enumerate(self.groups):
            block_ids = blocks.get(layout.id, {})
            found = _locate(table, prefix, group_index, np.fromiter(block_ids, np.int64, len(block_ids)))
            located = dict(zip(block_ids, found.tolist(), strict=True))
            # A chain can have been written by engines of several sizes.
            for layout_index, run in itertools.groupby(block_ids, key=located.__getitem__):
                if layout_index < 0:
                    return []
                indices = list(run)
                hashes = [prefix.hashes[position] for position in _positions(layout, indices)]
                ids = [block_ids[index] for index in indices]
                transfers.append(Transfer(layout.id, layout.shard_counts[layout_index], hashes, ids))
        return transfers

    def _choose_saves(self, table: Table, prefix: Prefix, blocks: Mapping[int, BlockIds], end: int) -> list[Transfer]:
        transfers = []
        for group_index, layout in enumerate(self.groups):
            block_ids = blocks.get(layout.id, {})
            indices = np.fromiter(block_ids, np.int64, len(block_ids))
            fitting = indices[indices < end // layout.group.stride]
            self.stats.count_skipped(len(indices) - len(fitting), MissReason.FULL)
            missing = fitting[self._are_missing(table, prefix, group_index, fitting)].tolist()
            keys = [(prefix.namespace, layout.id, prefix.hashes[each]) for each in _positions(layout, missing)]
            savers = list(map(self._saving.get, keys))
            chosen = [index for index, saver in zip(missing, savers, strict=True) if saver is None]
            if prefix.is_reserved:
                for saver in filter(None, savers):
                    self._late_reservations.setdefault(saver, set()).add(prefix)
            if chosen:
                positions = _positions(layout, chosen)
                hashes = [prefix.hashes[position] for position in positions]
                ids = [block_ids[index] for index in chosen]
                transfers.append(Transfer(layout.id, layout.num_shards, hashes, ids, prefix.priorities(positions)))
        return transfers

    def _are_missing(self, table: Table, prefix: Prefix, group_index: int, indices: Integers) -> NDArray[np.bool_]:
        return _locate(table, prefix, group_index, indices) < 0

    def _extend_reservations(self, prefixes: set[Prefix]) -> None:
        for prefix in prefixes:
            with self._store.attempt() as slots:
                if slots and prefix.is_reserved:
                    prefix.touch_again(slots.table)

    def _unpin_if_done(self, prefix: Prefix) -> None:
        if prefix.is_pinned and not self.is_closed:
            with self._store.attempt() as slots:
                if slots:
                    prefix.unpin_if_done(slots.policy)

    def _open_save(self, plan: SavePlan) -> SavePlan:
        self._open_saves.add(plan)
        self._saving.update(dict.fromkeys(_saving_keys(plan), plan))
        plan.prefix.num_open_saves += 1
        return plan

    def _longest_save(self, slots: Slots, start: int, end: int) -> int:
        """Cut a chain to what the pool can hold, or one rank or group could fill it with parts of no use alone."""
        budget = slots.block_budget()
        is_in_one_part = sum(layout.num_parts for layout in self.groups) == 1
        if is_in_one_part or self._footprint(start, end) < budget // 2:
            return end
        budget -= self._record_bytes(slots.table) + slots.table.bookkeeping_bytes
        ends = range(start, end + 1)
        num_fitting = bisect.bisect_right(ends, budget, key=lambda each: self._footprint(start, each))
        return ends[max(num_fitting - 1, 0)]

    def _record_bytes(self, table: Table) -> int:
        """Return the memory of the pool's records. That reads every row, so it is kept until a record changes."""
        moment = (table.generation, table.header[Field.RECORD_CHANGES])
        if moment != self._records_read_at:
            self._records_read_at = moment
            rows = table.rows
            self._num_record_bytes = int(rows.size[(rows.is_record != 0) & (rows.key != 0)].sum())
        return self._num_record_bytes

    def _footprint(self, start: int, end: int) -> int:
        """Return the memory of the blocks that a save from `start` to `end` writes or keeps, with their rows."""
        total = 0
        for layout in self.groups:
            num_blocks = end // layout.group.stride - layout.group.needed(start).start
            if layout.group.window is not None:
                num_blocks = min(
                    num_blocks, (end // self.alignment - start // self.alignment + 2) * layout.group.window
                )
            if layout.is_recurrent:
                num_blocks = 2  # The last state, and the new one.
            total += num_blocks * (layout.pool_bytes + layout.num_parts * 2 * ROW.itemsize)
        return total

    def _offer(self, plan: SavePlan) -> None:
        if not self._prefetcher.has_tiers or plan.is_tail:
            return
        layouts = {layout.id: layout for layout in self.groups}
        for transfer in plan.transfers:
            for namespace in layouts[transfer.group_id].namespaces(plan.prefix.namespace, transfer.num_shards):
                self._prefetcher.offer(namespace, transfer.hashes)


def _readable(layout: GroupLayout, block_ids: BlockIds, alignment: int) -> BlockIds:
    """Leave out the blocks that lie in no window of a hit. Hits end on multiples of `alignment` only."""
    window = layout.group.window
    period = alignment // layout.group.stride
    if window is None or window >= period:
        return block_ids
    return {index: block_id for index, block_id in block_ids.items() if index % period >= period - window}


def _locate(table: Table, prefix: Prefix, group_index: int, indices: Integers) -> Integers:
    """Return for each block the index of the layout in which the pool has it, or -1."""
    if not len(indices):
        return indices
    span = range(indices.min(), indices.max() + 1)
    return prefix.index.locate(table, prefix.keys, group_index, span)[indices - span.start]


def _positions(layout: GroupLayout, indices: Sequence[int]) -> list[int]:
    """Return where each block's name stands in the chain. A block of several hashes is named by the last."""
    stride = layout.group.stride
    return [(index + 1) * stride - 1 for index in indices]


def _saving_keys(plan: SavePlan) -> list[tuple[bytes, int, bytes]]:
    namespace = plan.prefix.namespace
    return [(namespace, each.group_id, block_hash) for each in plan.transfers for block_hash in each.hashes]
