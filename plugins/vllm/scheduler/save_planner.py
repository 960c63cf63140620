"""Decides which of the blocks that a step completes are saved."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mooncake_conn.client import BlockIds, Outcome, SavePlan, Stats
from mooncake_conn.errors import MissReason

from .. import compat
from .block_holds import BlockHolds
from .boundary_states import BoundaryStates
from .job_tracker import InflightSave, JobTracker
from .kv_events import KVEventPublisher
from .request_state import RequestState
from .tail_offers import TailOffers


class SavePlanner:
    """A save names blocks that have their final KV after this step. On a GPU it holds them until it has ended."""

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        jobs: JobTracker,
        holds: BlockHolds,
        events: KVEventPublisher,
        stats: Stats,
    ) -> None:
        self._config = config
        self._jobs = jobs
        self._holds = holds
        self._events = events
        self._stats = stats
        self._cache_manager: Any = None
        self._boundary_states = BoundaryStates()
        self._tails = TailOffers(cache_config)
        self._local_hits_unsafe_until: float = 0  # The last step in which a hit in vLLM's own cache may be garbage.

    def bind(self, cache_manager: Any) -> None:
        self._cache_manager = cache_manager
        self._boundary_states.block_pool = cache_manager.block_pool
        self._tails.block_pool = cache_manager.block_pool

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
                # vLLM's list of block ids is a copy, which would cost the whole context for each new block.
                blocks |= _attention_blocks(state, self._cache_manager.get_blocks(request_id).blocks, end)
            elif not blocks:
                continue
            self._start_save(state, blocks, end)
        for tail in self._tails.take(output, states, admitted):
            plan = tail.state.cache.plan_tail_save(tail.state.update_prefix(), tail.end, tail.block_ids)
            if plan:
                self._start_job(tail.state, plan, plan.start, tail.end)

    def on_save_ended(self, save: InflightSave, outcome: Outcome) -> None:
        state = save.state
        if save.gave_way and outcome.reason == MissReason.CANCELLED:
            outcome.reason = MissReason.STAGING
            if not save.is_spare:  # Try again in a later step, with the blocks that the request then holds.
                state.num_planned = min(state.num_planned, save.start)
        self._stats.count_save(outcome, save.job.num_blocks)
        state.cache.end_save(save.plan, has_stored=outcome.num_blocks > 0)
        if outcome.num_blocks:
            state.num_announced = min(state.num_announced, save.start)  # Saves end in any order.
            self._events.announce(state, save.end)

    def on_bad_blocks(self, step: int) -> None:
        """Some connector's load has failed."""
        if step <= self._local_hits_unsafe_until:
            self._local_hits_unsafe_until = (
                math.inf
            )  # Until a reset, vLLM's own cache may hold KV that was computed on them.

    def on_reset(self) -> None:
        self._local_hits_unsafe_until = 0

    def on_finished(self, state: RequestState) -> None:
        self._boundary_states.forget(state)
        self._holds.on_finished(state)

    def _bar_saves_on_foreign_loads(self, output: Any, admitted: Sequence[RequestState], step: int) -> None:
        """Another connector's synchronous load enters vLLM's own cache before anyone knows whether it failed."""
        if output.has_sync_kv_loads:
            self._local_hits_unsafe_until = max(
                self._local_hits_unsafe_until, step + self._config.max_concurrent_batches
            )
        if step > self._local_hits_unsafe_until:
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
        prefix = state.update_prefix()
        # Spare blocks get a job of their own, which can give way without leaving a hole in the prompt.
        blocks, spare_blocks = _split_spare(state, blocks) if self._holds.are_needed else (blocks, {})
        plan = state.cache.plan_save(prefix, blocks, start, end, state.prompt_end)
        state.num_planned = end
        if plan:
            self._start_job(state, plan, start, end)
        spare_plan = state.cache.plan_save(prefix, spare_blocks, start, end, None) if spare_blocks else None
        if spare_plan:
            self._start_job(state, spare_plan, start, end, is_spare=True)
        if not prefix.num_open_saves:
            self._events.announce(state, end)

    def _start_job(self, state: RequestState, plan: SavePlan, start: int, end: int, *, is_spare: bool = False) -> None:
        job = self._jobs.new_job(state)
        job.transfers = plan.transfers
        save = InflightSave(job, state, plan, start, end, is_spare, is_awaited=self._is_prefill(state) and not is_spare)
        self._holds.hold(save)
        self._jobs.start(save)

    def _is_prefill(self, state: RequestState) -> bool:
        """Return whether the request is computed for a decoder elsewhere."""
        params = state.request.kv_transfer_params
        is_handed_over = isinstance(params, dict) and bool(params.get("do_remote_decode"))
        return is_handed_over or not self._config.kv_transfer_config.is_kv_consumer


def _split_spare(
    state: RequestState, blocks: Mapping[int, BlockIds]
) -> tuple[dict[int, BlockIds], dict[int, BlockIds]]:
    """Set apart the sliding blocks before the prompt's last window. Only a prompt that branches off reads them."""
    main = dict(blocks)
    spare: dict[int, BlockIds] = {}
    for layout in state.cache.groups:
        first_needed = layout.group.needed(state.prompt_end - state.prompt_end % state.cache.alignment).start
        offered = blocks.get(layout.id)
        if offered and min(offered) < first_needed and not layout.is_recurrent:
            spare[layout.id] = {index: each for index, each in offered.items() if index < first_needed}
            main[layout.id] = {index: each for index, each in offered.items() if index >= first_needed}
    return main, spare


def _attention_blocks(state: RequestState, tables: Sequence[Sequence[Any]], end: int) -> dict[int, BlockIds]:
    # What we loaded is looked at again, since the load may have failed.
    num_stored = min(state.prefix.num_stored, state.num_local_tokens // state.hash_block_size)
    blocks = {}
    for each in state.cache.groups:
        if not each.is_recurrent:
            start = max(state.num_planned, num_stored if each.group.window is None else 0)
            blocks[each.id] = compat.held_blocks(tables[each.id], each.group, start, end)
    return blocks
