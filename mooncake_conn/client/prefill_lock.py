"""Computes a prefix once on a host: one request locks it, and requests in other engines wait until it is stored.

A request locks only a few of its blocks, called marks: one in every 256 tokens, and the last. Every engine places them
alike. A request that waits holds no lock, so there can be no deadlock. Lengths count hashes.
"""

import bisect
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .model_cache import ModelCache
from .prefill_rate import PrefillRate
from .prefix import Prefix
from .stats import GiveUp

MARK_SPACING_TOKENS = 256
MIN_OVERLAP_TOKENS = 512  # Fewer are computed sooner than another engine ends its step.
MAX_PROBED_STATES = 256

# A wait ends after GRACE_SECONDS plus PATIENCE times the time that computing would have taken. It ends sooner if the
# blocks that arrive show that it has already lost MAX_LOSS times that.
GRACE_SECONDS = 0.25
PATIENCE = 1.5
MAX_LOSS = 0.5
HANDOFF_GRACE_SECONDS = 5.0  # A prefill on a decoder would also hold up all its other requests.
# A wait always ends if no block arrives for so long. An engine whose steps take longer, as on a CPU,
# allows for one of them, up to a limit.
MAX_SECONDS_WITHOUT_BLOCKS = 10.0
MAX_STEP_SECONDS = 60.0

MIN_POLL_SECONDS = 0.002
MAX_POLL_SECONDS = 0.05
POLLS_PER_WAIT = 50  # Polls grow rarer as a wait grows longer.


@dataclass
class _Wait:
    started: float
    first_end: int  # The hit when it began.
    end: int  # The hit now.
    goal: int = 0  # The furthest that another engine has promised.
    num_arrived: int = -1  # The blocks of that stretch in the pool, as counted at `last_arrival`.
    last_arrival: float = 0
    mark: int = 0  # The next locked block, or 0 if the request is to be looked up again.
    deadline: float = 0
    next_poll: float = 0
    give_up: GiveUp | None = None


class PrefillLock:
    """Locks the prefix that a request will compute, or waits for the engine that holds it. The caller must release it.

    In a handoff, both the prefill and its decoder set `is_handoff`. Then every block is worth a wait.
    """

    def __init__(self, cache: ModelCache, prefix: Prefix, rate: PrefillRate, *, is_handoff: bool) -> None:
        self._cache = cache
        self._board = cache.prefill_board
        self._stats = cache.stats
        self._prefix = prefix
        self._rate = rate
        self._is_recurrent = any(each.is_recurrent for each in cache.groups)
        self._has_windows = any(each.group.window is not None for each in cache.groups)
        num_aligned_tokens = cache.alignment * rate.hash_block_size
        self._spacing = math.ceil(MARK_SPACING_TOKENS / num_aligned_tokens) * cache.alignment
        self._min_overlap = 1 if is_handoff else math.ceil(MIN_OVERLAP_TOKENS / rate.hash_block_size)
        self._grace_seconds = HANDOFF_GRACE_SECONDS if is_handoff else GRACE_SECONDS
        self._marks: deque[int] = deque()  # Those that it holds, in ascending order.
        self._wait: _Wait | None = None
        self._may_wait = True
        self._start = 0
        self._limit = 0

    @property
    def is_held(self) -> bool:
        return bool(self._marks)

    # Waiting.

    def contend(self, start: int, end: int, limit: int, stored_end: int) -> int | None:
        """Return the length of the request's hit, or None if it should wait. Call this last in a lookup.

        `end` is what `match` returned for `start` and `limit`. If the request runs, it will store up to `stored_end`.
        With a number, the request may now hold its first mark: call `hold` if it is admitted, or else `release`.
        """
        self._start = start
        self._limit = limit
        while not self._cache.is_closed and limit - end >= self._least_overlap():
            self._board.attach()
            self.release()
            first = end + self._least_overlap()
            self._take(self._own_marks(first, stored_end)[:1])
            if self._keep_waiting(end):
                self.release()
                return None
            # Another engine may have stored the next mark, and released it, since the match.
            if not any(map(self._is_stored, self._own_marks(first, limit)[:1])):
                break
            later_end = self._cache.match(self._prefix, start, limit)
            if later_end <= end:
                break
            end = later_end
            self.release()
        self._end_wait(end)
        return end

    def is_waiting(self) -> bool:
        """Once this is false, look the request up again. It is cheap enough to ask in every step."""
        wait = self._wait
        if not wait or not wait.mark or self._cache.is_closed:
            return False
        now = time.monotonic()
        if now < wait.next_poll:
            return True
        interval = min(max((now - wait.started) / POLLS_PER_WAIT, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        wait.next_poll = now + interval
        self._board.attach()
        holder = self._board.holder(self._name(wait.mark))
        # The holder hears of its own save only with a later step, so the pool may know sooner.
        if holder and not holder.is_stopped and now < wait.deadline and not self._is_stored(wait.mark):
            return True
        return self._keep_waiting(self._cache.match(self._prefix, self._start, self._limit))

    @property
    def awaited(self) -> bytes | None:
        """The name of the last block that it waits for. Of the requests that agree on it, only one need poll."""
        return self._name(self._wait.goal) if self._wait else None

    def catch_up(self, polling: "PrefillLock") -> None:
        """Learn what another request has seen of a wait that they shared."""
        if self._wait and polling._wait:
            goal = min(self._wait.goal, polling._wait.goal)
            self._wait = replace(polling._wait, started=self._wait.started, first_end=self._wait.first_end, goal=goal)
            self._may_wait = polling._may_wait

    def stop_waiting(self) -> None:
        if self._wait:
            self._stats.count_wait_ended(time.monotonic() - self._wait.started, 0, None)
            self._wait = None

    # Holding.

    def hold(self, end: int, stored_end: int) -> None:
        """Lock what an admitted request will compute and store, from `end` to `stored_end`."""
        if not self._marks and stored_end - end < self._min_overlap:
            return
        self._board.attach()
        first_marks = self._marks
        self._marks = deque()
        self._take(self._own_marks(end + 1, stored_end))
        for mark in first_marks:
            self._board.release(self._name(mark))

    def release_saved(self, num_planned: int) -> None:
        """Release the marks whose saves have ended, well or badly. Saves have been planned up to `num_planned`."""
        if self._marks and self._marks[0] <= num_planned:
            saved_end = min([num_planned, *self._cache.open_save_starts(self._prefix)])
            while self._marks and self._marks[0] <= saved_end:
                self._board.release(self._name(self._marks.popleft()))

    def release(self, after: int = 0) -> None:
        """Release the marks beyond a length."""
        while self._marks and self._marks[-1] > after:
            self._board.release(self._name(self._marks.pop()))

    # Marks.

    def _least_overlap(self) -> int:
        return 1 if self._wait else self._min_overlap

    def _own_marks(self, first: int, stored_end: int) -> list[int]:
        """Return the marks from `first` on of a request that stores up to `stored_end`."""
        last = stored_end - stored_end % self._cache.hit_unit
        if last < first:
            return []
        if self._is_recurrent:
            return [last]  # A hit needs a state, and only the prompt's last is sure to be stored.
        return [*range(first + -first % self._spacing, last, self._spacing), last]

    def _locked_stretch(self, first: int) -> Sequence[int]:
        """Return the marks from `first` on that other engines hold, up to where their prompts part from ours."""
        if self._is_recurrent:
            unit = self._cache.hit_unit
            states = range(self._limit - self._limit % unit, first - 1, -unit)[:MAX_PROBED_STATES]
            return next(([mark] for mark in states if self._is_locked(mark)), [])
        marks = self._own_marks(first, self._limit)
        if marks and self._is_locked(marks[0]):
            return marks[: bisect.bisect(marks, False, lo=1, key=lambda mark: not self._is_locked(mark))]
        # The windows at earlier marks may have been dropped, while the last is still being saved.
        return [mark for mark in marks[-1:] if self._has_windows and self._is_locked(mark)]

    def _take(self, marks: Sequence[int]) -> None:
        self._marks.extend(mark for mark in marks if self._board.take(self._name(mark)))

    def _name(self, mark: int) -> bytes:
        return self._prefix.namespace + self._prefix.hashes[mark - 1]

    def _is_locked(self, mark: int) -> bool:
        return self._board.holder(self._name(mark)) is not None

    def _is_stored(self, mark: int) -> bool:
        block_start = (mark - 1) // self._cache.alignment * self._cache.alignment
        return self._cache.match(self._prefix, block_start, mark) == mark

    # The wait.

    def _keep_waiting(self, end: int) -> bool:
        """Begin or continue a wait if another engine is about to store what follows a hit of this length."""
        wait = self._wait
        if wait:
            wait.mark = 0
        marks = self._locked_stretch(end + self._least_overlap()) if self._may_wait else []
        holder = self._board.holder(self._name(marks[0])) if marks else None
        if not holder or (holder.is_stopped and not wait):
            return False
        if not wait:
            wait = _Wait(time.monotonic(), first_end=end, end=end)
            self._wait = wait
            self._stats.count_wait()
            marks = self._locked_stretch(end + 1) or marks  # Nearer marks show progress sooner.
        wait.goal = max(wait.goal, marks[-1])
        own_seconds = self._rate.seconds(wait.first_end, wait.goal)
        self._note_arrivals(wait, end)
        step_seconds = min(PATIENCE * self._rate.step_seconds(end), MAX_STEP_SECONDS)
        wait.deadline = min(
            wait.started + self._grace_seconds + PATIENCE * own_seconds,
            wait.last_arrival + max(MAX_SECONDS_WITHOUT_BLOCKS, step_seconds),
        )
        if holder.is_stopped:
            wait.give_up = GiveUp.STOPPED
        elif time.monotonic() >= wait.deadline or self._has_lost_too_much(wait, end, own_seconds):
            wait.give_up = GiveUp.SLOW
        else:
            wait.mark = marks[0]
            self._cache.pin_writer(self._prefix, wait.mark)
        wait.end = end
        self._may_wait = wait.give_up is None
        return self._may_wait

    def _note_arrivals(self, wait: _Wait, end: int) -> None:
        # With windows or recurrent states, blocks can arrive for long before the hit grows.
        num_arrived = self._cache.count_stored(self._prefix, wait.first_end, wait.goal) if self._has_windows else end
        if num_arrived > wait.num_arrived:
            wait.num_arrived = num_arrived
            wait.last_arrival = time.monotonic()

    def _has_lost_too_much(self, wait: _Wait, end: int, own_seconds: float) -> bool:
        if end <= wait.end:
            return False  # Blocks arrive a step at a time, so only their arrival shows the other engine's prefill rate.
        lost_seconds = time.monotonic() - wait.started - self._rate.seconds(wait.first_end, end)
        return lost_seconds > self._grace_seconds + MAX_LOSS * own_seconds

    def _end_wait(self, end: int) -> None:
        wait = self._wait
        self._wait = None
        if wait:
            give_up = (wait.give_up or GiveUp.UNSTORED) if end < wait.goal else None
            # What a sibling has loaded meanwhile is in the engine's own cache, and was counted for that one.
            num_tokens = max(end - max(wait.first_end, self._start), 0) * self._rate.hash_block_size
            self._stats.count_wait_ended(time.monotonic() - wait.started, num_tokens, give_up)
