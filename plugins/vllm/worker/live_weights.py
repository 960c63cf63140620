"""Tells the scheduler what one rank's weights are now. vLLM never tells a connector that they have changed."""

from collections.abc import Iterable
from typing import Any

import torch

from ...common.errors import UnsupportedError
from ...common.weights.live_digest import Snapshot
from .. import patches
from ..log import explain
from ..metadata import WeightsReport

# Objects of these packages hold tensors that are derived from weights, such as a kernel's scales or its handle.
_HELPER_PACKAGES = ("vllm.model_executor.", "vllm.models.", "vllm.v1.attention.", "vllm._cpu_ops", "vllm._custom_ops")


def can_change_without_a_call(config: Any) -> bool:
    """Return whether a user's code runs in this worker's process. Call it while the engine starts."""
    core = patches.ENGINE_CORE.find()
    is_in_callers_process = core is not None and not hasattr(core, "input_queue")
    parallel = config.parallel_config
    has_users_worker = parallel.worker_extension_cls or parallel.worker_cls.partition(".")[0] not in ("vllm", "auto")
    return bool(is_in_callers_process or has_users_worker)


class LiveWeights:
    def __init__(self, worker: Any, config: Any) -> None:
        self._worker = worker
        self._config = config
        self._start: Snapshot | None = None
        self._start_problem = ""
        self._kv_caches: set[range] = set()

    def leave_out(self, kv_caches: Iterable[torch.Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in kv_caches]
        self._kv_caches = {range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}

    def start(self) -> str | None:
        """Remember the model after vLLM's warm-up. Return its digest, if that covers all of its weights."""
        try:
            self._start = self._snapshot()
        except Exception as error:  # That matters only once they may have changed.
            self._start_problem = _explain(error)
            return None
        return None if self._start.has_hidden_weights else self._start.digest()

    def report(self) -> WeightsReport:
        if self._start is None:
            return WeightsReport(problem=self._start_problem)
        try:
            return self._compare(self._snapshot(), self._start)
        except Exception as error:
            is_short_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            return WeightsReport(problem=_explain(error), may_succeed_later=is_short_of_memory)

    def _snapshot(self) -> Snapshot:
        prefetch = self._config.offload_config.prefetch
        if self._config.parallel_config.enable_eplb or prefetch.offload_group_size:
            raise UnsupportedError("EPLB or offloading by prefetching moves them while it runs")
        models = {"": self._worker.get_model(), "drafter": self._worker.get_draft_model()}
        return Snapshot(models, _HELPER_PACKAGES, self._kv_caches)

    def _compare(self, now: Snapshot, start: Snapshot) -> WeightsReport:
        changed = now.changed_values(start)
        changed_code = now.changed_code(start)
        moved = now.moved_tensors(start)
        if (changed or changed_code) and start.has_hidden_weights:
            raise UnsupportedError("the CPU backend has packed some of them where they cannot be read")
        if changed_code:
            raise UnsupportedError(f"its code is not as at the start, in {changed_code[0]}")
        if moved and self._config.compilation_config.cudagraph_mode.name != "NONE":
            raise UnsupportedError(f"the tensor {moved[0]} has moved, and captured graphs still read the old one")
        return WeightsReport(now.digest(start), first_change=next(iter(changed), None))


def _explain(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "there was no memory to check them"
    return explain(error) if isinstance(error, UnsupportedError) else f"reading them failed with {error!r}"
