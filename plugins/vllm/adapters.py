"""LoRA adapters by content. vLLM hashes only an adapter's name and path, and its files can change under both.

The scheduler names a request's blocks by the files as they are. Each worker checks that against what it really loaded.
"""

import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from mooncake_conn.weights import UnknownWeightsError, digest_files

from . import patches
from .checkpoints import adapter_files
from .jobs import Adapter, Job

MAX_KNOWN_ADAPTERS = 4096
SETTLE_NS = 2 * 10**9  # The coarsest clock of a file system. Within it, a second write may leave the same times.


class AdapterFiles:
    """The scheduler's side. Its cache may be wrong without harm, since the workers keep none."""

    def __init__(self) -> None:
        self._digests: dict[object, str] = {}

    def identify(self, lora_request: Any) -> Adapter:
        try:
            files = adapter_files(lora_request.lora_path)
            states = tuple((s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, files))
        except OSError as error:
            raise UnknownWeightsError(str(error)) from None
        digest = self._digests.get(states) or digest_files(files)
        if len(self._digests) >= MAX_KNOWN_ADAPTERS:
            self._digests.clear()
        if time.time_ns() - max(state[-1] for state in states) > SETTLE_NS:
            self._digests[states] = digest
        return Adapter(lora_request.lora_int_id, lora_request.lora_path, digest)


class LoadedAdapters:
    """A worker's side."""

    def __init__(self) -> None:
        self._by_id: dict[int, str | None] = {}
        self._by_path: dict[str, str | None] = {}
        self._changed_at: dict[str, int] = {}  # By path: the first step that ran its present content.
        self._changed_paths: set[str] = set()

    def watch(self, model_runner: Any) -> None:
        patches.LORA_MANAGER.read(model_runner)
        patches.LOAD_ADAPTER.wrap(model_runner.lora_manager, self._while_loading)

    def may_load(self, job: Job) -> bool:
        """An adapter that is not loaded yet will be, from the files that the scheduler has just read."""
        return not job.adapter or self._by_id.get(job.adapter.id, job.adapter.digest) == job.adapter.digest

    def may_save(self, job: Job) -> bool:
        """vLLM's own cache keeps an adapter's old KV under the same hashes, and what rests on that is wrong too."""
        adapter = job.adapter
        return not adapter or (self._is_loaded(adapter) and job.oldest_step >= self._changed_at.get(adapter.path, 0))

    def note_forward_pass(self, step: int, adapters: Iterable[Adapter]) -> None:
        """Date the changes that it was the first to run with, and any KV that it made with other content."""
        while self._changed_paths:
            self._changed_at[self._changed_paths.pop()] = step
        for adapter in adapters:
            if not self._is_loaded(adapter):
                self._changed_at[adapter.path] = step + 1

    def _is_loaded(self, adapter: Adapter) -> bool:
        return self._by_id.get(adapter.id) == adapter.digest

    def _while_loading(self, load: Callable[[Any], Any], lora_request: Any) -> Any:
        start_ns, path = time.time_ns(), lora_request.lora_path
        adapter = load(lora_request)
        try:
            digest = digest_files(adapter_files(path), start_ns)
        except (UnknownWeightsError, OSError):
            digest = None
        if self._by_path.get(path, digest) != digest or digest is None:
            self._changed_paths.add(path)
        self._by_id[lora_request.lora_int_id] = self._by_path[path] = digest
        return adapter
