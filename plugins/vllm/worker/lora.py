"""What each LoRA adapter's content was when this worker loaded it.

The scheduler names a request's blocks by the adapter's files as they are now, which may differ.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from mooncake_conn.weights import UnknownWeightsError, digest_files

from ...common.files import adapter_files
from ...common.jobs import Adapter, Job
from .. import patches


class LoadedAdapters:
    def __init__(self) -> None:
        self._digest_by_id: dict[int, str | None] = {}  # None if its files changed while it was loading.
        self._digest_by_path: dict[str, str | None] = {}
        self._first_step_by_path: dict[str, int] = {}  # The first step that ran with its present content.
        self._reloaded_paths: set[str] = set()

    def watch(self, model_runner: Any) -> None:
        patches.LORA_MANAGER.read(model_runner)
        patches.LOAD_ADAPTER.wrap(model_runner.lora_manager, self._load_adapter)

    def may_load(self, job: Job) -> bool:
        """An adapter that is not loaded yet will be, from the files that the scheduler has just read."""
        adapter = job.adapter
        return adapter is None or adapter.id not in self._digest_by_id or self._is_loaded(adapter)

    def may_save(self, job: Job) -> bool:
        """vLLM's own cache keeps an adapter's old KV under the same hashes, and what rests on that is wrong too."""
        adapter = job.adapter
        if adapter is None:
            return True
        return self._is_loaded(adapter) and job.oldest_step >= self._first_step_by_path.get(adapter.path, 0)

    def note_forward_pass(self, step: int, adapters: Iterable[Adapter]) -> None:
        """Record the step at which each reloaded adapter first ran. One that ran with other content starts later."""
        while self._reloaded_paths:
            self._first_step_by_path[self._reloaded_paths.pop()] = step
        for adapter in adapters:
            if not self._is_loaded(adapter):
                self._first_step_by_path[adapter.path] = step + 1

    def _is_loaded(self, adapter: Adapter) -> bool:
        return self._digest_by_id.get(adapter.id) == adapter.digest

    def _load_adapter(self, load: Callable[[Any], Any], lora_request: Any) -> Any:
        start_ns = time.time_ns()
        path = lora_request.lora_path
        adapter = load(lora_request)
        try:
            digest = digest_files(adapter_files(path), start_ns)
        except (UnknownWeightsError, OSError):
            digest = None
        if digest is None or self._digest_by_path.get(path, digest) != digest:
            self._reloaded_paths.add(path)
        self._digest_by_id[lora_request.lora_int_id] = digest
        self._digest_by_path[path] = digest
        return adapter
