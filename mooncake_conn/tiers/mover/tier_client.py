"""One tier as the mover's process uses it: lookups, loads, and the copy into the pool."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ...counters import Counters
from ...errors import MissReason
from ...pool import transfer
from ...pool.eviction.policy import Priorities
from ...pool.segments.buffers import Pieces
from ...pool.segments.threads import for_each
from ...pool.slots.lease import BlockBatch, Outcome, WriteLease
from ...pool.store import Store
from .. import blocks
from ..base import Tier, describe
from ..blocks import Name, Payload, UnreadableError
from ..sweep import sweep
from .circuit_breaker import CircuitBreaker
from .lookup_queue import LookupQueue
from .write_queue import WriteQueue

NUM_LOAD_THREADS = 4
IN_PLACE_BATCH_BYTES = 128 << 20  # No buffer holds such a batch, so it can be large.
MAX_SWEEP_PAUSE_SECONDS = 600
SWEEP_SHARE = 0.02  # Of the time. A large folder is swept less often.


class Copied(NamedTuple):
    """What came of copying some payloads into the pool."""

    num_present: int  # The leading payloads that the pool now has.
    num_new: int  # Those of them that it did not have before.
    is_unreadable: bool = False  # Whether it stopped at a block that could not be loaded in place.


class TierClient(CircuitBreaker):
    """A call to a tier may never return, so each runs on another thread. A future's result is None after a fault."""

    def __init__(self, tier: Tier, store: Store, counters: Counters, on_change: Callable[[], None]) -> None:
        super().__init__(tier, counters, on_change)
        self.lookup_queue = LookupQueue(self)
        self.write_queue = WriteQueue(self, store)
        self._store = store
        self._block_bytes = 0  # The size of the last blocks that were loaded.
        self._load_threads = ThreadPoolExecutor(NUM_LOAD_THREADS)

    def start(self) -> None:
        super().start()
        self.write_queue.start()
        if self.tier.is_swept:
            threading.Thread(target=self._keep_sweeping, daemon=True).start()

    def check_overdue(self) -> None:
        super().check_overdue()
        self.write_queue.check_overdue()

    @property
    def can_load_in_place(self) -> bool:
        """Whether blocks are worth reading straight into their slots, which saves a copy."""
        min_bytes = self.tier.batching.min_load_into_bytes
        return min_bytes is not None and self._block_bytes >= max(min_bytes, 1)

    def batch_size(self, max_bytes: int, *, in_place: bool) -> int:
        """Return how many blocks to load in one call. While their size is unknown, that is one."""
        if not self._block_bytes:
            return 1
        wanted_bytes = IN_PLACE_BATCH_BYTES if in_place else self.tier.batching.load_bytes
        num_blocks = round(min(wanted_bytes, max_bytes) / self._block_bytes)
        return max(1, min(blocks.MAX_BATCH_BLOCKS, num_blocks))

    def load(self, names: Sequence[Name], *, in_place: bool) -> Future[Sequence[Payload] | None]:
        """Start to load the blocks. The result leaves out those that are missing or damaged.

        With `in_place` only the headers are read. They come first so that a missing block evicts nothing.
        """
        return self._load_threads.submit(self._load_headers if in_place else self._load, names)

    def start_copy_to_pool(self, payloads: Sequence[Payload], priorities: Priorities) -> Future[Copied | None]:
        """Run `copy_to_pool` on another thread, for payloads that are still in the tier."""
        return self._load_threads.submit(self.copy_to_pool, payloads, priorities)

    def copy_to_pool(self, payloads: Sequence[Payload], priorities: Priorities) -> Copied:
        """Store payloads of one namespace and size, in order, up to the first that finds no room."""
        batch = BlockBatch(
            namespace=payloads[0].name.namespace,
            hashes=[payload.name.block_hash for payload in payloads],
            sizes=[payload.num_bytes for payload in payloads],
        )
        outcome = Outcome()
        is_unreadable = False
        try:
            with transfer.writing(self._store, batch, priorities, outcome) as leases:
                for span, lease in leases:
                    if payloads[0].data is None:
                        lease.commit(self._load_into_slots(payloads[span], lease))
                    else:
                        lease.copy_from([Pieces(payload.data, writable=False) for payload in payloads[span]])
                        lease.commit()
        except UnreadableError:
            is_unreadable = True
        self.write_queue.note_seen(payload.name for payload in payloads)
        num_new = outcome.num_bytes // max(payloads[0].num_bytes, 1)
        self.count(fetched_blocks=num_new, fetched_bytes=outcome.num_bytes)
        if outcome.reason == MissReason.FULL:
            self.warn("room", "had more of a prompt than the pool had room for. If this repeats, resize the pool.")
        return Copied(outcome.num_blocks, num_new, is_unreadable)

    def drop_expired(self, names: Sequence[Name]) -> None:
        self.count(expired_blocks=len(names))
        self._load_threads.submit(self._remove, names)

    def _keep_sweeping(self) -> None:
        ended_at = 0.0
        seconds = 0.0  # That the last sweep took.
        while True:
            time.sleep(1)
            ttl = blocks.ttl_of(self._store)
            began_at = time.monotonic()
            pause = max(min(ttl / 4, MAX_SWEEP_PAUSE_SECONDS), seconds / SWEEP_SHARE)
            if ttl and self.is_live and (not ended_at or began_at >= ended_at + pause):
                self._sweep(ttl)
                ended_at = time.monotonic()
                seconds = ended_at - began_at

    def _sweep(self, ttl: int) -> None:
        try:
            num_removed = sweep(self.tier, lambda stamp: stamp.is_expired(ttl)).num_removed
        except Exception as error:  # Client libraries raise errors of every kind.
            self.warn("sweep", f"keeps its expired blocks, though none is served: {describe(error)}.")
            return
        self.count(expired_blocks=num_removed)
        if num_removed:
            self.write_queue.forget_seen()

    def _load_into_slots(self, payloads: Sequence[Payload], lease: WriteLease) -> list[int]:
        """Read the lease's blocks from the tier into their slots, and return the checksum of each."""
        slots = lease.payloads()
        indices = list(slots)
        checksums = [0] * len(payloads)  # The pool already has those without a slot.

        def load_one(offset: int) -> None:
            index = indices[offset]
            with self.watchdog.due_in(self.tier.url.timeout):
                checksums[index] = blocks.load_payload_into(self.tier, payloads[index].name, slots[index])

        for_each(load_one, len(indices), sum(map(len, slots.values())))
        return checksums

    def _load(self, names: Sequence[Name]) -> Sequence[Payload] | None:
        loaded = self.ask(self.tier.load, names)
        if loaded is None:
            return None
        found = {name: stored for name, stored in zip(names, loaded, strict=True) if stored is not None}
        payloads = []
        damaged = []
        for name, stored in found.items():
            payload = blocks.unpack(name, stored)
            if payload is None:
                damaged.append(name)
            else:
                payloads.append(payload)
        if damaged:
            self._remove_damaged(damaged)
        elif found:
            self._block_bytes = max(map(len, found.values()))
        return payloads

    def _load_headers(self, names: Sequence[Name]) -> Sequence[Payload] | None:
        payloads = []
        with contextlib.suppress(UnreadableError):  # The fetch tries the rest with `_load`, which explains faults.
            for name in names:
                with self.watchdog.due_in(self.tier.url.timeout):
                    payloads.append(blocks.load_header(self.tier, name))
        return payloads if self.is_live else None

    def _remove_damaged(self, names: Sequence[Name]) -> None:
        self.count(damaged_blocks=len(names))
        self.warn(
            "damaged",
            "returned a damaged block, which counts as a miss. If this repeats, check its storage, "
            "and run `mooncake-conn check` on the hosts that write to it.",
        )
        self._remove(names)

    def _remove(self, names: Sequence[Name]) -> None:
        """Delete blocks from the tier, so that they get written again."""
        for start in range(0, len(names) if self.tier.is_writable else 0, blocks.MAX_BATCH_BLOCKS):
            # This fails on a read-only mount, which is no reason to stop reading.
            with contextlib.suppress(Exception), self.watchdog.due_in(self.tier.url.timeout):
                self.tier.remove([name.key for name in names[start : start + blocks.MAX_BATCH_BLOCKS]])
        self.write_queue.forget_seen()
