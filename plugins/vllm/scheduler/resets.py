"""Gives back all that our jobs hold, so that vLLM can reset its prefix cache. A sleep and a pause make such a reset."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.request import RequestStatus

from .. import patches
from ..metadata import WorkerMetadata, drain_call
from .block_holds import BlockHolds
from .job_tracker import JobTracker
from .request_state import RequestState
from .requeues import Requeues


class Resets:
    def __init__(self, config: Any, jobs: JobTracker, holds: BlockHolds, requeues: Requeues) -> None:
        self._drain_call = drain_call(config.kv_transfer_config.kv_connector_extra_config)
        self._jobs = jobs
        self._holds = holds
        self._requeues = requeues

    def bind(self, core: Any, cache_manager: Any) -> None:
        self._core = core
        self._cache_manager = cache_manager
        self._is_only_connector = patches.outer_connector() is None

    def prepare(self, states: Iterable[RequestState], on_worker_output: Callable[[WorkerMetadata], None]) -> None:
        """End every job now. Waiting for steps to report them would deadlock, as a reset runs between two steps."""
        scheduler = self._core.scheduler
        if scheduler.running:
            return  # vLLM refuses this reset, with or without us.
        # A request has blocks from the start of its load, and keeps them after an abort until the load is reported.
        parked = {load.state for load in self._jobs.loads()}
        parked.update(each for each in states if each.is_parked)
        # A cancelled save is reported at once, so a copy may outlast all jobs. A sleep is about to unmap its blocks.
        if self._jobs or (self._holds.are_needed and self._jobs.next_id):
            outputs = self._core.model_executor.collective_rpc(self._drain_call, args=(self._jobs.next_id,))
            self._holds.release_all()
            for output in outputs:
                on_worker_output(output)
        for state in parked:
            self._take_back_blocks(scheduler, state.request)
            state.start_over()
        # vLLM keeps these from a consumer's loads until the steps in flight have ended. Ours queue behind those steps.
        while self._is_only_connector and scheduler.deferred_frees:
            _, blocks = scheduler.deferred_frees.popleft()
            self._cache_manager.block_pool.free_blocks(reversed(blocks))

    def _take_back_blocks(self, scheduler: Any, request: Any) -> None:
        """Leave a request as vLLM does after a failed load: with no blocks, to be looked up again."""
        request.num_computed_tokens = 0
        self._cache_manager.free(request)
        self._requeues.add(request)
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            scheduler.failed_recving_kv_req_ids.add(request.request_id)
