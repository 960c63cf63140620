"""What each LoRA adapter is in this worker. The scheduler names a request's blocks by the adapter's present files.

An adapter has its files' name while it is the object that vLLM loaded from them, with the same tensors and slot.
"""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vllm.lora.request import LoRARequest

from mooncake_conn.weights import digest_files

from ...common.jobs import Adapter, Job
from ...common.weights.files import adapter_files
from ...common.weights.live_digest import Snapshot
from .. import patches, user_settings


@dataclass
class _Loaded:
    model: "weakref.ref[Any]"
    path: str
    name: str | None = None
    tensors: str | None = None  # These two digests are taken only if a user's code may have run.
    slot: str | None = None


class LoadedAdapters:
    def __init__(self) -> None:
        self._manager: Any = None
        self._takes_digests = False
        self._loaded: dict[int, _Loaded] = {}
        self._name_by_path: dict[str, str | None] = {}
        self._first_step_by_path: dict[str, int] = {}  # The first step that ran with its present content.
        self._reloaded_paths: set[str] = set()

    def watch(self, model_runner: Any, *, takes_digests: bool) -> None:
        self._manager = patches.LORA_MANAGER.read(model_runner)["lora_manager"]
        self._takes_digests = takes_digests
        patches.ADAPTER_SLOTS.read(self._manager)
        patches.ADD_ADAPTER.wrap(self._manager, self._add_adapter)

    def check(self) -> None:
        """Take the name from each adapter that has changed, or of which we cannot tell."""
        self._takes_digests = True
        for adapter_id, loaded in self._loaded.items():
            is_unchanged = False
            with contextlib.suppress(Exception):
                is_slot_unchanged = self._digest_slot(adapter_id) in (None, loaded.slot)
                is_unchanged = is_slot_unchanged and _digest_tensors(loaded.model()) == loaded.tensors
            if not is_unchanged:
                loaded.name = None

    def may_load(self, job: Job) -> bool:
        """An adapter that is not loaded yet will be, from the files that the scheduler has just read."""
        adapter = job.adapter
        if adapter is None:
            return True
        return self._has_vllms_loader() if self._find(adapter.id) is None else self._is_loaded(adapter)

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
        loaded = self._loaded.get(adapter.id)
        model = self._find(adapter.id)
        return loaded is not None and model is not None and loaded.model() is model and loaded.name == adapter.name

    def _find(self, adapter_id: int) -> Any:
        return self._manager._adapter_manager.list_adapters().get(adapter_id)

    def _has_vllms_loader(self) -> bool:
        """A trainer's own loader may take the tensors from anywhere."""
        load = getattr(self._manager, "_load_adapter", None)
        return str(getattr(load, "__globals__", {}).get("__name__")).startswith("vllm.")

    def _add_adapter(self, add: Callable[[Any], Any], lora_request: Any) -> Any:
        """vLLM calls this in every step that uses the adapter. It loads it if need be, and gives it a slot."""
        adapter_id = lora_request.lora_int_id
        start_ns = time.time_ns()
        before = self._find(adapter_id)
        had_slot = adapter_id in self._manager._adapter_manager.lora_index_to_id
        result = add(lora_request)
        model = self._find(adapter_id)
        with contextlib.suppress(Exception):  # The adapter is then left without a name, or loses it at the next check.
            if model is not before:
                self._note_load(lora_request, model, start_ns)
            elif not had_slot and self._takes_digests and _digest_tensors(model) == self._loaded[adapter_id].tensors:
                self._loaded[adapter_id].slot = self._digest_slot(adapter_id)
        return result

    def _note_load(self, request: Any, model: Any, start_ns: int) -> None:
        path = request.lora_path
        loaded = _Loaded(weakref.ref(model), path)
        self._loaded = {key: each for key, each in self._loaded.items() if each.model()} | {request.lora_int_id: loaded}
        try:
            if self._takes_digests:
                loaded.tensors = _digest_tensors(model)
                loaded.slot = self._digest_slot(request.lora_int_id)
            if type(request) is LoRARequest and self._has_vllms_loader():
                loaded.name = user_settings.adapter_name(request, digest_files(adapter_files(path), start_ns))
        finally:
            if loaded.name is None or self._name_by_path.get(path, loaded.name) != loaded.name:
                self._reloaded_paths.add(path)
            self._name_by_path[path] = loaded.name

    def _digest_slot(self, adapter_id: int) -> str | None:
        """Each layer has stacks of tensors with a row for each slot. Return None if the adapter has no slot."""
        manager = self._manager._adapter_manager
        if adapter_id not in manager.lora_index_to_id:
            return None
        slot = manager.lora_index_to_id.index(adapter_id)
        rows = [
            stack[slot]
            for module in manager.modules.values()
            for name, value in vars(module).items()
            if name.endswith(("_stacked", "adapter_enabled")) and not isinstance(value, list)  # A list has only views.
            for stack in (value if isinstance(value, tuple) else [value])
        ]
        if not rows:
            raise LookupError("vLLM keeps its slots elsewhere")
        return Snapshot(rows).digest()


def _digest_tensors(model: Any) -> str:
    return Snapshot([model.loras, getattr(model, "modules_to_save", None)], ("vllm.lora.",)).digest()
