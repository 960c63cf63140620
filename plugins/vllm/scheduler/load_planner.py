"""Answers vLLM's lookups, and turns each hit that vLLM accepts into a load."""

from collections.abc import Sequence
from typing import Any

from mooncake_conn.client import Demand, Outcome, Stats, Transfer

from .. import compat
from .handoffs import Handoffs
from .job_tracker import InflightLoad, JobTracker
from .prefill_locks import PrefillLocks
from .request_state import RequestState
from .sibling_loads import SiblingLoads


class LoadPlanner:
    def __init__(
        self,
        config: Any,
        cache_config: Any,
        jobs: JobTracker,
        prefill_locks: PrefillLocks,
        handoffs: Handoffs,
        stats: Stats,
    ) -> None:
        self._is_consumer: bool = config.kv_transfer_config.is_kv_consumer
        self._is_producer: bool = config.kv_transfer_config.is_kv_producer
        self._num_groups = len(cache_config.kv_cache_groups)
        self._cache_config = cache_config
        self._min_computed_tokens = compat.min_computed_tokens(cache_config)
        self._jobs = jobs
        self._prefill_locks = prefill_locks
        self._handoffs = handoffs
        self._stats = stats
        self._siblings = SiblingLoads(is_enabled=config.cache_config.enable_prefix_caching)

    def look_up(self, state: RequestState) -> int | None:
        """Return how many tokens the pool has beyond vLLM's own hit, or None to be asked again."""
        if state.has_loaded or not self._may_load(state):
            return 0
        if self._prefill_locks.waiters.is_waiting(state) or (state.prefetch and state.prefetch.is_pending()):
            return None
        state.prefetch = None
        prefix = state.update_prefix()
        start = state.num_local_tokens // state.hash_block_size
        limit = self._longest_usable_hit(state)
        if self._siblings.should_wait(state, start, limit):
            return None
        end = state.cache.match(prefix, start, limit)
        if end < limit and not state.has_prefetched:
            state.has_prefetched = True
            may_write = self._is_producer and state.max_save_tokens >= limit * state.hash_block_size
            state.prefetch = state.cache.prefetch(prefix, end, limit, may_write=may_write)
        if state.prefetch:
            return None
        hit_end = self._prefill_locks.contend(state, start, end, limit)
        return None if hit_end is None else (hit_end - start) * state.hash_block_size

    def on_allocated(self, state: RequestState, blocks: Any, num_tokens: int) -> None:
        """vLLM has taken `num_tokens` of our hit, perhaps none, and has given the request its blocks."""
        job = self._jobs.new_job(state)
        state.is_parked = bool(num_tokens)
        if num_tokens:
            # The request now waits for this job, so it is queued first. Without transfers it fails cleanly.
            state.has_loaded = True
            self._jobs.start(InflightLoad(job, state, num_tokens))
        if state.cache.is_closed:
            return
        if state.is_admitted:
            if state.has_failed_load:  # That released its lock, and it now computes.
                self._prefill_locks.on_admitted(state, state.request.num_computed_tokens // state.hash_block_size)
            return
        state.is_admitted = True
        self._stats.count_asked(state.request.num_tokens - state.num_local_tokens, state.prefix.tenant)
        cache = state.cache
        start = state.num_local_tokens // state.hash_block_size
        end = (state.num_local_tokens + num_tokens) // state.hash_block_size
        # No capacity would give a hit to a request that does not load.
        demand = Demand(start if self._may_load(state) else state.length, state.hash_block_size, state.is_prefilled)
        cache.touch(state.update_prefix(), end, state.prompt_end, demand)
        self._prefill_locks.on_admitted(state, end)
        full_end = self._longest_usable_hit(state) // cache.alignment * cache.alignment
        num_missing_tokens = max(full_end - end, 0) * state.hash_block_size
        self._handoffs.on_admitted(state, num_missing_tokens, is_loading=bool(num_tokens))
        if num_tokens and num_tokens % (state.hash_block_size * cache.hit_unit) == 0:
            job.may_keep_head = self._num_groups == 1 and self._is_all_full_attention(state)
            job.transfers = _plan_load(state, blocks.blocks, start, end)
            self._siblings.add(state, start, end)

    def on_load_ended(self, load: InflightLoad, outcome: Outcome) -> None:
        job = load.job
        num_tokens = load.num_tokens
        if outcome.reason:
            self._prefill_locks.on_failed(load.state)
            load.state.has_failed_load = True
            num_kept_blocks = outcome.num_blocks if job.may_keep_head else 0
            num_tokens = num_tokens * num_kept_blocks // max(job.num_blocks, 1)
        self._handoffs.on_load_ended(load.state, load.num_tokens - num_tokens)
        if not self._is_producer:
            load.state.cache.unpin(load.state.prefix)
        # The last token of a whole hit is computed.
        most_tokens = load.state.request.num_tokens - load.state.num_local_tokens - 1
        num_tokens = max(num_tokens - compat.num_replayed_tokens(self._cache_config), 0)
        self._stats.count_load(outcome, min(num_tokens, most_tokens), load.state.prefix.tenant)

    def on_finished(self, state: RequestState) -> None:
        state.cache.retain(state.prefix)
        state.cache.unpin(state.prefix)
        self._siblings.forget(state)
        self._prefill_locks.on_finished(state)
        if state.prefetch:
            state.prefetch.cancel()

    def _may_load(self, state: RequestState) -> bool:
        return self._is_consumer and not compat.refuses_hits(state.request)

    def _longest_usable_hit(self, state: RequestState) -> int:
        num_tokens = state.request.num_tokens
        if not self._is_all_full_attention(state):
            # vLLM steps back one token from a whole hit, which only full attention can follow.
            num_tokens = max(num_tokens - self._min_computed_tokens, 0)
        num_tokens = min(num_tokens, state.num_local_tokens + state.max_load_tokens)
        limit: int = min(state.length, num_tokens // state.hash_block_size)
        return limit - limit % state.cache.hit_unit

    def _is_all_full_attention(self, state: RequestState) -> bool:
        return sum(each.group.window is None for each in state.cache.groups) == self._num_groups


def _plan_load(state: RequestState, tables: Sequence[Sequence[Any]], start: int, end: int) -> list[Transfer]:
    """Return the transfers for a hit, or none if a block has gone."""
    cache = state.cache
    last_index, tail_length = divmod(end, cache.alignment)
    # A tail has its own recurrent state.
    groups = [each for each in cache.groups if not (tail_length and each.is_recurrent)]
    wanted = {each.id: compat.held_blocks(tables[each.id], each.group, start, end) for each in groups}
    transfers = cache.plan_load(state.prefix, wanted)
    if not tail_length or (any(wanted.values()) and not transfers):
        return transfers
    block_ids = {each.id: tables[each.id][last_index].block_id for each in cache.groups}
    tail = cache.plan_tail_load(state.prefix, end, block_ids)
    return transfers + tail if tail else []
