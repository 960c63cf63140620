"""Keeps each request's prefill lock: it holds one while it computes a prefix, or waits for another engine's."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mooncake_conn.client import PrefillLock, PrefillRate
from mooncake_conn.settings import Settings

from .. import patches
from .request_state import RequestState
from .waiters import Waiters

MIN_TIMED_TOKENS = 64
NUM_STEPS_BEFORE_SLEEP = 2  # These take the engine's metrics to its front end.
SLEEP_SECONDS = 0.002
MAX_SLEEP_WITHOUT_WAKEUP_SECONDS = 0.02  # Where we cannot see new requests arrive, or another connector's work.


class _TimedStep(NamedTuple):
    started: float
    work: float
    state: RequestState  # The step is over once this request has `num_tokens` computed.
    num_tokens: int


class PrefillLocks:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._is_enabled = settings.wait_for_prefill
        self._is_producer: bool = config.kv_transfer_config.is_kv_producer
        self._steps_alone: bool = config.parallel_config.data_parallel_size == 1
        is_on_cpu = config.device_config.device_type == "cpu"
        hidden_size = config.model_config.get_hidden_size()
        step_tokens = config.scheduler_config.max_num_batched_tokens
        self._rate = PrefillRate(cache_config.hash_block_size, hidden_size, step_tokens, is_on_cpu=is_on_cpu)
        self._locks: dict[RequestState, PrefillLock] = {}
        self.waiters = Waiters()
        self._holders: dict[RequestState, PrefillLock] = {}  # With finished requests whose saves are under way.
        self._timed_steps: deque[_TimedStep] = deque()
        self._last_step_ended = 0.0
        self._num_idle_steps = 0
        self.is_only_connector = True

    # A request's life.

    def bind(self, cache_manager: Any) -> None:
        def find_local_hit(find: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
            # vLLM would walk a sleeping request's prefix in every step, only to hear from us that it still waits.
            if self.is_only_connector and request.request_id in self.waiters.sleeping:
                return cache_manager.empty_kv_cache_blocks, 0, 0
            return find(request, *args, **kwargs)

        patches.FIND_LOCAL_HIT.wrap(cache_manager, find_local_hit)

    def contend(self, state: RequestState, start: int, end: int, limit: int) -> int | None:
        """Return the length of the request's hit, or None if it should wait for another engine."""
        if not self._is_enabled:
            return end
        lock = self._lock_of(state)
        hit_end = lock.contend(start, end, limit, self._stored_end(state))
        if hit_end is None:
            self.waiters.add(state, lock)
        elif lock.is_held:
            self._holders[state] = lock
        return hit_end

    def on_admitted(self, state: RequestState, hit_end: int) -> None:
        if self._is_enabled:
            lock = self._lock_of(state)
            # A decoder also needs what this engine had in its own cache, which the pool may lack.
            lock.hold(0 if state.is_for_decoder else hit_end, self._stored_end(state))
            if lock.is_held:
                self._holders[state] = lock

    def on_failed(self, state: RequestState) -> None:
        """A load or a save has failed, so the pool will not get what the request has locked soon."""
        if state in self._holders:
            self._holders.pop(state).release()

    def on_finished(self, state: RequestState) -> None:
        self._end_timed_steps()
        self._timed_steps = deque(step for step in self._timed_steps if step.state is not state)
        self.waiters.remove(state)
        if state in self._locks:
            self._locks.pop(state).stop_waiting()
        if state in self._holders:
            self._release_finished(state)

    # Each step.

    def on_step_planned(self, output: Any, states: Mapping[str, RequestState]) -> None:
        self.release_finished()
        if self._is_enabled:
            self.waiters.poll()  # vLLM may not have got as far as the request that polls.
            self._end_timed_steps()
            self._start_timed_step(output, states)

    def on_step_ended(self) -> None:
        """The next step may come only after a pause, which is no time spent computing."""
        self._end_timed_steps()

    def release_finished(self) -> None:
        """Release what is saved, and what will not be."""
        for state in list(self._holders):
            self._release_finished(state)

    def sleep_while_all_wait(self, core: Any, *, has_jobs: bool) -> None:
        """Sleep while the engine has nothing to do but wait for others.

        Empty steps would keep a core busy here, and one in each worker, which spins for a second after any message.
        """
        # Data parallel ranks step together, and another one may be computing what we wait for.
        may_sleep = self.waiters and self._steps_alone and not has_jobs
        if not may_sleep or tuple(core.scheduler.get_request_counts()) != (0, len(self.waiters)):
            self._num_idle_steps = 0
            return
        self._num_idle_steps += 1
        if self._num_idle_steps <= NUM_STEPS_BEFORE_SLEEP:
            return
        inputs = getattr(core, "input_queue", None)  # An engine in its caller's process has none.
        has_no_wakeup = inputs is None or not self.is_only_connector
        wake_at = time.monotonic() + MAX_SLEEP_WITHOUT_WAKEUP_SECONDS
        while self.waiters.poll():
            if has_no_wakeup and time.monotonic() >= wake_at:
                return
            if inputs is not None and not inputs.empty():
                break
            time.sleep(SLEEP_SECONDS)
        self._num_idle_steps = 0

    def _release_finished(self, state: RequestState) -> None:
        lock = self._holders[state]
        request = state.request
        num_planned = state.num_planned
        if state.cache.has_tails:  # vLLM offers a tail one step after it has computed it.
            num_planned = min(num_planned, (request.num_computed_tokens - 1) // state.hash_block_size)
        was_preempted = state.num_preemptions != request.num_preemptions
        if was_preempted or not state.is_admitted or not state.may_save:
            lock.release()
        elif state not in self._locks:  # It has ended, so only the saves under way are still to come.
            lock.release(after=num_planned)
        lock.release_saved(num_planned)
        if not lock.is_held:
            del self._holders[state]

    def _lock_of(self, state: RequestState) -> PrefillLock:
        if state not in self._locks:
            is_handoff = state.is_prefilled or state.is_for_decoder
            self._locks[state] = PrefillLock(state.cache, state.prefix, self._rate, is_handoff=is_handoff)
        return self._locks[state]

    def _stored_end(self, state: RequestState) -> int:
        """Return the longest hit that the request's prefill will leave in the pool."""
        if not self._is_producer or not state.may_save:
            return 0
        groups = state.cache.groups
        is_all_full_attention = all(each.group.window is None for each in groups)
        end = state.length if is_all_full_attention else min(state.length, state.prompt_end)
        most = state.max_save_tokens // state.hash_block_size
        if any(each.is_recurrent for each in groups) and min(most, state.length) < state.prompt_end:
            return 0  # The one state that vLLM is sure to keep is out of reach.
        return min(end, most)

    # The engine's own prefill rate.

    def _start_timed_step(self, output: Any, states: Mapping[str, RequestState]) -> None:
        scheduled = output.num_scheduled_tokens
        if output.total_num_scheduled_tokens - len(scheduled) < MIN_TIMED_TOKENS:
            return
        state = states.get(max(scheduled, key=scheduled.get))
        if state is None or scheduled[state.request.request_id] < MIN_TIMED_TOKENS:
            return
        work = 0.0
        for request_id in scheduled.keys() & states.keys():
            start = states[request_id].request.num_computed_tokens
            work += self._rate.work(start, start + scheduled[request_id])
        num_tokens = state.request.num_computed_tokens + scheduled[state.request.request_id]
        self._timed_steps.append(_TimedStep(time.monotonic(), work, state, num_tokens))

    def _end_timed_steps(self) -> None:
        while self._timed_steps:
            step = self._timed_steps[0]
            request = step.state.request
            if request.num_computed_tokens - request.num_in_flight_tokens >= step.num_tokens:
                now = time.monotonic()
                # With asynchronous scheduling a step is planned while the one before it runs.
                self._rate.record(step.work, now - max(step.started, self._last_step_ended))
                self._last_step_ended = now
            elif request.num_in_flight_tokens:
                return
            self._timed_steps.popleft()
