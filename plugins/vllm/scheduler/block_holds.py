"""Keeps vLLM from reusing the blocks that saves in the background still read, and chooses which saves give way."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm.v1.request import RequestStatus

from .. import patches
from .job_tracker import InflightSave
from .request_state import RequestState


class BlockHolds:
    """A hold is one more reference to a block in vLLM's block pool, so it outlasts a request's end or preemption."""

    def __init__(self, config: Any) -> None:
        self.are_needed = True  # Not if every rank copies within its step.
        self._max_step_tokens: int = config.scheduler_config.max_num_batched_tokens
        self._held: dict[InflightSave, list[Any]] = {}
        self._finished: dict[RequestState, list[int]] = {}  # The blocks of requests that ended before their saves.
        self._refused: Any = None  # The first request that got no blocks in the step that is being built.

    def bind(self, cache_manager: Any) -> None:
        self._cache_manager = cache_manager
        self._block_pool = cache_manager.block_pool
        patches.ALLOCATE_BLOCKS.wrap(cache_manager, self._allocate)

    def hold(self, save: InflightSave) -> None:
        if not self.are_needed:
            return
        blocks = [self._block_pool.blocks[each] for transfer in save.job.transfers for each in transfer.block_ids]
        self._block_pool.touch(blocks)
        self._held[save] = blocks
        save.state.num_holds += 1

    def release(self, save: InflightSave) -> None:
        """Call this only once no rank will publish what it reads from the blocks."""
        blocks = self._held.pop(save, None)
        if blocks is None:
            return
        self._block_pool.free_blocks(reversed(blocks))
        save.state.num_holds -= 1
        if not save.state.num_holds:
            self._requeue(self._finished.pop(save.state, ()))

    def release_all(self) -> None:
        for save in list(self._held):
            self.release(save)

    def on_finished(self, state: RequestState) -> None:
        if state.num_holds:
            tables = self._cache_manager.get_block_ids(state.request.request_id)
            full_groups = [each.id for each in state.cache.groups if each.group.window is None]
            self._finished[state] = [block_id for group_id in full_groups for block_id in tables[group_id]]

    def keeps_blocks_from_requests(self) -> bool:
        return any(block.ref_cnt == 1 for blocks in self._held.values() for block in blocks)

    def give_way(self, states: Mapping[str, RequestState]) -> list[int]:
        """Return the ids of the saves to cancel, so that a request that was refused blocks in this step gets them."""
        request = self._refused
        self._refused = None
        if request is None or not self._held:
            return []
        victims = self._choose_victims(self._shortfall(request, states.get(request.request_id)))
        for save in victims:
            save.gave_way = True
        return [save.job.id for save in victims]

    def _allocate(self, allocate: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = allocate(request, *args, **kwargs)
        if blocks is None and self._refused is None:
            self._refused = request
        return blocks

    def _shortfall(self, request: Any, state: RequestState | None) -> int:
        """Estimate how many more free blocks a refused request needs. If it is refused again, more saves give way."""
        if state is None or request.status == RequestStatus.RUNNING:
            return 1
        num_free: int = self._block_pool.get_num_free_blocks()
        if self._num_blocks_for(state, request.num_tokens) <= num_free:
            return 0  # vLLM has other reasons too, such as a recurrent state that is not ready.
        num_new_tokens = request.num_tokens - max(request.num_computed_tokens, state.num_local_tokens)
        return max(1, self._num_blocks_for(state, num_new_tokens) - num_free)

    def _num_blocks_for(self, state: RequestState, num_tokens: int) -> int:
        total = 0
        for layout in state.cache.groups:
            block_size = layout.group.stride * state.hash_block_size
            num_blocks = math.ceil(num_tokens / block_size)
            if layout.group.window is not None:
                num_step_blocks = 1 if layout.is_recurrent else math.ceil(self._max_step_tokens / block_size)
                num_blocks = min(num_blocks, layout.group.window + num_step_blocks)
            total += num_blocks
        return min(total, int(self._block_pool.num_gpu_blocks) - 1)

    def _choose_victims(self, num_blocks: int) -> list[InflightSave]:
        """Return the least useful saves whose end frees so many blocks, or none if all of them would not."""
        gains = {save: sum(block.ref_cnt == 1 for block in blocks) for save, blocks in self._held.items()}
        if sum(gains.values()) < num_blocks:
            return []
        num_blocks -= sum(gain for save, gain in gains.items() if save.gave_way)
        candidates = [save for save, gain in gains.items() if gain and not save.gave_way and not save.is_awaited]
        # A chain is of use up to its first hole, so it is cut from the end.
        candidates.sort(key=lambda save: (save.is_spare, save.start, save.job.id))
        victims = []
        while candidates and num_blocks > 0:
            victims.append(candidates.pop())
            num_blocks -= gains[victims[-1]]
        return victims

    def _requeue(self, block_ids: Iterable[int]) -> None:
        """Restore vLLM's own order of eviction. A chain's head was freed before its held tail, and would go first."""
        blocks = [self._block_pool.blocks[block_id] for block_id in block_ids]
        cached = [block for block in blocks if block.ref_cnt == 0 and block.block_hash is not None]
        self._block_pool.touch(cached)
        self._block_pool.free_blocks(reversed(cached))
