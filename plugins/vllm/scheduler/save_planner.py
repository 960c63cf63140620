"""Decides which of the blocks that a step completes are saved."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mooncake_conn.client import BlockIds, Outcome, Stats
from mooncake_conn.errors import MissReason

from .. import compat
from .boundary_states import BoundaryStates
from .job_tracker import InflightSave, JobTracker
from .kv_events import KVEventPublisher
from .request_state import RequestState


class SavePlanner:
    """A save names only blocks that its request holds in this step, and the workers copy them within the step."""

    def __init__(self, config: Any, jobs: JobTracker, events: KVEventPublisher, stats: Stats) -> None:
        self._config = config
        self._jobs = jobs
        self._events = events
        self._stats = stats
        self._boundary_states = BoundaryStates()
        self._doubt_until: float = 0  # The last step in which a hit in vLLM's own cache may be garbage.

    def bind(self, block_pool: Any) -> None:
        self._boundary_states.block_pool = block_pool

    def plan(
        self, output: Any, states: Mapping[str, RequestState], admitted: Sequence[RequestState], step: int
    ) -> None:
        """Start the saves for a step. `admitted` has the requests that got their blocks in it."""
        if not self._config.kv_transfer_config.is_kv_producer:
            return
        self._bar_saves_on_foreign_loads(output, admitted, step)
        recurrent_blocks = self._boundary_states.take_ready(output, states)
        for request_id in {**output.num_scheduled_tokens, **recurrent_blocks}:
            state = states.get(request_id)
            if state is None or not state.may_save or state.cache.is_closed:
                continue
            end = self._num_saveable(state, output.num_scheduled_tokens.get(request_id, 0))
            blocks: dict[int, BlockIds] = dict(recurrent_blocks.get(request_id, {}))
            if end > state.num_planned:
                blocks |= _attention_blocks(state, output.kv_connector_block_state.get_block_ids(request_id), end)
            elif not blocks:
                continue
            self._start_save(state, blocks, end)

    def on_save_ended(self, save: InflightSave, outcome: Outcome) -> None:
        state = save.state
        self._stats.count_save(outcome, save.job.num_blocks)
        state.cache.end_save(save.plan, has_stored=outcome.num_blocks > 0)
        if outcome.reason == MissReason.STAGING:
            # Try again in a later step, with the blocks that the request then holds.
            state.num_planned = min(state.num_planned, save.start)
        if outcome.num_blocks:
            self._events.announce(state, save.end)

    def on_bad_blocks(self, step: int) -> None:
        """Some connector's load has failed."""
        if step <= self._doubt_until:
            self._doubt_until = math.inf  # Until a reset, vLLM's own cache may hold KV that was computed on them.

    def on_reset(self) -> None:
        self._doubt_until = 0

    def on_finished(self, state: RequestState) -> None:
        self._boundary_states.forget(state)

    def _bar_saves_on_foreign_loads(self, output: Any, admitted: Sequence[RequestState], step: int) -> None:
        """Another connector's synchronous load enters vLLM's own cache before anyone knows whether it failed."""
        if output.has_sync_kv_loads:
            self._doubt_until = max(self._doubt_until, step + self._config.max_concurrent_batches)
        if step > self._doubt_until:
            return
        for state in admitted:
            if output.has_sync_kv_loads or state.oldest_step < step:
                state.may_save = False

    def _num_saveable(self, state: RequestState, num_scheduled_tokens: int) -> int:
        """Return how many of a request's blocks have their final KV once this step has run."""
        if not num_scheduled_tokens:
            return state.num_planned
        request = state.request
        lookahead = self._config.num_prefill_lookahead_tokens
        # Beyond `num_tokens` are drafts and placeholders. A drafter's KV needs the tokens after it.
        num_tokens = min(request.num_computed_tokens + num_scheduled_tokens, request.num_tokens - bool(lookahead))
        num_tokens -= max(lookahead - 1, 0)
        num_tokens = min(num_tokens, state.max_save_tokens)
        end: int = min(num_tokens // state.hash_block_size, state.length)
        return max(end, state.num_planned)

    def _start_save(self, state: RequestState, blocks: Mapping[int, BlockIds], end: int) -> None:
        start = state.num_planned
        plan = state.cache.plan_save(state.update_prefix(), blocks, start, end, state.prompt_end)
        state.num_planned = end
        if plan:
            job = self._jobs.new_job(state)
            job.transfers = plan.transfers
            self._jobs.start(InflightSave(job, state, plan, start, end))
        elif not state.prefix.num_open_saves:
            self._events.announce(state, end)


def _attention_blocks(state: RequestState, tables: Sequence[Sequence[int]], end: int) -> dict[int, BlockIds]:
    return {
        each.id: compat.held_blocks(tables[each.id], each.group, state.num_planned, end)
        for each in state.cache.groups
        if not each.is_recurrent
    }
