"""How a model's blocks are stored: in one part for each cache group, pipeline stage and range of heads."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..identity import part_digest
from ..pool.eviction.policy import Priorities
from ..pool.index.prefix_index import Group, PrefixIndex
from ..pool.segments.segment import slot_bytes

MAX_SHARDS = 16  # The largest tensor parallel size whose blocks other sizes look for.
MAX_CACHED_INDEXES = 1024

Part = tuple[int, int, int]
"""A cache group's id, a pipeline stage and a shard."""


@functools.lru_cache(maxsize=4096)
def part_namespace(namespace: bytes, group_id: int, stage: int, shard: int, num_shards: int) -> bytes:
    """Return where one of `num_shards` equal ranges of a group's heads is stored, for one pipeline stage's layers."""
    return part_digest(namespace, [group_id, stage, shard, num_shards])


@dataclass(frozen=True)
class GroupLayout:
    """The parts in which the blocks of one cache group are stored."""

    id: int  # The engine's number for the group.
    group: Group
    block_bytes: Mapping[int, int]  # Of one shard, by each pipeline stage that has layers in the group.
    num_shards: int = 1  # Fewer than the ranks, if some hold equal bytes.
    num_heads: int = 0  # Any divisor is a possible number of shards. Zero if the group does not split by head.
    is_recurrent: bool = False
    # Each stage and shard that this host stores, if the engine has ranks on others too.
    own_parts: Sequence[tuple[int, int]] | None = None

    @functools.cached_property
    def shard_counts(self) -> list[int]:
        """Every number of shards that this engine can read, its own first."""
        candidates = range(1, min(self.num_heads, MAX_SHARDS) + 1)
        divisors = [count for count in candidates if self.num_heads % count == 0]
        return list(dict.fromkeys([self.num_shards, *divisors]))

    @functools.cached_property
    def num_parts(self) -> int:
        return len(self._parts(self.num_shards))

    @functools.cached_property
    def pool_bytes(self) -> int:
        """The memory that all parts of one block take in the pool."""
        return sum(slot_bytes(self.block_bytes[stage]) for stage, _ in self._parts(self.num_shards))

    def namespaces(self, namespace: bytes, num_shards: int) -> list[bytes]:
        """Return the namespaces that must all hold a block that is stored in so many shards."""
        return [
            part_namespace(namespace, self.id, stage, shard, num_shards) for stage, shard in self._parts(num_shards)
        ]

    def only(self, parts: Iterable[Part]) -> "GroupLayout":
        """Return this group with only some of its parts. No other number of shards can be seen whole then."""
        own_parts = sorted((stage, shard) for group_id, stage, shard in parts if group_id == self.id)
        block_bytes = {stage: self.block_bytes[stage] for stage, _ in own_parts}
        return replace(self, block_bytes=block_bytes, num_heads=0, own_parts=own_parts)

    def _parts(self, num_shards: int) -> Sequence[tuple[int, int]]:
        return self.own_parts or list(itertools.product(self.block_bytes, range(num_shards)))


class Transfer(NamedTuple):
    """Some blocks of one cache group, to be copied between the pool and the engine's KV cache."""

    group_id: int
    num_shards: int  # How the pool holds them, which may differ from how this engine does.
    hashes: Sequence[bytes]
    block_ids: Sequence[int]  # Where the engine holds them.
    priorities: Priorities | None = None  # For a save.


class ModelLayout:
    """All the cache groups that a hit needs."""

    def __init__(self, groups: Sequence[GroupLayout], alignment: int = 1) -> None:
        self.groups = groups
        self.alignment = math.lcm(alignment, *(each.group.stride for each in groups))
        # What the pool takes for one hash of a chain, and for the recurrent states at one length.
        self.position_bytes = sum(each.pool_bytes / each.group.stride for each in groups if not each.is_recurrent)
        self.state_bytes = sum(each.pool_bytes for each in groups if each.is_recurrent)
        self.index = functools.lru_cache(MAX_CACHED_INDEXES)(self._make_index)

    @property
    def least_hit_bytes(self) -> int:
        """The memory that the shortest possible hit takes in the pool."""
        return sum(len(each.group.needed(self.alignment)) * each.pool_bytes for each in self.groups)

    @property
    def slot_sizes(self) -> list[int]:
        return sorted({slot_bytes(size) for each in self.groups for size in each.block_bytes.values()})

    @property
    def bytes_per_hash(self) -> float:
        """The KV that one more hash's tokens add. A recurrent state does not grow with them."""
        growing = [each for each in self.groups if not each.is_recurrent]
        return sum(each.num_shards * sum(each.block_bytes.values()) / each.group.stride for each in growing)

    def _make_index(self, namespace: bytes) -> PrefixIndex:
        layouts = [[each.namespaces(namespace, count) for count in each.shard_counts] for each in self.groups]
        return PrefixIndex([each.group for each in self.groups], layouts)
