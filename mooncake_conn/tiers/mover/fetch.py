"""One request's fetch: find the longest hit that the pool and the tiers can serve together, and copy what it needs.

A block that has not been looked up counts as present. Each round looks up or copies some blocks of the longest hit
under that assumption. So the hit only ever shrinks, and a plain miss costs one lookup.
"""

import contextlib
import enum
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from ...identity import MODEL_DIGEST_BYTES
from ...pool.eviction.chain import Chain
from ...pool.index.prefix_index import longest_prefix
from ...pool.segments.directory import TABLE_NAME
from ...pool.store import Store
from .. import blocks, locks
from ..blocks import Name, Payload
from .block_states import ABSENT, IN_POOL, IN_TIER, MAX_KEYS_PER_LOOKUP, UNKNOWN, BlockStates, Part
from .fetch_limiter import FetchLimiter
from .ipc import FetchRequest
from .tier_client import Copied, TierClient
from .write_back import write_back

T = TypeVar("T")

LOOKUP_GROWTH = 16  # Each lookup asks about this many times the blocks of the last.
LOOKUP_SHARE = 0.4  # Lookups stop after this share of the time, since a shorter hit is better than none.
LOCK_POLL_SECONDS = 0.002


class Load(NamedTuple):
    """A batch that one tier is loading."""

    client: TierClient
    parts: list[Part]
    in_place: bool
    future: Future[Sequence[Payload] | None]


class Ending(enum.Enum):
    """How the copy of one batch ended."""

    COPIED = enum.auto()
    NO_ROOM = enum.auto()
    BLOCK_FAILED = enum.auto()
    BLOCK_EXPIRED = enum.auto()
    TIER_FAILED = enum.auto()


class Fetch:
    def __init__(
        self, store: Store, clients: Sequence[TierClient], limiter: FetchLimiter, request: FetchRequest, deadline: float
    ) -> None:
        self.deadline = deadline
        self._is_cancelled = False
        self._store = store
        self._limiter = limiter
        self._request = request
        self._all_clients = clients
        self._clients = [client for client in clients if client.is_wanted]  # Those that have not failed this fetch.
        any_namespace = next(itertools.chain(*request.index.layouts[0]))
        self._chain = Chain(any_namespace[:MODEL_DIGEST_BYTES], request.tenant)
        self._chain.follow(request.hashes[: request.limit])
        self._limit = len(self._chain.keys)
        self._groups = [
            BlockStates(group, layouts, request.hashes[: self._limit], request.start)
            for group, layouts in zip(request.index.groups, request.index.layouts, strict=True)
        ]
        self._sources: dict[Name, TierClient] = {}
        self._failed_sources: dict[Name, list[TierClient]] = {}
        self._first_asked_at: dict[TierClient, float] = {}
        self._followed: Name | None = None  # The last block for which it has waited on another fetch.
        self._has_turn = False
        self._has_copied = False
        self._may_load_in_place = True

    def cancel(self) -> None:
        self._is_cancelled = True
        self.deadline = 0.0

    def run(self) -> None:
        with contextlib.ExitStack() as held:
            self._run_rounds(held)

    def write_back(self) -> None:
        """Offer the tiers the prefix that the pool has."""
        end = self._longest_hit(IN_POOL)
        with self._store.attempt() as slots:
            for client in self._all_clients:
                if slots and client.is_live and client.tier.is_writable:
                    write_back(client.write_queue, slots.table, self._request, self._chain.keys, end)

    def _run_rounds(self, held: contextlib.ExitStack) -> None:
        self._look_in_pool()
        blocks_per_lookup = 1
        first_answer_at = None
        while self._clients and not self._is_cancelled:
            end = self._longest_hit(UNKNOWN)
            if end <= self._request.start:
                return
            unknown = [part for states in self._groups for part in states.parts_to_look_up(end, blocks_per_lookup)]
            is_short_lookup = bool(unknown) and blocks_per_lookup < MAX_KEYS_PER_LOOKUP
            if not (is_short_lookup or self._has_turn):
                found = self._parts_to_copy(end)
                if not (unknown or found):
                    return
                self._wait_for_turn(found, held)
                self._look_in_pool()
                first_answer_at = None
                if not self._has_turn:
                    blocks_per_lookup = 1  # Another fetch has had the shared blocks, and the next may be a miss.
                continue
            if unknown:
                self._look_in_tiers(unknown)
                blocks_per_lookup = min(blocks_per_lookup * LOOKUP_GROWTH, MAX_KEYS_PER_LOOKUP)
                # Time counts from the first answer, which may have waited for a tier to start.
                first_answer_at = first_answer_at or time.monotonic()
                self._stop_lookups_if_late(first_answer_at)
                continue
            with self._lock_hit(end):
                self._look_in_pool()  # Another mover may have copied some of it meanwhile.
                should_retry = self._copy_hit(end)
            if not should_retry:
                return

    def _wait_for_turn(self, found: Sequence[Part], held: contextlib.ExitStack) -> None:
        """Wait for a turn, or else for the fetch that is already copying the first block that was found.

        It waits for each block only once. So if that fetch copies nothing, those that waited do not form a queue.
        """
        began_at = time.monotonic()
        time_left = max(0.0, self.deadline - began_at)
        leader = None
        if found and found[0].name != self._followed:
            leader = self._limiter.lead(found[0].name, held)
        if leader:
            self._followed = found[0].name
            leader.wait(time_left / 2)
        elif self._limiter.take(time_left, held):
            self._has_turn = True
        else:
            while self._clients:
                self._count_timeout(self._clients.pop())
        waited = time.monotonic() - began_at
        for client in self._first_asked_at:
            self._first_asked_at[client] += waited  # This wait is no tier's fault.

    def _longest_hit(self, min_state: int) -> int:
        present = [states.are_at_least(min_state) for states in self._groups]
        return longest_prefix(self._request.index.groups, present, self._limit)

    def _parts_to_copy(self, end: int) -> list[Part]:
        return [part for states in self._groups for part in states.parts_to_copy(end)]

    def _look_in_pool(self) -> None:
        with self._store.attempt() as slots:
            if slots:
                for states in self._groups:
                    states.look_in_pool(slots.table, self._chain.keys)

    def _look_in_tiers(self, parts: list[Part]) -> None:
        """Ask each tier in order about the parts that no earlier one has. What none has is absent."""
        for client in list(self._clients):
            asked = [part for part in parts if client not in self._failed_sources.get(part.name, ())]
            if not asked:
                continue
            if not client.wait_for_start(self._time_left(client, leave_half=True)):
                if client.is_starting:
                    self._count_timeout(client)
                self._clients.remove(client)
                continue
            future = client.lookup_queue.submit([part.name for part in asked])
            found = self._wait_for(client, future, leave_half=True)
            for part in itertools.compress(asked, found or ()):
                part.mark(IN_TIER)
                self._sources[part.name] = client
            parts = [part for part in parts if part.state == UNKNOWN]
        for part in parts:
            part.mark(ABSENT)

    def _stop_lookups_if_late(self, began_at: float) -> None:
        if time.monotonic() - began_at > LOOKUP_SHARE * (self.deadline - began_at):
            for states in self._groups:
                if states.group.window is None:  # A window must still be found for the shorter hit.
                    states.mark_unknown_as_absent()

    @contextlib.contextmanager
    def _lock_hit(self, end: int) -> Iterator[None]:
        """Wait while another mover of this pool copies the same hit. It may be stopped, so it gets half of the time."""
        began_at = time.monotonic()
        with contextlib.ExitStack() as held:
            with self._store.attempt() as slots:
                if slots:
                    byte = locks.fetch_byte(slots.table, self._request.hashes[end - 1])
                    table = held.enter_context(slots.directory.open(TABLE_NAME))
                    while not locks.try_lock(table, byte) and time.monotonic() < (began_at + self.deadline) / 2:
                        time.sleep(LOCK_POLL_SECONDS)
            yield

    def _copy_hit(self, end: int) -> bool:
        """Copy a hit's blocks, first block first. Return whether one failed, so that another round may do better."""
        parts = self._parts_to_copy(end)
        if not parts or not self._protect(end):
            return False
        max_batch_bytes = blocks.max_locked_bytes(self._store)
        waiting = deque(sorted(parts, key=lambda part: part.position))
        loads: deque[Load] = deque()
        try:
            while (waiting or loads) and not self._is_cancelled:
                self._load_ahead(waiting, loads, max_batch_bytes)
                load = loads.popleft()
                match self._copy_batch(load):
                    case Ending.NO_ROOM:
                        return False
                    case Ending.TIER_FAILED:
                        self._look_elsewhere(load.client, parts)
                        return True
                    case Ending.BLOCK_EXPIRED:
                        # The later blocks are about as old. The engine's saves would skip them while they are there.
                        load.client.drop_expired([part.name for part in self._undelivered(load.client, parts)])
                        self._look_elsewhere(load.client, parts)
                        return True
                    case Ending.BLOCK_FAILED if load.in_place:
                        self._may_load_in_place = False  # A plain load tells a missing block from a damaged one.
                        return True
                    case Ending.BLOCK_FAILED:
                        self._look_elsewhere(load.client, load.parts)
                        return True
            return False
        finally:
            for load in loads:
                load.future.cancel()

    def _protect(self, end: int) -> bool:
        """Refresh the pool's part of this hit, so that copying the rest cannot evict it. Return whether it worked."""
        with self._store.attempt() as slots:
            if slots:
                self._chain.use(slots.table)
                self._chain.request = self._request.request or self._chain.request
                for states in self._groups:
                    positions = states.group.positions(states.group.needed(end))
                    for namespace in itertools.chain(*states.layouts):
                        self._chain.refresh(slots.table, [namespace], positions)
                return True
        return False

    def _load_ahead(self, waiting: deque[Part], loads: deque[Load], max_batch_bytes: int) -> None:
        """Turn the first parts that wait into loads, as many as their tier wants under way."""
        while waiting:
            client = self._sources[waiting[0].name]
            in_place = self._may_load_in_place and client.can_load_in_place
            max_loads = 1 if in_place else client.tier.batching.num_loads_ahead
            if loads and len(loads) >= max_loads:
                return
            batch_size = client.batch_size(max_batch_bytes, in_place=in_place)
            parts: list[Part] = []
            while waiting and len(parts) < batch_size and self._sources[waiting[0].name] is client:
                parts.append(waiting.popleft())
            future = client.load([part.name for part in parts], in_place=in_place)
            loads.append(Load(client, parts, in_place, future))

    def _copy_batch(self, load: Load) -> Ending:
        """Wait for a batch, and copy the blocks that arrived into the pool."""
        payloads = self._wait_for(load.client, load.future)
        if payloads is None:
            return Ending.TIER_FAILED
        ttl = blocks.ttl_of(self._store)
        payloads_by_name = {payload.name: payload for payload in payloads if not payload.stamp.is_expired(ttl)}
        arrived: dict[tuple[bytes, int], list[Part]] = defaultdict(list)  # By namespace and size.
        for part in load.parts:
            payload = payloads_by_name.get(part.name)
            if payload:
                arrived[part.name.namespace, payload.num_bytes].append(part)

        has_room = True
        for parts in arrived.values():
            copied = self._copy_to_pool(load, parts, [payloads_by_name[part.name] for part in parts])
            if copied is None:
                return Ending.TIER_FAILED
            for part in parts[: copied.num_present]:
                part.mark(IN_POOL)
            self._has_copied |= copied.num_new > 0
            if copied.is_unreadable:
                return Ending.BLOCK_FAILED
            has_room &= copied.num_present == len(parts)
        if not has_room:
            return Ending.NO_ROOM
        if len(payloads_by_name) < len(payloads):
            return Ending.BLOCK_EXPIRED
        return Ending.COPIED if len(payloads) == len(load.parts) else Ending.BLOCK_FAILED

    def _copy_to_pool(self, load: Load, parts: Sequence[Part], payloads: Sequence[Payload]) -> Copied | None:
        priorities = self._chain.priorities([part.position for part in parts])
        if load.in_place:  # This copy reads from the tier, so it can hang.
            return self._wait_for(load.client, load.client.start_copy_to_pool(payloads, priorities))
        return load.client.copy_to_pool(payloads, priorities)

    def _look_elsewhere(self, client: TierClient, parts: Sequence[Part]) -> None:
        """Have the next round ask the other tiers about those of the parts that this one did not deliver."""
        for part in self._undelivered(client, parts):
            self._failed_sources.setdefault(part.name, []).append(client)
            part.mark(UNKNOWN)

    def _undelivered(self, client: TierClient, parts: Sequence[Part]) -> list[Part]:
        return [part for part in parts if part.state == IN_TIER and self._sources[part.name] is client]

    def _wait_for(self, client: TierClient, future: Future[T | None], *, leave_half: bool = False) -> T | None:
        """Return a call's result, or None if the tier failed or is late. It then takes no more part in this fetch."""
        if client not in self._clients:
            return None
        timeout = self._time_left(client, leave_half=leave_half)
        result = None
        if timeout and wait([future], timeout).done:
            result = future.result()
        else:
            future.cancel()
            self._count_timeout(client)
        if result is None:
            self._clients.remove(client)
        return result

    def _time_left(self, client: TierClient, *, leave_half: bool) -> float:
        """Return how long to wait for a tier. With `leave_half`, the tiers after it keep half of the fetch's time."""
        now = time.monotonic()
        for_fetch = self.deadline - now
        if leave_half and client is not self._clients[-1]:
            for_fetch /= 2
        first_asked_at = self._first_asked_at.setdefault(client, now)
        for_tier = first_asked_at + client.tier.url.timeout - now
        return max(0.0, min(for_fetch, for_tier))

    def _count_timeout(self, client: TierClient) -> None:
        if self._is_cancelled:
            return
        client.count(timeouts=1)
        if self._has_copied:  # Otherwise the tier is probably down, and its circuit breaker will say so.
            client.warn("late", "had more of a prompt than it could send in time. To wait longer, raise `timeout`.")
