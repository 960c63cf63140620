"""KV events: tells cache-aware routers which blocks this engine can load from the pool, and when they go."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from mooncake_conn.client import BlockWatcher, GroupLayout, ModelCache

from .. import compat, patches
from .request_state import RequestState

POLL_SECONDS = 0.25
MAX_POLLING_SHARE = 0.02  # Of one core. A large pool is polled less often.
IDLE_SECONDS = 1.0


class KVEventPublisher:
    """Does nothing unless the engine publishes KV events."""

    def __init__(self, config: Any) -> None:
        self._is_wanted = bool(config.kv_events_config and config.kv_events_config.enable_kv_cache_events)
        self._scheduler: Any = None
        self._cache_manager: Any = None
        self._cache: ModelCache | None = None
        self._watcher: BlockWatcher | None = None
        self._lock = threading.Lock()  # Keeps the events in the order of the watcher's changes.
        self._events: list[Any] = []
        self._taken_at = 0.0
        self._is_closed = threading.Event()
        self._poller = threading.Thread(target=self._poll, name="mooncake-conn-poll", daemon=True)

    def bind(self, cache_manager: Any) -> None:
        if self._is_wanted:
            self._scheduler = patches.SCHEDULER.require()
            patches.EVENT_METADATA.read(cache_manager)
            self._cache_manager = cache_manager
            self._poller.start()

    def follow(self, cache: ModelCache | None) -> None:
        """Withdraw all blocks if the engine's identity has changed, or it has stopped sharing."""
        if not self._is_wanted or cache is self._cache:
            return
        with self._lock:
            if self._watcher:
                self._add_removals(self._watcher.take())
            self._cache = cache
            self._watcher = cache.new_watcher() if cache else None

    def announce(self, state: RequestState, end: int) -> None:
        """Announce the request's blocks, up to `end`, that are in the pool and new to the routers."""
        if self._watcher is None or state.cache is not self._cache:
            return
        with self._lock:
            for group_index, layout in enumerate(state.cache.groups):
                stride = layout.group.stride
                # A recurrent state can come late, so its few blocks are always looked at again.
                start = 0 if layout.is_recurrent else state.num_announced // stride
                names = {index: _event_hash(state, layout, index) for index in range(start, end // stride)}
                for index in self._watcher.watch(state.prefix, group_index, names):
                    self._events.append(self._block_stored(state, layout, index))
        state.num_announced = max(state.num_announced, end)

    def take_events(self) -> list[Any]:
        if not self._is_wanted:
            return []
        with self._lock:
            events = self._events
            self._events = []
            self._taken_at = time.monotonic()
        return events

    def on_reset(self) -> None:
        """vLLM has told the routers that all its blocks are gone."""
        with self._lock:
            self._events = []
            if self._watcher:
                self._watcher.take()

    def close(self) -> None:
        self._is_closed.set()
        if self._poller.is_alive():
            self._poller.join(IDLE_SECONDS)  # A poll under way would attach to the pool again.

    def _block_stored(self, state: RequestState, layout: GroupLayout, index: int) -> Any:
        request = state.request
        adapter = request.lora_request
        block_size = layout.group.stride * state.hash_block_size
        start = index * block_size
        kind, sliding_window = self._cache_manager.kv_cache_event_metadata[layout.id]
        return BlockStored(
            block_hashes=[_event_hash(state, layout, index)],
            parent_block_hash=_event_hash(state, layout, index - 1) if index else None,
            token_ids=list(request.all_token_ids[start : start + block_size]),
            block_size=block_size,
            lora_id=adapter and adapter.adapter_id,
            medium=MEDIUM_CPU,
            lora_name=adapter and adapter.name,
            group_idx=layout.id,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=sliding_window,
            **compat.request_event_fields(self._cache_manager.block_pool, request, start, start + block_size),
        )

    def _poll(self) -> None:
        """Find the blocks that other processes have evicted, also while this engine takes no steps."""
        pause = POLL_SECONDS
        while not self._is_closed.wait(pause):
            start = time.monotonic()
            watcher = self._watcher
            if watcher:
                removed = watcher.find_removed()
                with self._lock:
                    self._add_removals(watcher.take(removed))
            pause = max(POLL_SECONDS, (time.monotonic() - start) / MAX_POLLING_SHARE)
            self._publish_if_idle()

    def _publish_if_idle(self) -> None:
        with self._lock:
            if self._events and time.monotonic() - self._taken_at > IDLE_SECONDS:
                self._scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=self._events))
                self._events = []

    def _add_removals(self, hashes_by_group: Mapping[int, Sequence[object]]) -> None:
        for group_id, hashes in hashes_by_group.items():
            self._events.append(BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=group_id))


def _event_hash(state: RequestState, layout: GroupLayout, index: int) -> object:
    """Return the name that vLLM's own events give to a block."""
    return maybe_convert_block_hash(state.request.block_hashes[(index + 1) * layout.group.stride - 1])
