"""The scheduler's half of the connector. It keeps the requests' states, and hands each call to a planner."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from mooncake_conn.client import CacheClient
from mooncake_conn.errors import REPEAT_AFTER_SECONDS, logger
from mooncake_conn.settings import Settings

from .. import compat, patches
from ..log import explain
from ..metadata import ConnectorMetadata, WorkerHandshake, WorkerMetadata
from .admission import Admission
from .block_holds import BlockHolds
from .handoffs import Handoffs
from .handshake import Handshake
from .job_tracker import InflightLoad, InflightSave, JobTracker
from .kv_events import KVEventPublisher
from .load_planner import LoadPlanner
from .prefill_locks import PrefillLocks
from .request_state import RequestState
from .requeues import Requeues
from .resets import Resets
from .save_planner import SavePlanner
from .weight_gate import WeightGate

MAX_STEPS_WITHOUT_HANDSHAKE = 100


class ConnectorScheduler:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._client = CacheClient(settings)
        stats = self._client.stats
        self.handshake = Handshake(self._client, config, cache_config)
        self._weights = WeightGate(config, self.handshake, stats)
        self._admission = Admission(config, cache_config, stats)
        self._jobs = JobTracker(compat.num_ranks(config))
        self._events = KVEventPublisher(config)
        self._prefill_locks = PrefillLocks(config, cache_config, settings)
        self._holds = BlockHolds(config)
        self._saves = SavePlanner(config, cache_config, self._jobs, self._holds, self._events, stats)
        self._requeues = Requeues()
        self._resets = Resets(config, self._jobs, self._holds, self._requeues)
        self._handoffs = Handoffs(config, stats)
        self._loads = LoadPlanner(config, cache_config, self._jobs, self._prefill_locks, self._handoffs, stats)
        self._states: dict[str, RequestState] = {}
        self._admitted: list[RequestState] = []  # In the step that is being built.
        self._metadata = ConnectorMetadata(step=1)  # Of that step.
        self._reset_step = 0
        self._explain_reset_after = 0.0
        self._core: Any = None

    # Starting and stopping.

    def bind(self, cache_manager: Any) -> None:
        self._saves.bind(cache_manager)
        patches.RESET_PREFIX_CACHE.wrap(cache_manager, self._reset_prefix_cache)
        self._core = patches.ENGINE_CORE.require()
        self._holds.bind(cache_manager)
        self._prefill_locks.bind(cache_manager)
        self._resets.bind(self._core, cache_manager)
        self._requeues.scheduler = patches.SCHEDULER.require()
        self._weights.bind(self._core)
        self._events.bind(cache_manager)

    def make_room_for_other_connectors(self) -> None:
        self._handoffs.is_enabled = False
        self._prefill_locks.is_only_connector = False

    def on_handshake(self, workers: Sequence[WorkerHandshake]) -> None:
        if self._core is None:
            self.stop("vLLM has not handed over its KV cache manager, which guards need. Use a tested release of vLLM")
        if not self.handshake.is_done:
            # The scheduler gets these fields only after it has bound us.
            patches.WAITING_BLOCKS.read(self._requeues.scheduler)
            compat.check_reservations(self._requeues.scheduler)
            self._weights.on_handshake(workers)
        self._holds.are_needed = any(worker.memory.pinned_bytes for worker in workers)
        self.handshake.on_handshake(workers)

    def stop(self, reason: str) -> None:
        self._prefill_locks.waiters.wake_all()
        self.handshake.leave(reason)
        self._events.follow(None)

    def leave_pool(self) -> None:
        self._events.follow(None)
        self._client.close()

    def close(self) -> None:
        self._events.close()
        self._client.close()

    # A request's life.

    def is_sleeping(self, request: Any) -> bool:
        """Return whether a request waits for what another one is polling for. vLLM asks for each in every step."""
        return request.request_id in self._prefill_locks.waiters.sleeping

    def look_up(self, request: Any, num_local_tokens: int) -> int | None:
        """Return how many more tokens the pool has, or None to be asked again."""
        if not self.handshake.is_done or self._requeues.defers(request):
            return None
        self._handoffs.drop_position_shift(request)
        self.handshake.confirm_seed()
        self._weights.refresh()
        self._admission.inspect(request)
        cache = self._client.model_cache
        self._events.follow(cache)
        # With blocks of several hashes, vLLM does not tell us of a hit that ends inside the first.
        has_local_prefix_hit = num_local_tokens > 0 or (cache is not None and cache.alignment > 1)
        if not self._weights.admits(request, has_local_prefix_hit=has_local_prefix_hit) or cache is None:
            self._forget(request)
            return 0
        state = self._states.get(request.request_id)
        if state is None or state.cache is not cache:
            self._forget(request)
            state = self._admission.admit(request, cache)
            self._states[request.request_id] = state
            self._handoffs.classify(state)
        if not self._admission.is_ready(state):
            return None
        state.start_over_if_preempted()
        state.num_local_tokens = num_local_tokens
        state.oldest_step = self._reset_step if has_local_prefix_hit else self._metadata.step
        return self._loads.look_up(state)

    def on_allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        self._weights.on_allocated()
        state = self._states.get(request.request_id)
        if state is None:
            return
        if not state.is_admitted:
            self._admitted.append(state)
        self._loads.on_allocated(state, blocks, num_tokens)

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` of the request's reply."""
        state = self._states.get(request.request_id)
        self._weights.on_finished(request)
        self._requeues.forget(request)
        self._forget(request)
        return self._handoffs.on_finished(state) if state else None

    def _forget(self, request: Any) -> None:
        state = self._states.pop(request.request_id, None)
        if state is None:
            return
        self._loads.on_finished(state)
        self._saves.on_finished(state)

    # Each step.

    def plan_step(self, output: Any) -> None:
        admitted = self._admitted
        self._admitted = []
        self._metadata.cancelled = self._holds.give_way(self._states)
        self._weights.on_step(output)
        self._events.follow(self._client.model_cache)
        if self._client.model_cache is None:
            return
        for request_id in output.num_scheduled_tokens:
            state = self._states.get(request_id)
            if state and state.adapter:
                self._metadata.adapters.add(state.adapter)
        self._saves.plan(output, self._states, admitted, self._metadata.step)
        self._prefill_locks.on_step_planned(output, self._states)
        self._prefill_locks.sleep_while_all_wait(self._core, has_jobs=bool(self._jobs))

    def take_metadata(self) -> ConnectorMetadata:
        metadata = self._metadata
        self._metadata = ConnectorMetadata(metadata.step + 1)
        for inflight in self._jobs.take_unsent():
            jobs = metadata.loads if isinstance(inflight, InflightLoad) else metadata.saves
            jobs.append(inflight.job)
        self.handshake.hosts.send_with(metadata)
        metadata.wants_handshake = not self.handshake.is_done
        if metadata.wants_handshake and metadata.step > MAX_STEPS_WITHOUT_HANDSHAKE:
            self.stop("its workers did not answer. Use a tested release of vLLM")
        return metadata

    def on_worker_output(self, output: WorkerMetadata) -> None:
        ended = self._jobs.on_results(output.results)
        for inflight, _ in ended:  # First of all, so that no error of ours can keep blocks from vLLM.
            if isinstance(inflight, InflightSave):
                self._holds.release(inflight)
        self.handshake.hosts.on_results(output, ended)
        if output.handshakes:
            self.on_handshake(output.handshakes)
        if output.problem:
            self.stop(output.problem)
        for inflight, outcome in ended:
            if isinstance(inflight, InflightLoad):
                if outcome.reason:
                    self._requeues.add(inflight.state.request)
                self._loads.on_load_ended(inflight, outcome)
            else:
                self._saves.on_save_ended(inflight, outcome)
                if outcome.reason and not inflight.gave_way and not inflight.is_spare:
                    self._prefill_locks.on_failed(inflight.state)
        self._prefill_locks.release_finished()

    def on_step_ended(self) -> None:
        self._prefill_locks.on_step_ended()

    def on_bad_blocks(self) -> None:
        self._saves.on_bad_blocks(self._metadata.step)

    def has_work(self) -> bool:
        """Return whether the engine should take a step even with no request."""
        return not self.handshake.is_done or self._jobs.awaits_results() or self.handshake.hosts.has_work

    def will_free_blocks(self) -> bool:
        """Return whether vLLM should wait for saves to end, instead of preempting a request."""
        return self._holds.keeps_blocks_from_requests()

    def take_stats(self) -> dict[str, Any] | None:
        return self._client.take_stats(is_reproducible=self.handshake.is_reproducible)

    def take_events(self) -> list[Any]:
        return self._events.take_events()

    # Resets.

    def explain_reset(self) -> None:
        if self._client.model_cache and time.monotonic() >= self._explain_reset_after:
            self._explain_reset_after = time.monotonic() + REPEAT_AFTER_SECONDS
            logger.info(
                "A reset leaves pool %r as it is, since other engines use it. To drop its blocks, run %s.",
                self._client.settings.pool,
                self._client.settings.command("clear"),
            )

    def _reset_prefix_cache(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        try:
            self._resets.prepare(self._states.values(), self.on_worker_output)
        except Exception as error:
            self.stop(explain(error))
        is_done = reset(*args, **kwargs)
        if is_done:
            self._reset_step = self._metadata.step
            self._saves.on_reset()
            self._prefill_locks.release_finished()
            self._events.on_reset()
        self._weights.on_reset(is_done=is_done)
        return is_done
