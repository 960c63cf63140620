"""One request's blocks, as eviction sees them: it classes them by their past, and keeps their rows up to date."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..index.steps import STEP, steps
from ..index.table import MIN_SLOTS, Field, Integers, Keys, Table, hash_keys, namespace_key
from ..segments.stamp import NO_SALT
from . import history
from .hit_density import CLASS_MASK, FIRST_REQUEST, NUM_CLASSES, SECOND_REQUEST, HitDensity, next_class
from .policy import MAX_CHAIN_BLOCKS, REQUEST_SHIFT, RETURNED, SHARED, Policy, Priorities, pack

RENEWAL_SHARE = 1 / 32  # Of the table's rows, which are evicted before a running request's blocks get a new tick.
PROBE_STRIDE = 32  # One block in so many tells how far another request has refreshed a chain.
SPARE_KEYS = 256  # A growing chain is copied once in so many blocks.

# Flags in the history, above the class and SHARED.
LATE = 64  # The block was in the second half of its request. So a request that gets here goes on with that session.
FORK = 128  # A request has branched off after this block.
MAX_KEPT_FORKS = 4  # Shared prefixes come first in a chain, and each flag splits a run.
_WITH_LATE = bytes(mark | LATE for mark in range(256))


class Demand(NamedTuple):
    """What a request asked the pool for."""

    start: int  # The engine had the blocks before this position.
    block_tokens: int  # Of one position.
    # It goes on with another engine's request, so its hit does not show that a tenant returns.
    is_handoff: bool = False


class Chain:
    """The first block comes first. All parts of one position get the same priority.

    A block that the request gains later takes the request's tick, and so goes before all earlier ones. That protects
    the head without a touch.
    """

    def __init__(self, model: bytes, tenant: bytes = NO_SALT, retain_seconds: int | None = None) -> None:
        """`retain_seconds` counts from each refresh. Zero ends an earlier request's retention."""
        self.tenant = tenant
        self.retain_seconds = retain_seconds
        self.keys: Keys = np.empty(0, np.uint64)
        self.request = 0  # The tick at which it began.
        self.previous_request = 0  # The one that last used the furthest of its known blocks.
        self._buffer = self.keys  # The keys, and room for more. A key that was written never changes.
        self._model_key = namespace_key(model)
        self._marks = b""  # Of the blocks that the history has. Later ones are like the last.
        self._num_returned = 0  # The leading blocks that an earlier request had.
        self._lead = 0.0  # How many more of them hit density would have held than LRU.
        self._generation: int | None = None
        self.tick = 0
        self._num_evictions = 0  # The pool's count when the chain got its tick.
        self._renewed_at = time.time()
        self._pin: tuple[int, int] | None = None  # The pinned request, and the pin's place.

    def follow(self, hashes: Sequence[bytes]) -> None:
        """Add the keys of the hashes that a request has gained since the last call."""
        start = len(self.keys)
        stop = min(len(hashes), MAX_CHAIN_BLOCKS)
        if stop <= start:
            return
        if stop > len(self._buffer):
            self._buffer = np.empty(stop + SPARE_KEYS, np.uint64)
            self._buffer[:start] = self.keys
        self._buffer[start:stop] = hash_keys(hashes[start:stop])
        self.keys = self._buffer[:stop]

    def has_begun(self, table: Table) -> bool:
        return self._generation == table.generation

    def use(self, table: Table) -> None:
        """Advance the clock, and take its tick. The first call begins the request."""
        table.header[Field.CLOCK] += 1
        self.renew(table)
        if not self.has_begun(table):
            self._generation = table.generation
            self.request = self.tick
            self._marks = b""

    @property
    def num_unrecorded(self) -> int:
        return len(self.keys) - len(self._marks)

    def record(self, policy: Policy, block_bytes: float, demand: Demand | None) -> None:
        """Class the blocks that are new to the request, and enter them in the history. Call `use` first."""
        if not self.num_unrecorded:
            return
        start = len(self._marks)
        keys = self.keys[start:] ^ self._model_key
        rows = policy.table.rows
        policy.density.check()
        if not start:
            policy.density.note_request(len(keys), block_bytes)
        runs = history.read(rows, keys, self.request)
        pinned = policy.pinned_requests().tolist() if runs else []
        marks = self._class_known(policy.density, runs, pinned, demand)
        new_class = self._marks[-1] & CLASS_MASK if start else FIRST_REQUEST
        if runs:
            last = runs[-1]
            self.previous_request = self.request - last.age
            new_class = marks[-1] & CLASS_MASK if last.mark & LATE else FIRST_REQUEST
            # A shared system prompt comes back much sooner than a session does.
            if not start and 2 * last.stop >= len(keys):
                policy.density.note_gap(last.age)
            if not start:
                self._num_returned = last.stop
            if last.stop < len(keys):
                marks[-1] |= FORK
                if last.mark & LATE and not last.mark & FORK:
                    policy.set_abandoned(self.previous_request, True)
        policy.density.note_use(new_class, len(keys) - len(marks))
        marks += bytes([new_class]) * (len(keys) - len(marks))
        half = max((len(self.keys) - 1) // 2 - start, 0)
        added = bytes(marks[:half] + marks[half:].translate(_WITH_LATE))
        history.write(rows, keys, added, self.request)
        self._marks += added

    def count_hit(self, policy: Policy, num_blocks: int, *, is_handoff: bool = False) -> bool:
        """Call this after `record`. Return whether the request hit more than the history still knew."""
        policy.density.note_lead(self._lead, is_whole_hit=num_blocks >= self._num_returned)
        self._lead = 0
        had_forgotten = num_blocks > self._num_returned
        self._num_returned = max(self._num_returned, num_blocks)
        if self._num_returned and not is_handoff:
            pool_share = self._num_returned * policy.density["block_bytes"] / policy.table.capacity
            is_regular = self._marks[0] & CLASS_MASK > SECOND_REQUEST
            policy.tenants.note_hit(policy.table.owner_of(self.tenant), pool_share, is_regular=is_regular)
        return had_forgotten

    @property
    def is_pinned(self) -> bool:
        return self._pin is not None

    def pin(self, policy: Policy, request: int = 0, *, is_grace: bool = False) -> None:
        """Pin this request's blocks, or those of another. A chain has one pin, so this ends its last."""
        request = request or self.request
        place = self._pin[1] if self._pin and policy.holds_pin(*self._pin) else None
        self._pin = request, policy.pin(request, place, is_grace=is_grace)

    def pin_writer(self, policy: Policy, position: int) -> None:
        """Pin the blocks of the request that has last had the block at a position."""
        clock = policy.table.header[Field.CLOCK]
        for run in history.read(policy.table.rows, self.keys[position : position + 1] ^ self._model_key, clock):
            self.pin(policy, clock - run.age)

    def unpin(self, policy: Policy) -> None:
        if self._pin:
            self.pin(policy, self._pin[0], is_grace=True)
            self._pin = None

    def renew(self, table: Table) -> None:
        """Take the clock's present tick. The blocks get it when they are refreshed."""
        self.tick = table.header[Field.CLOCK]
        self._num_evictions = table.header[Field.EVICTIONS]

    def must_outrun_expiry(self, table: Table) -> bool:
        """Return true now and then, so that a request which runs for long refreshes its head before that expires."""
        now = time.time()
        is_due = 0 < table.ttl / 4 < now - self._renewed_at
        if is_due:
            self._renewed_at = now
        return is_due

    def has_aged(self, table: Table) -> bool:
        """Return whether so much has happened in the pool that a running request should be renewed.

        It waits for a fixed share of the pool, so renewals cost a few rows for each row that is written or hit,
        however long the requests are.
        """
        if table.header[Field.CLOCK] == self.tick:
            return False
        rows = table.rows
        if table.header[Field.EVICTIONS] - self._num_evictions > rows.count * RENEWAL_SHARE:
            return True
        # Hits push a request towards eviction too.
        ticks = rows.tick[:: rows.count // MIN_SLOTS]
        return bool(4 * np.count_nonzero(ticks > self.tick) > 3 * np.count_nonzero(ticks))

    def num_fresh(self, table: Table, namespaces: Sequence[bytes], positions: slice) -> int:
        """Return how many of the leading blocks another request has given the chain's tick already.

        Requests refresh their chains from the head on, so a sample of the blocks answers for those between them.
        """
        rows = table.rows
        probes = slice(positions.start, positions.stop, positions.step * PROBE_STRIDE)
        slots = rows.find(self._part_keys(namespaces, probes))
        num_probes = len(slots) // len(namespaces)
        stale = np.flatnonzero((slots < 0) | (rows.tick[slots] < self.tick))
        if len(stale):
            num_probes = int((stale % num_probes).min())
        return max(num_probes - 1, 0) * PROBE_STRIDE

    def refresh(self, table: Table, namespaces: Sequence[bytes], positions: slice = slice(None)) -> Integers:
        """Update the rows of the blocks that are present. Return each one's slot or -1, namespace after namespace."""
        slots = table.find_fresh(self._part_keys(namespaces, positions))
        rows = table.rows
        priorities = np.concatenate([self._pack(_as_array(range(len(self.keys))[positions]))] * len(namespaces))
        present = slots >= 0
        found = slots[present]
        # A later request may have used the block while this one ran.
        rows.priority[found] = np.maximum(rows.priority[found], priorities[present])
        rows.tick[found] = np.maximum(rows.tick[found], self.tick)
        self._note_time(table, found)
        return slots

    def let_go(self, table: Table, namespaces: Sequence[bytes], positions: slice) -> None:
        """Age by one tick the blocks that a window has passed, so that the request's later ones can replace them."""
        rows = table.rows
        slots = rows.find(self._part_keys(namespaces, positions))
        slots = slots[slots >= 0]
        slots = slots[rows.tick[slots] == self.tick]
        rows.tick[slots] = max(self.tick - 1, 0)
        rows.priority[slots] -= 1 << REQUEST_SHIFT

    def priorities(self, positions: Sequence[int] | None = None) -> Priorities:
        chosen = range(len(self.keys)) if positions is None else positions
        values = [each for step in steps(len(chosen)) for each in self._pack(np.array(chosen[step], np.int64)).tolist()]
        return Priorities(self.tick, values, self.tenant, self.retain_seconds or 0)

    def _note_time(self, table: Table, slots: Integers) -> None:
        rows = table.rows
        now = int(time.time())
        if self.retain_seconds:
            table.header[Field.RETAINED_UNTIL] = max(table.header[Field.RETAINED_UNTIL], now + self.retain_seconds)
        if self.retain_seconds == 0:
            rows.retained[slots] = 0
        elif table.header[Field.RETAINED_UNTIL]:
            seconds_left = rows.used[slots].astype(np.int64) + rows.retained[slots] - now
            rows.retained[slots] = np.maximum(seconds_left, self.retain_seconds or 0)
        rows.used[slots] = now

    def _class_known(
        self, density: HitDensity, runs: Sequence[history.Run], pinned: list[int], demand: Demand | None
    ) -> bytearray:
        """Count the blocks that have returned, and return their new marks."""
        first_asked = demand.start - len(self._marks) if demand else MAX_CHAIN_BLOCKS
        marks = bytearray()
        # Runs that differ only in their flags are counted together.
        for (age, old_mark), group in itertools.groupby(runs, lambda run: (run.age, run.mark % LATE)):
            old_class = min(old_mark & CLASS_MASK, NUM_CLASSES - 1)
            stop = max(run.stop for run in group)
            num_blocks = stop - len(marks)
            num_asked = min(max(stop - first_asked, 0), num_blocks)
            block_tokens = demand.block_tokens if demand else 0
            self._lead += density.note_return(old_class, age, num_blocks, num_asked, block_tokens)
            mark = next_class(old_class, age, density["log_gap"])
            density.note_use(mark, num_blocks)
            old_request = self.request - age
            if old_request in pinned or (old_mark & SHARED and min(pinned, default=self.request) < old_request):
                mark |= SHARED
            marks += bytes([mark]) * num_blocks
        for run in [run for run in runs if run.mark & FORK][:MAX_KEPT_FORKS]:
            marks[run.stop - 1] |= FORK
        return marks

    def _pack(self, positions: Integers) -> Integers:
        known = np.frombuffer(self._marks or bytes(1), np.uint8)
        marks = known[np.minimum(positions, len(known) - 1)]
        returned = (positions < self._num_returned) * RETURNED
        return pack(self.request, (marks & (CLASS_MASK | SHARED)) + returned, positions)

    def _part_keys(self, namespaces: Sequence[bytes], positions: slice) -> Keys:
        namespace_keys = np.array([namespace_key(namespace) for namespace in namespaces])
        return (namespace_keys[:, None] ^ self.keys[positions]).ravel()


def _as_array(numbers: range) -> Integers:
    # Other numpy functions keep the GIL for up to 500 numbers, but `arange` always gives it up.
    return np.array(numbers, np.int64) if len(numbers) <= STEP else np.arange(numbers.start, numbers.stop, numbers.step)
