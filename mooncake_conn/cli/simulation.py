"""Counts a trace's hits at one capacity: under the pool's eviction, under plain LRU, and at best."""

import heapq
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from ..identity import namespace_digest
from ..pool.eviction.chain import Chain, Demand
from ..pool.eviction.policy import Policy
from ..pool.eviction.victims import Victims
from ..pool.index.table import Keys, Table, namespace_key
from ..pool.segments.directory import Directory
from ..pool.segments.stamp import NO_SALT
from ..settings import MAX_CAPACITY_BYTES, Settings

FACTS = "replay"
_NAMESPACE = namespace_digest(FACTS)


class SimulatedPool:
    """A real table, ranked and evicted by the pool's own code, whose slots have no files."""

    def __init__(self, folder: str, capacity_blocks: int) -> None:
        self._table = Table.open(Directory(Settings(directory=folder)), MAX_CAPACITY_BYTES)
        self._policy = Policy(self._table)
        self._victims = Victims(self._policy)
        self._block_bytes = MAX_CAPACITY_BYTES / capacity_blocks
        self._num_free = capacity_blocks
        self._key = namespace_key(_NAMESPACE)
        record = self._grow()  # A pool's first row describes its model.
        self._table.rows.label(record, _NAMESPACE, b"")
        self._table.rows.publish(record, int(self._key))

    def serve(self, keys: Keys, tenant: bytes = NO_SALT) -> int:
        """Store a request's blocks as `put` does, and return how many of the leading ones were present."""
        chain = Chain(_NAMESPACE, tenant)
        chain.keys = keys
        chain.use(self._table)
        chain.record(self._policy, self._block_bytes, Demand(0, 1))
        (missing,) = (chain.refresh(self._table, [_NAMESPACE]) < 0).nonzero()
        num_hits = int(missing[0]) if len(missing) else len(keys)
        if chain.count_hit(self._policy, num_hits):
            chain.refresh(self._table, [_NAMESPACE])
        self._policy.density.update_if_due()
        owner = self._table.owner_of(tenant)
        slots = self._acquire(len(missing), chain.request, owner)
        if slots:
            stored = missing[: len(slots)]
            rows = self._table.rows
            rows.priority[slots] = chain.priorities(stored.tolist()).values
            rows.tick[slots] = chain.request
            rows.used[slots] = time.time()
            rows.owner[slots] = owner
            rows.publish_all(slots, keys[stored] ^ self._key)
        chain.pin(self._policy, is_grace=True)
        return num_hits

    def _acquire(self, count: int, tick: int, owner: int) -> list[int]:
        slots = [self._grow() for _ in range(min(count, self._num_free))]
        self._num_free -= len(slots)
        rows = self._table.rows
        rows.tick[slots] = tick
        if len(slots) < count:
            for slot, version in self._victims.candidates(tick, count - len(slots), owner):
                if rows.is_unused(slot, version, tick):
                    rows.key[slot] = 0
                    rows.tick[slot] = tick
                    slots.append(slot)
                    if len(slots) == count:
                        break
        return slots

    def _grow(self) -> int:
        while True:
            slot = self._table.charge(1)
            if slot is not None:
                return slot
            with self._table.locked() as file:
                self._table.double(file)


def pool_hits(requests: Iterable[Keys], capacity_blocks: int) -> int:
    with tempfile.TemporaryDirectory(prefix="mooncake-conn-replay-") as folder:
        return sum(map(SimulatedPool(folder, capacity_blocks).serve, filter(len, requests)))


def lru_hits(requests: Iterable[Keys], capacity_blocks: int) -> int:
    """Count the hits of plain LRU. A request's tail is evicted before its head, as in vLLM's own cache."""
    cache: OrderedDict[int, None] = OrderedDict()
    num_hits = 0
    for request in requests:
        keys = request.tolist()
        num_hits += next((index for index, key in enumerate(keys) if key not in cache), len(keys))
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > capacity_blocks:
            cache.popitem(last=False)
    return num_hits


def optimal_hits(requests: Sequence[Keys], capacity_blocks: int) -> int:
    """Count the hits of Belady's policy, which knows the future: it drops the block whose next use is furthest off."""
    keys = np.concatenate(requests)
    order = np.argsort(keys, kind="stable")
    is_repeated = keys[order[1:]] == keys[order[:-1]]
    next_uses = np.zeros(len(keys), np.int64)
    next_uses[order[:-1][is_repeated]] = order[1:][is_repeated]
    # A block is known by the place of its next use. The heap also has past places, which never come to its top.
    held: set[int] = set()
    furthest: list[int] = []
    num_hits = 0
    start = 0
    for request in requests:
        stop = start + len(request)
        num_held = len(held)
        held.difference_update(range(start, stop))
        num_hits += num_held - len(held)
        for place in filter(None, next_uses[start:stop].tolist()):
            held.add(place)
            heapq.heappush(furthest, -place)
        while len(held) > capacity_blocks:
            held.remove(-heapq.heappop(furthest))
        start = stop
    return num_hits
