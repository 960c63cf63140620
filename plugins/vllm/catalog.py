"""Which of a request's blocks the pool has, in every rank's part and under any tensor parallel size."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mooncake_conn.pool.eviction import MAX_CHAIN_BLOCKS, Chain
from mooncake_conn.pool.index import Group, alignment, longest_prefix
from mooncake_conn.pool.segment import slot_bytes
from mooncake_conn.pool.table import Integers, Table, namespace_key

from .jobs import Adapter, part_namespace

MAX_SHARDS = 16  # Of the other engines whose blocks we look for.


@dataclass(frozen=True)
class Parts:
    """The parts that one cache group's block is stored in."""

    kind: str
    group: Group
    block_bytes: Mapping[int, int]  # Of one shard, by each pipeline stage that has layers in the group.
    shards: int
    heads: int = 0  # As in `Split`.

    @functools.cached_property
    def splits(self) -> list[int]:
        """Every number of shards that we can read, our own first."""
        others = [count for count in range(1, min(self.heads, MAX_SHARDS) + 1) if self.heads % count == 0]
        return list(dict.fromkeys([self.shards, *others]))


@dataclass(eq=False)
class Tracked:
    """A request, as the cache knows it. Lengths count hashes, unless their names say otherwise."""

    request: Any
    base: bytes
    chain: Chain
    adapter: Adapter | None = None
    max_length: int = MAX_CHAIN_BLOCKS
    shift: int = 0  # A block is named by the hash this far after its own.
    max_load_tokens: int = sys.maxsize  # Beyond what vLLM's own cache has.
    max_save_tokens: int = sys.maxsize  # From the start of the prompt.
    seen_splits: set[int] = field(default_factory=set)
    may_save: bool = True

    # Its progress. A preemption starts a new epoch, with a new lookup and new saves.
    epoch: int = -1
    num_local_tokens: int = 0
    oldest_step: int = 0
    is_admitted: bool = False
    has_loaded: bool = False
    has_fetched: bool = False
    ticket: Any = None
    num_planned: int = 0  # The blocks before this have been considered for saving.
    num_announced: int = 0
    num_saving: int = 0  # Jobs under way.

    @property
    def length(self) -> int:
        return max(0, min(len(self.request.block_hashes) - self.shift, self.max_length))

    def names(self) -> list[bytes]:
        names: list[bytes] = self.request.block_hashes[self.shift : self.shift + self.length]
        self.chain.follow(names)
        return names


class Catalog:
    def __init__(self, parts: Sequence[Parts], hash_block_size: int) -> None:
        self.parts = parts
        self.hash_block_size = hash_block_size
        self.groups = [each.group for each in parts]
        self.alignment = alignment(self.groups)

    def namespaces(self, base: bytes, index: int, shards: int) -> Sequence[bytes]:
        return _namespaces(base, index, tuple(self.parts[index].block_bytes), shards)

    def num_blocks(self, start: int, end: int) -> int:
        return sum(end // group.stride - start // group.stride for group in self.groups)

    def least_hit_bytes(self) -> int:
        """Return the memory that the shortest possible hit takes in the pool, over all ranks and groups."""
        total = 0
        for parts in self.parts:
            num_blocks = len(parts.group.needed(self.alignment))
            total += num_blocks * parts.shards * sum(map(slot_bytes, parts.block_bytes.values()))
        return total

    def locate(self, table: Table, tracked: Tracked, index: int, blocks: range, *, explore: bool = False) -> Integers:
        """Return for each block the number of shards in which it is whole, or 0. Changes nothing in the pool.

        Unless told to explore, look only under our own split and those that this request has met.
        """
        keys = tracked.chain.keys[self.groups[index].positions(blocks)]
        found = np.zeros(len(keys), np.int64)
        for shards in self._splits(tracked, index, explore=explore):
            wanted = np.flatnonzero(found == 0)
            for namespace in self.namespaces(tracked.base, index, shards):
                if len(wanted):
                    wanted = wanted[table.rows.find(keys[wanted] ^ namespace_key(namespace)) >= 0]
            if len(wanted):
                found[wanted] = shards
                tracked.seen_splits.add(shards)
        return found

    def longest_hit(self, table: Table, tracked: Tracked, start: int, limit: int) -> int:
        """Given that the engine has all before `start`."""
        present = []
        for index, group in enumerate(self.groups):
            blocks = range(start // group.stride, limit // group.stride)
            found = self.locate(table, tracked, index, blocks, explore=True)
            present.append(np.concatenate([np.ones(blocks.start, np.bool_), found > 0]))
        return longest_prefix(self.groups, present, limit)

    def refresh(self, table: Table, tracked: Tracked, end: int) -> None:
        """Restamp what a hit of this length needs, and what the same prompt would need."""
        prompt_end = (tracked.request.num_prompt_tokens - 1) // self.hash_block_size - tracked.shift
        for index, group in enumerate(self.groups):
            ends = {end} if group.window is None else {end, min(end, prompt_end // self.alignment * self.alignment)}
            for blocks in filter(None, map(group.needed, ends)):
                for shards in self._splits(tracked, index, explore=False):
                    for namespace in self.namespaces(tracked.base, index, shards):
                        tracked.chain.refresh(table, namespace, group.positions(blocks))

    def _splits(self, tracked: Tracked, index: int, *, explore: bool) -> list[int]:
        parts = self.parts[index]
        return [each for each in parts.splits if explore or each == parts.shards or each in tracked.seen_splits]


@functools.lru_cache(maxsize=4096)
def _namespaces(base: bytes, index: int, stages: tuple[int, ...], shards: int) -> Sequence[bytes]:
    return [part_namespace(base, index, stage, shard, shards) for stage in stages for shard in range(shards)]
