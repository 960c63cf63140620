"""The Python API."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Self

import cbor2
import numpy as np

from ..errors import MissReason, PoolError, logger
from ..identity import encode_facts, namespace_digest
from ..settings import Settings
from . import transfer
from .admin import maintenance
from .admin.holder import wait_for_holder
from .admin.records import Record, has_record, write_record
from .eviction.chain import Chain, Demand
from .eviction.policy import MAX_CHAIN_BLOCKS
from .index.prefix_index import Group, PrefixIndex
from .index.steps import steps
from .index.table import Field, hash_keys
from .segments import segment
from .segments.buffers import measure
from .segments.directory import block_name
from .segments.limits import resolve_capacity
from .segments.mapping import Bytes, lend
from .segments.signals import deferred_signals
from .slots.allocator import Slots
from .slots.lease import BlockBatch, MissError, discard, hold
from .store import Store


class Pool:
    """A cache of blocks that all processes naming the same pool share. It outlives them.

    Opening raises SettingError for a wrong setting, and PoolError for a pool that cannot be used.
    After that a fault of the host is a miss and a logged warning. Threads and forked children may
    share one Pool.
    """

    def __init__(
        self,
        pool: str | None = None,
        capacity: int | str | None = None,
        *,
        directory: str | os.PathLike[str] | None = None,
        group: int | str | None = None,
        verify: bool | str = True,
        ttl: float | str | timedelta | None = None,
    ) -> None:
        given = {
            "pool": pool,
            "capacity": capacity,
            "directory": directory,
            "group": group,
            "verify": verify,
            "ttl": ttl,
        }
        self._store = Store(Settings.parse(given))
        self._is_closed = False
        self._reads: deque[tuple[bytes, bytes, Chain]] = deque(maxlen=64)  # A namespace, a last hash, and its chain.
        with self._raising_pool_errors() as store:
            store.attach()

    @property
    def name(self) -> str:
        return self._store.settings.pool

    @property
    def capacity(self) -> int:
        """The bytes that the pool may own on this host, bookkeeping included."""
        with self._raising_pool_errors() as store:
            return store.attach().table.capacity

    @property
    def used_bytes(self) -> int:
        with self._raising_pool_errors() as store:
            return store.attach().table.used_bytes

    def namespace(self, facts: object) -> "Namespace":
        """Return the blocks of whatever these facts describe.

        Different facts never share a block.
        """
        return Namespace(self, facts)

    def resize(self, capacity: int | str) -> None:
        """Change the capacity for every process, and evict down to it."""
        size = Settings.parse({"capacity": capacity}).capacity
        if size is None:
            raise TypeError("Give the new capacity, such as '8GiB'.")
        with self._raising_pool_errors() as store:
            maintenance.resize(store.attach(), resolve_capacity(size, store.directory.path))

    def clear(self) -> int:
        """Drop every block, and return the bytes that the host got back."""
        with self._raising_pool_errors() as store:
            freed = maintenance.clear(store.attach())
        if freed.num_held:
            logger.warning(
                "%d cleared blocks of pool %r stay in memory until their readers end.", freed.num_held, self.name
            )
        return freed.num_bytes

    def destroy(self) -> None:
        """Close the pool and delete all of its files."""
        self.close()
        with self._raising_pool_errors(self._store) as store:
            maintenance.remove(store.directory)

    def close(self) -> None:
        """Detach this process. The blocks stay."""
        self._is_closed = True
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_store(self) -> Store:
        if self._is_closed:
            raise ValueError(f"Pool {self.name!r} is closed. Open it again with Pool().")
        return self._store

    @contextlib.contextmanager
    def _raising_pool_errors(self, store: Store | None = None) -> Iterator[Store]:
        try:
            with deferred_signals():
                yield store or self._open_store()
        except PoolError:
            raise
        except OSError as error:
            raise PoolError(f"Pool {self.name!r} cannot be used: {self._store.explain(error)}") from error


class Namespace:
    """Blocks by hash, from `Pool.namespace`. A chain of hashes lists the first block first.

    A block is a buffer, a strided numpy array, or a list of them.
    """

    def __init__(self, pool: Pool, facts: object) -> None:
        self._pool = pool
        self._digest = namespace_digest(facts)
        self._index = PrefixIndex([Group()], [[[self._digest]]])
        self._record = Record(self._digest, cbor2.loads(encode_facts(facts)), engine={})

    @property
    def digest(self) -> str:
        """The namespace's part in the name of a block's link: `mckv.<pool>.blocks/<digest>.<hash in hex>`."""
        return self._digest.hex()

    def put(self, hashes: Iterable[bytes], blocks: Iterable[object]) -> int:
        """Store a chain, and return how many of its leading blocks are now present.

        Present blocks are only refreshed. A chain that does not fit keeps its head.
        """
        batch, pieces = self._batch(hashes, blocks, writable=False)
        store = self._pool._open_store()
        with deferred_signals(), store.attempt() as slots:
            if slots and batch.hashes:
                chain = self._request(slots, batch, self._take_read(batch.hashes))
                chain.pin(slots.policy)
                try:
                    slots.policy.density.update_if_due()
                    self._store_record(slots)
                    count = -1
                    while True:
                        outcome = transfer.write(store, batch, pieces, chain.priorities())
                        # A holder knows an engine's sizes from its record, but ours only once we have asked.
                        if (
                            outcome.reason != MissReason.FULL
                            or outcome.num_blocks <= count
                            or not wait_for_holder(slots)
                        ):
                            return outcome.num_blocks
                        count = outcome.num_blocks
                finally:
                    chain.unpin(slots.policy)
        return 0

    def match(self, hashes: Iterable[bytes]) -> int:
        """Return how many leading blocks are present. Changes nothing."""
        chain = _checked_hashes(hashes)
        store = self._pool._open_store()
        count = store.longest_hit(self._index, hash_keys(chain), 0, len(chain))
        # The table cannot know of a name that was deleted by hand.
        prefix = block_name(self._digest, b"")
        return store.directory.count_existing(prefix, map(bytes.hex, chain[:count]))

    def get(self, hashes: Iterable[bytes], out: Iterable[object]) -> int:
        """Fill `out`, and return how many leading blocks were read.

        Ignore the content of the other destinations.
        """
        batch, pieces = self._batch(hashes, out, writable=True)
        num_fresh = self._count_fresh(batch.hashes)
        count = transfer.read(self._pool._open_store(), batch[:num_fresh], pieces[:num_fresh]).num_blocks
        self._note_read(batch)
        return count

    @contextlib.contextmanager
    def view(self, block_hash: bytes) -> Iterator[Bytes]:
        """Lend a block's bytes, read-only, with no copy and safe from eviction. Raise KeyError for a miss.

        After the `with` block the array holds zeros.
        """
        block_hash = _checked_hashes([block_hash])[0]
        store = self._pool._open_store()
        with contextlib.ExitStack() as held:
            payload = None
            try:
                with deferred_signals(), store.attempt() as slots:
                    if slots and self._count_fresh([block_hash]):
                        held.callback(self._finish_clearing)
                        file = held.enter_context(hold(slots, self._digest, block_hash))
                        key = segment.key_of(self._digest, block_hash)
                        memory = held.enter_context(lend(file))
                        payload = segment.payload_of(memory, key, verify=store.settings.verify)
                        if payload is None:
                            raise MissError(discard(slots, self._digest, block_hash, file))
            except MissError as miss:
                store.report(miss.reason)
            if payload is None:
                raise KeyError(f"Block {block_hash.hex()} is not in the pool.")
            self._note_read(BlockBatch(self._digest, [block_hash], [len(payload)]))
            yield payload

    def _count_fresh(self, hashes: Sequence[bytes]) -> int:
        """Return how many leading blocks may be read. A read goes by name, and cannot see what has expired."""
        store = self._pool._open_store()
        with store.attempt() as slots:
            if slots and not slots.table.ttl:
                return len(hashes)
        return store.longest_hit(self._index, hash_keys(hashes), 0, len(hashes))

    def _finish_clearing(self) -> None:
        """A `clear` may have come while a view was open."""
        if not self._pool._is_closed:
            with deferred_signals(), self._pool._store.attempt() as slots:
                if slots:
                    maintenance.finish_clearing(slots)

    def _request(self, slots: Slots, batch: BlockBatch, chain: Chain | None) -> Chain:
        """Tell eviction of a request, or of the rest of one. A block counts as one token."""
        is_new = chain is None
        chain = chain or Chain(self._digest)
        chain.follow(batch.hashes)
        # A write evicts nothing with its own tick, so it must not share one with a request that came in between.
        if not chain.has_begun(slots.table) or chain.request != slots.table.header[Field.CLOCK]:
            chain.use(slots.table)
        num_asked = chain.num_unrecorded
        chain.record(slots.policy, segment.slot_bytes(sum(batch.sizes) // len(batch)), Demand(0, 1))
        found = self._refresh(slots, chain)
        num_present = [*found, -1].index(-1)
        if is_new and chain.count_hit(slots.policy, num_present):
            self._refresh(slots, chain)
        slots.policy.density.note_hits(num_asked, max(num_present - (len(found) - num_asked), 0))
        return chain

    def _refresh(self, slots: Slots, chain: Chain) -> list[int]:
        found = (chain.refresh(slots.table, [self._digest], step) for step in steps(len(chain.keys)))
        return [slot for some in found for slot in some.tolist()]

    def _note_read(self, batch: BlockBatch) -> None:
        with self._pool._open_store().attempt() as slots:
            if slots and batch.hashes:
                self._pool._reads.append((self._digest, batch.hashes[-1], self._request(slots, batch, None)))

    def _take_read(self, hashes: Sequence[bytes]) -> Chain | None:
        """A recent `get` and the `put` of the same chain are one request."""
        for read in reversed(self._pool._reads.copy()):
            digest, last_hash, chain = read
            if digest == self._digest and len(chain.keys) <= len(hashes) and hashes[len(chain.keys) - 1] == last_hash:
                with contextlib.suppress(ValueError, IndexError):  # Another thread has just changed the reads.
                    self._pool._reads.remove(read)
                    return chain
        return None

    def _store_record(self, slots: Slots) -> None:
        """Record this namespace's facts, unless the pool has them already."""
        if has_record(slots, self._digest):
            return
        file = write_record(slots, self._record)
        if file is not None:
            file.close()

    def _batch(
        self, hashes: Iterable[bytes], blocks: Iterable[object], *, writable: bool
    ) -> tuple[BlockBatch, list[object]]:
        chain = _checked_hashes(hashes)
        pieces = list(itertools.islice(blocks, len(chain) + 1))
        sizes = measure(pieces, writable=writable)
        if len(pieces) != len(chain):
            count = len(pieces) if len(pieces) < len(chain) else "more"
            raise ValueError(f"There are {len(chain)} hashes and {count} blocks. Give one block for each hash.")
        return BlockBatch(self._digest, chain, sizes), pieces


def _checked_hashes(hashes: Iterable[bytes]) -> list[bytes]:
    if isinstance(hashes, bytes | bytearray | str):
        raise TypeError("Give a list of block hashes, even for one block.")
    chain = list(itertools.islice(hashes, MAX_CHAIN_BLOCKS + 1))
    if len(chain) > MAX_CHAIN_BLOCKS:
        raise ValueError(f"A chain has too many blocks: the limit is {MAX_CHAIN_BLOCKS}. Use larger blocks.")
    kinds = set(map(type, chain)) - {bytes}
    if kinds:
        if np.bytes_ in kinds:
            raise TypeError("numpy drops the zero bytes at the end of a hash. Give a list of bytes.")
        if not all(issubclass(kind, bytes | bytearray | memoryview) for kind in kinds):
            raise TypeError("A block hash must be bytes. For one in hex, use bytes.fromhex().")
        chain = list(map(bytes, chain))
    for length in set(map(len, chain)):
        if not segment.MIN_HASH_BYTES <= length <= segment.MAX_HASH_BYTES:
            raise ValueError(f"A block hash has {length} bytes. Use hashes of 16 to 32 bytes.")
    return chain
