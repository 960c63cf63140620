"""One request's fetch: find the longest hit that the pool and the tiers can serve together, and copy what it needs.

A block that nobody was asked about counts as present. Each round asks about some blocks of the longest hit under that
assumption, or copies them, so the hit only ever shrinks, and a plain miss costs one question.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...identity import MODEL_DIGEST_BYTES
from ...pool.directory import TABLE_NAME
from ...pool.eviction import Chain
from ...pool.index import Group, longest_prefix
from ...pool.store import Store
from .. import blocks, turns
from ..blocks import Name, Payload
from .tier_client import TierClient

T = TypeVar("T")

ABSENT, UNKNOWN, IN_TIER, IN_POOL = range(4)
MAX_KEYS_PER_QUESTION = 256
IN_PLACE_BYTES = 128 << 20  # Of one batch. No buffer holds it, so it can be large.
LOOKUP_SHARE = 0.4  # Of the time. After that a shorter hit is better than none.
TURN_POLL_SECONDS = 0.002


class Part(NamedTuple):
    """One namespace's share of a block, and where its state is kept."""

    position: int
    name: Name
    states: NDArray[np.int8]
    block: int

    def mark(self, state: int) -> None:
        self.states[self.block] = state


class GroupState:
    """For each layout of a group, the state of each block in each of its namespaces."""

    def __init__(self, group: Group, layouts: Sequence[Sequence[bytes]], hashes: Sequence[bytes], start: int) -> None:
        self.group, self.layouts, self._hashes = group, layouts, hashes
        self.num_blocks, self._num_held = len(hashes) // group.stride, start // group.stride
        self.states = [np.full((len(layout), self.num_blocks), UNKNOWN, np.int8) for layout in layouts]
        self._rows = [list(zip(*pair, strict=True)) for pair in zip(layouts, self.states, strict=True)]

    def by_layout(self) -> NDArray[np.int8]:
        """A layout has a block no more than its worst part does."""
        states: NDArray[np.int8] = np.stack([each.min(axis=0) for each in self.states])
        states[0, : self._num_held] = IN_POOL
        return states

    def _parts(self, layout: int, block: int, state: int) -> list[Part]:
        position = (block + 1) * self.group.stride - 1
        return [
            Part(position, Name(namespace, self._hashes[position]), row, block)
            for namespace, row in self._rows[layout]
            if row.item(block) == state
        ]

    def questions(self, end: int, count: int) -> list[Part]:
        states, needed = self.by_layout(), self.group.needed(end)
        unknown = np.flatnonzero(states.max(axis=0)[: needed.stop] == UNKNOWN)
        if not len(unknown) or unknown[-1] < needed.start:
            return []
        # The layout that had the last blocks will mostly have the next, so it is asked alone first.
        found = (states >= IN_TIER)[:, self._num_held :].sum(axis=1)
        likely = int(found.argmax()) if found.any() else -1
        parts: list[Part] = []
        asked = unknown[:count] if self.group.window is None else unknown[::-1][:count]
        for block, column in zip(asked.tolist(), states[:, asked].T.tolist(), strict=True):
            layouts = [layout for layout, state in enumerate(column) if state == UNKNOWN]
            for layout in [likely] if likely in layouts else layouts:
                parts += self._parts(layout, block, UNKNOWN)
            if len(parts) >= MAX_KEYS_PER_QUESTION:
                break
        return parts

    def chosen(self, end: int, state: int) -> list[Part]:
        """The parts of a hit that are in this state, each block from its best layout."""
        layouts = self.by_layout().argmax(axis=0).tolist()
        first = 0 if state == IN_POOL else self._num_held
        needed = (block for block in self.group.needed(end) if block >= first)
        return [part for block in needed for part in self._parts(layouts[block], block, state)]

    def stop_asking(self) -> None:
        for states in self.states:
            states[states == UNKNOWN] = ABSENT


class Fetch:
    def __init__(
        self,
        store: Store,
        lanes: Sequence[TierClient],
        deadline: float,
        hashes: Sequence[bytes],
        start: int,
        groups: Sequence[tuple[Group, Sequence[Sequence[bytes]]]],
    ) -> None:
        self.deadline = deadline
        self._store, self._all_lanes, self._start = store, lanes, start
        self._lanes = [lane for lane in lanes if lane.is_wanted]
        self._chain = Chain(groups[0][1][0][0][:MODEL_DIGEST_BYTES])
        self._chain.follow(hashes)
        self._hashes = hashes[: len(self._chain.keys)]
        self._groups = [GroupState(group, layouts, self._hashes, start) for group, layouts in groups]
        self._sources: dict[Name, TierClient] = {}
        self._tried: dict[Name, list[TierClient]] = {}
        self._asked_at: dict[TierClient, float] = {}
        self._has_copied = False
        self._may_read_in_place = True
        self._max_batch_bytes = 0

    def cancel(self) -> None:
        self.deadline = 0.0

    def run(self) -> None:
        self._look_in_pool()
        count, asking_since = 1, None
        while self._lanes and self.deadline and (end := self._longest_hit()) > self._start:
            if questions := [part for each in self._groups for part in each.questions(end, count)]:
                self._locate(questions)
                count, now = count * 16 if count < MAX_KEYS_PER_QUESTION else count, time.monotonic()
                asking_since = asking_since or now  # The first answer may have waited for a tier to start.
                if now - asking_since > LOOKUP_SHARE * (self.deadline - asking_since):
                    for each in self._groups:
                        if each.group.window is None:
                            each.stop_asking()
            else:
                with self._turn(end):
                    if not self._copy(end):
                        break

    def write_back(self) -> None:
        """Offer the prefix that the pool has. A tier that lost a chain's head could never serve the rest of it."""
        if lanes := [lane for lane in self._all_lanes if lane.is_live and lane.tier.is_writable]:
            end = self._longest_hit(IN_POOL)
            names = [part.name for each in self._groups for part in each.chosen(end, IN_POOL)]
            for lane in lanes:
                lane.outbox.offer(names, unless_seen=True)

    def _longest_hit(self, least: int = UNKNOWN) -> int:
        present = [each.by_layout().max(axis=0) >= least for each in self._groups]
        return longest_prefix([each.group for each in self._groups], present, len(self._hashes))

    def _look_in_pool(self) -> None:
        for each in self._groups:
            keys = self._chain.keys[each.group.positions(range(each.num_blocks))]
            for layout, states in zip(each.layouts, each.states, strict=True):
                for namespace, row in zip(layout, states, strict=True):
                    row[self._store.present([namespace], keys)] = IN_POOL

    @contextlib.contextmanager
    def _turn(self, end: int) -> Iterator[None]:
        """Let another mover of this pool finish the same hit first. It may be stopped, so it gets half of the time."""
        byte, began = turns.byte_of(self._chain.keys.item(end - 1)), time.monotonic()
        with contextlib.ExitStack() as held:
            with self._store.attempt() as slots:
                table = slots and held.enter_context(slots.directory.open(TABLE_NAME))
                while table and not turns.try_take(table, byte) and 2 * time.monotonic() < began + self.deadline:
                    time.sleep(TURN_POLL_SECONDS)
            self._look_in_pool()
            yield

    def _patience(self, lane: TierClient, *, is_shared: bool = False) -> float:
        """How long to wait for a tier. With `is_shared`, the tiers after it keep half of the time."""
        now = time.monotonic()
        left = (self.deadline - now) / (2 if is_shared and lane is not self._lanes[-1] else 1)
        return max(0.0, min(left, self._asked_at.setdefault(lane, now) + lane.tier.url.timeout - now))

    def _result(self, lane: TierClient, future: "Future[T | None]", timeout: float) -> T | None:
        """A tier that fails or is late takes no further part in this fetch."""
        if timeout and wait([future], timeout).done:
            if (result := future.result()) is not None:
                return result
        else:
            future.cancel()
            self._note_timeout(lane)
        self._lanes.remove(lane)
        return None

    def _note_timeout(self, lane: TierClient) -> None:
        if self.deadline:
            lane.count(timeouts=1)
            if self._has_copied:  # Otherwise it is probably down, and its breaker will say so.
                lane.warn("late", "had more of a prompt than it could send in time. To wait longer, raise `timeout`.")

    def _locate(self, parts: list[Part]) -> None:
        for lane in list(self._lanes):
            asked = [part for part in parts if lane not in self._tried.get(part.name, ())]
            if not asked:
                continue
            if not lane.wait_for_start(self._patience(lane, is_shared=True)):
                if lane.is_starting:
                    self._note_timeout(lane)
                self._lanes.remove(lane)
                continue
            future = lane.look_up([part.name for part in asked])
            found = self._result(lane, future, self._patience(lane, is_shared=True))
            for part in itertools.compress(asked, found or ()):
                part.mark(IN_TIER)
                self._sources[part.name] = lane
            parts = [part for part in parts if part.states[part.block] == UNKNOWN]
        for part in parts:
            part.mark(ABSENT)

    def _copy(self, end: int) -> bool:
        """Copy a hit's blocks, first block first. Return whether one failed, so that another try may do better."""
        parts = [part for each in self._groups for part in each.chosen(end, IN_TIER)]
        if not parts or not self._protect(end):
            return False
        self._max_batch_bytes = blocks.most_held_bytes(self._store)
        waiting = deque(sorted(parts, key=lambda part: part.position))
        loading: deque[tuple[TierClient, list[Part], Future[Sequence[Payload | None] | None]]] = deque()
        try:
            while self.deadline and (waiting or loading):
                while waiting and len(loading) < (lane := self._sources[waiting[0].name]).num_batches_ahead:
                    if self._may_read_in_place and lane.reads_in_place:
                        break
                    lane, batch = self._take_batch(waiting, lane.batch_bytes)
                    loading.append((lane, batch, lane.load([part.name for part in batch])))
                if not loading:
                    if not self._copy_in_place(waiting):
                        return False
                    continue
                lane, batch, future = loading.popleft()
                loaded = self._result(lane, future, self._patience(lane)) if lane in self._lanes else None
                if loaded is None:
                    self._look_elsewhere(lane, [part for part in parts if part.states[part.block] == IN_TIER])
                    return True
                payloads = [(part, data) for part, data in zip(batch, loaded, strict=True) if data is not None]
                if not self._land(lane, payloads):
                    return False
                if len(payloads) < len(batch):
                    self._look_elsewhere(lane, [part for part in batch if part.states[part.block] == IN_TIER])
                    return True
            return False
        finally:
            for _, _, future in loading:
                future.cancel()

    def _take_batch(self, waiting: deque[Part], batch_bytes: int) -> tuple[TierClient, list[Part]]:
        lane, batch = self._sources[waiting[0].name], list[Part]()
        size = blocks.batch_size(lane.block_bytes, min(batch_bytes, self._max_batch_bytes))
        while waiting and len(batch) < size and self._sources[waiting[0].name] is lane:
            batch.append(waiting.popleft())
        return lane, batch

    def _copy_in_place(self, waiting: deque[Part]) -> bool:
        """Return whether the pool had room. What fails goes back, to take the usual way, which deals with faults."""
        lane, batch = self._take_batch(waiting, IN_PLACE_BYTES)
        has_room = None
        if lane in self._lanes:
            names = [part.name for part in batch]
            future = lane.read_in_place(names, lambda data: self._land(lane, list(zip(batch, data, strict=True))))
            has_room = self._result(lane, future, self._patience(lane))
        if left := [part for part in batch if part.states[part.block] == IN_TIER]:
            self._may_read_in_place = False
            waiting.extendleft(reversed(left))
        return has_room is not False

    def _look_elsewhere(self, lane: TierClient, parts: Sequence[Part]) -> None:
        for part in parts:
            if self._sources[part.name] is lane:
                self._tried.setdefault(part.name, []).append(lane)
                part.mark(UNKNOWN)

    def _protect(self, end: int) -> bool:
        """Stamp what the pool has of this hit, so that copying the rest cannot evict it."""
        with self._store.attempt() as slots:
            if slots:
                self._chain.use(slots.table, is_request=False)
                for each in self._groups:
                    for namespace in itertools.chain(*each.layouts):
                        self._chain.refresh(slots.table, namespace, each.group.positions(each.group.needed(end)))
                return True
        return False

    def _land(self, lane: TierClient, payloads: Sequence[tuple[Part, Payload]]) -> bool:
        """Return whether the pool had room for all of them."""
        has_room = True
        for namespace in dict.fromkeys(part.name.namespace for part, _ in payloads):
            parts, data = zip(*(pair for pair in payloads if pair[0].name.namespace == namespace), strict=True)
            hashes = [part.name.block_hash for part in parts]
            stamps = self._chain.priorities([part.position for part in parts])
            outcome, num_copied = blocks.land(self._store, namespace, hashes, data, stamps)
            for part in parts[: outcome.num_blocks]:
                part.mark(IN_POOL)
            lane.outbox.note_seen(part.name for part in parts)
            lane.count(fetched_blocks=num_copied, fetched_bytes=outcome.num_bytes)
            if outcome.reason == "full":
                lane.warn("room", "had more of a prompt than the pool had room for. If this repeats, resize the pool.")
            self._has_copied |= num_copied > 0
            has_room &= outcome.num_blocks == len(parts)
        return has_room
