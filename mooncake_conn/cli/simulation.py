"""Counts a trace's hits at one capacity: under the pool's eviction, and under plain LRU."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np

from ..identity import namespace_digest
from ..pool.eviction.policy import Chain
from ..pool.eviction.shadow_file import Demand, Shadows
from ..pool.eviction.victims import Victims
from ..pool.index.table import Keys, Table, namespace_key
from ..pool.segments.directory import Directory
from ..pool.slots.lease import MAX_LEASE_BLOCKS
from ..settings import MAX_CAPACITY_BYTES, Settings

FACTS = "replay"
_NAMESPACE = namespace_digest(FACTS)


class _BodilessPool:
    """A real table, ranked and evicted by the pool's own code, whose slots have no files."""

    def __init__(self, folder: str, capacity_blocks: int) -> None:
        directory = Directory(Settings(directory=folder))
        self._table = Table.open(directory, MAX_CAPACITY_BYTES)
        self._shadows = Shadows(directory, self._table, lambda _: capacity_blocks)
        self._victims = Victims(self._table, self._shadows)
        self._num_free = capacity_blocks
        self._key = namespace_key(_NAMESPACE)
        record = self._grow()  # A pool's first row describes its model.
        self._table.rows.label(record, _NAMESPACE, b"", is_record=True)
        self._table.rows.publish(record, int(self._key))

    def serve(self, keys: Keys) -> int:
        """Store a request's blocks, and return how many of the leading ones were present."""
        chain = Chain(_NAMESPACE)
        chain.keys = keys
        chain.use(self._table)
        missing: list[int] = np.flatnonzero(chain.refresh(self._table, _NAMESPACE) < 0).tolist()
        self._shadows.note(chain, int(self._key), range(len(keys)), 1, Demand(0, len(keys), 1))
        tick, stamps = chain.priorities()
        row_keys = (keys ^ self._key).tolist()
        for start in range(0, len(missing), MAX_LEASE_BLOCKS):
            batch = missing[start : start + MAX_LEASE_BLOCKS]
            claimed = list(zip(batch, self._claims(tick), strict=False))
            rows = self._table.rows
            for position, slot in claimed:
                rows.stamp[slot] = stamps[position]
                rows.tick[slot] = tick
                rows.publish(slot, row_keys[position])
            if len(claimed) < len(batch):
                break
        return missing[0] if missing else len(keys)

    def _claims(self, tick: int) -> Iterator[int]:
        while self._num_free:
            self._num_free -= 1
            yield self._grow()
        rows = self._table.rows
        for slot, stamp in self._victims.candidates(tick):
            if rows.key.item(slot) and rows.stamp.item(slot) == stamp and rows.tick.item(slot) < tick:
                rows.unindex(slot)
                rows.tick[slot] = tick
                yield slot

    def _grow(self) -> int:
        while True:
            slot = self._table.charge(1)
            if slot is not None:
                return slot
            with self._table.locked() as file:
                self._table.double(file)


def pool_hits(requests: Iterable[Keys], capacity_blocks: int) -> int:
    with tempfile.TemporaryDirectory(prefix="mooncake-conn-replay-") as folder:
        return sum(map(_BodilessPool(folder, capacity_blocks).serve, filter(len, requests)))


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
