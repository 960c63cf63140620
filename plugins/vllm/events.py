"""KV events: tells cache-aware routers which blocks this engine can load from the pool, and when they go."""

import threading
import time
from typing import Any

import numpy as np
from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from mooncake_conn.pool.store import Store

from . import compat, patches
from .catalog import Catalog, Tracked

POLL_SECONDS = 0.25
MAX_POLLING_SHARE = 0.02  # Of one core. A large pool is polled less often.
IDLE_SECONDS = 1.0

Shelf = tuple[bytes, int]  # A base namespace and a cache group.


class Announcer:
    """Does nothing unless the engine publishes KV events."""

    def __init__(self, config: Any, store: Store) -> None:
        self._is_wanted = bool(config.kv_events_config and config.kv_events_config.enable_kv_cache_events)
        self._store = store
        self._scheduler: Any = None
        self._cache_manager: Any = None
        self._catalog: Catalog | None = None
        self._lock = threading.Lock()
        self._announced: dict[Shelf, dict[int, Any]] = {}  # Each block's hash in events, by its key in the table.
        self._events: list[Any] = []
        self._taken_at = 0.0
        self._ends = threading.Event()
        self._poller: threading.Thread | None = None

    def bind(self, cache_manager: Any) -> None:
        if self._is_wanted:
            self._scheduler = patches.SCHEDULER.require()
            patches.EVENT_METADATA.read(cache_manager)
            self._cache_manager = cache_manager

    def start(self, catalog: Catalog) -> None:
        if self._is_wanted:
            self._catalog = catalog
            self._poller = threading.Thread(target=self._poll, args=(catalog,), name="mooncake-conn-poll", daemon=True)
            self._poller.start()

    def announce(self, tracked: Tracked, end: int) -> None:
        """Announce the request's blocks, up to `end`, that are in the pool and new to the routers."""
        if not (catalog := self._catalog):
            return
        with self._store.attempt() as slots, self._lock:
            for index, group in enumerate(catalog.groups) if slots else ():
                assert slots
                # A recurrent state can come late, so its few blocks are always looked at again.
                start = 0 if catalog.parts[index].kind == compat.RECURRENT else tracked.num_announced // group.stride
                blocks = range(start, max(start, end // group.stride))
                found = catalog.locate(slots.table, tracked, index, blocks)
                keys = tracked.chain.keys[group.positions(blocks)].tolist()
                announced = self._announced.setdefault((tracked.base, index), {})
                for offset in np.flatnonzero(found).tolist():
                    if keys[offset] not in announced:
                        event = self._stored(tracked.request, index, blocks[offset], catalog)
                        announced[keys[offset]] = event.block_hashes[0]
                        self._events.append(event)
            tracked.num_announced = max(tracked.num_announced, end)

    def take_events(self) -> list[Any]:
        if not self._is_wanted:
            return []
        with self._lock:
            events, self._events, self._taken_at = self._events, [], time.monotonic()
        return events

    def forget(self) -> None:
        """vLLM has told the routers that all its blocks are gone."""
        with self._lock:
            self._announced, self._events = {}, []

    def withdraw(self) -> None:
        self._catalog = None
        with self._lock:
            for shelf, announced in self._announced.items():
                self._remove(shelf, list(announced))

    def close(self) -> None:
        self._ends.set()
        if self._poller:
            self._poller.join(IDLE_SECONDS)  # A poll under way would attach to the pool again.

    def _stored(self, request: Any, index: int, block: int, catalog: Catalog) -> Any:
        stride = catalog.groups[index].stride
        size, hashes = stride * catalog.hash_block_size, request.block_hashes
        kind, sliding_window = self._cache_manager.kv_cache_event_metadata[index]
        adapter = request.lora_request
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(hashes[(block + 1) * stride - 1])],
            parent_block_hash=maybe_convert_block_hash(hashes[block * stride - 1]) if block else None,
            token_ids=list(request.all_token_ids[block * size : (block + 1) * size]),
            block_size=size,
            lora_id=adapter and adapter.adapter_id,
            medium=MEDIUM_CPU,
            lora_name=adapter and adapter.name,
            group_idx=index,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=sliding_window,
            **compat.request_event_fields(self._cache_manager.block_pool, request, block * size, (block + 1) * size),
        )

    def _poll(self, catalog: Catalog) -> None:
        """Other processes evict without telling us, also while this engine takes no steps."""
        pause = POLL_SECONDS
        while not self._ends.wait(pause):
            start = time.monotonic()
            for shelf in list(self._announced):
                with self._lock:
                    keys = np.fromiter(self._announced.get(shelf, ()), np.uint64)
                for shards in catalog.parts[shelf[1]].splits:
                    keys = keys[~self._store.present(catalog.namespaces(*shelf, shards), keys)]
                with self._lock:
                    self._remove(shelf, keys.tolist())
            pause = max(POLL_SECONDS, (time.monotonic() - start) / MAX_POLLING_SHARE)
            with self._lock:
                if self._events and time.monotonic() - self._taken_at > IDLE_SECONDS:
                    self._scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=self._events))
                    self._events = []

    def _remove(self, shelf: Shelf, keys: list[int]) -> None:
        announced = self._announced.get(shelf, {})
        if hashes := [announced.pop(key) for key in keys if key in announced]:
            self._events.append(BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=shelf[1]))
