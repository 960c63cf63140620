"""Follows which blocks are in the pool, for an engine that tells routers of them.

Other processes evict without telling us, so we poll. The watcher remembers the slot of each part. A poll compares
those slots' keys with the table's in one pass, and looks up only the blocks whose slots have changed.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..pool.index.prefix_index import Layout
from ..pool.index.table import Field, Integers, Keys, Rows, Table, namespace_key
from ..pool.store import Store
from .layout import ModelLayout
from .prefix import Prefix

RESCAN_SECONDS = 2.0  # A damaged block leaves the pool without changing its header.
MAX_LOCKED_SLOTS = 8192  # A poll lets `watch` in after this many.

_PART = np.dtype([("row_key", "<u8"), ("block_key", "<u8"), ("watch_list", "<i8")])

Removed = list[tuple[int, list[int]]]
"""The keys of some blocks, by the number of their watch list."""


@dataclass
class _WatchList:
    """The watched blocks of one cache group, for the model or for one of its variants."""

    number: int
    namespace: bytes
    group_index: int
    layouts: Sequence[Layout]
    labels: dict[int, object] = field(default_factory=dict)  # The plugin's label for each block, by its key.


class BlockWatcher:
    """Safe to share between threads, of which one polls."""

    def __init__(self, store: Store, layout: ModelLayout) -> None:
        self._store = store
        self._layout = layout
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._watch_lists: dict[int, _WatchList] = {}
        self._watch_lists_by_name: dict[tuple[bytes, int], _WatchList] = {}
        self._parts = np.zeros(0, _PART)  # By slot. The row's key is zero where none is watched.
        self._displaced: list[NDArray[np.void]] = []  # Parts whose slots went to other watched parts before a poll.
        self._scanned_version: object = None
        self._rescan_after = 0.0

    def watch(self, prefix: Prefix, group_index: int, labels: dict[int, object]) -> list[int]:
        """Watch those of some blocks that are in the pool, and return the indices of the ones that are new.

        `labels` has, for each of a range of block indices, what `take` shall return for that block.
        """
        if not labels:
            return []
        blocks = range(min(labels), max(labels) + 1)
        keys = prefix.keys[prefix.index.groups[group_index].positions(blocks)]
        added = []
        with self._store.attempt() as slots, self._lock:
            if not slots:
                return []
            watch_list = self._watch_list_for(prefix, group_index)
            offsets = np.flatnonzero([key not in watch_list.labels for key in keys.tolist()])
            for offset in offsets[self._follow(slots.table.rows, watch_list, keys[offsets])].tolist():
                watch_list.labels[keys.item(offset)] = labels[blocks[offset]]
                added.append(blocks[offset])
            self._drop_if_empty(watch_list)
        return added

    def find_removed(self) -> Removed:
        """Return the watched blocks that have left the pool, for `take`. This is the slow half of a poll."""
        with self._store.attempt() as slots:
            if slots:
                return self._find_removed(slots.table)
        with self._lock:
            return self._everything()

    def take(self, removed: Removed | None = None) -> dict[int, list[object]]:
        """Stop watching what `find_removed` found, or else all blocks. Return their labels, by the group's id."""
        labels = defaultdict(list)
        with self._lock:
            for number, keys in self._everything() if removed is None else removed:
                watch_list = self._watch_lists.get(number)
                if watch_list is None:
                    continue
                group_id = self._layout.groups[watch_list.group_index].id
                for key in keys:
                    if key in watch_list.labels:
                        labels[group_id].append(watch_list.labels.pop(key))
                self._drop_if_empty(watch_list)
            if not self._watch_lists:
                self._parts = np.zeros(0, _PART)
                self._displaced = []
        return labels

    def _find_removed(self, table: Table) -> Removed:
        version = (table.generation, table.header[Field.EVICTIONS], table.header[Field.CHARGED])
        if version == self._scanned_version and time.monotonic() < self._rescan_after:
            return []
        self._scanned_version = version
        self._rescan_after = time.monotonic() + RESCAN_SECONDS
        changed = _changed_slots(self._parts["row_key"], table.rows)
        removed = []
        for start in range(0, len(changed) + 1, MAX_LOCKED_SLOTS):
            with self._lock:
                removed += self._look_again(table.rows, changed[start : start + MAX_LOCKED_SLOTS])
        return removed

    def _look_again(self, rows: Rows, slots: Integers) -> Removed:
        """Look up the blocks that had parts in these slots. One may have been stored again, or in another layout."""
        slots = slots[slots < len(self._parts)]
        parts = np.concatenate([self._parts[slots], *self._displaced])
        self._parts[slots] = 0
        self._displaced = []
        parts = parts[parts["row_key"] != 0]
        parts = parts[np.argsort(parts["watch_list"])]
        numbers, starts = np.unique(parts["watch_list"], return_index=True)
        removed = []
        for number, block_keys in zip(numbers.tolist(), np.split(parts["block_key"], starts[1:]), strict=False):
            watch_list = self._watch_lists.get(number)
            if watch_list:
                keys = np.array([key for key in set(block_keys.tolist()) if key in watch_list.labels], np.uint64)
                removed.append((number, keys[~self._follow(rows, watch_list, keys)].tolist()))
        return removed

    def _follow(self, rows: Rows, watch_list: _WatchList, keys: Keys) -> NDArray[np.bool_]:
        """Remember the slots of those blocks that are whole in the pool, and return which those are."""
        if len(self._parts) < rows.count:
            self._parts = np.concatenate([self._parts, np.zeros(rows.count - len(self._parts), _PART)])
        is_found = np.zeros(len(keys), np.bool_)
        for layout in watch_list.layouts:
            missing = np.flatnonzero(~is_found)
            if not len(missing):
                break
            parts = np.empty((len(missing), len(layout)), _PART)
            parts["block_key"] = keys[missing, None]
            parts["row_key"] = parts["block_key"] ^ np.array([namespace_key(namespace) for namespace in layout])
            parts["watch_list"] = watch_list.number
            slots = rows.find(parts["row_key"].ravel()).reshape(parts.shape)
            is_whole = (slots >= 0).all(axis=1)
            is_found[missing] = is_whole
            self._remember(slots[is_whole].ravel(), parts[is_whole].ravel())
        return is_found

    def _remember(self, slots: Integers, parts: NDArray[np.void]) -> None:
        former = self._parts[slots]
        displaced = former[(former["row_key"] != 0) & (former["row_key"] != parts["row_key"])]
        if len(displaced):
            self._displaced.append(displaced)
            self._scanned_version = None
        self._parts[slots] = parts

    def _watch_list_for(self, prefix: Prefix, group_index: int) -> _WatchList:
        watch_list = self._watch_lists_by_name.get((prefix.namespace, group_index))
        if watch_list is None:
            watch_list = _WatchList(
                next(self._numbers), prefix.namespace, group_index, prefix.index.layouts[group_index]
            )
            self._watch_lists[watch_list.number] = watch_list
            self._watch_lists_by_name[watch_list.namespace, group_index] = watch_list
        return watch_list

    def _drop_if_empty(self, watch_list: _WatchList) -> None:
        if not watch_list.labels:
            del self._watch_lists[watch_list.number]
            del self._watch_lists_by_name[watch_list.namespace, watch_list.group_index]

    def _everything(self) -> Removed:
        return [(number, list(watch_list.labels)) for number, watch_list in self._watch_lists.items()]


def _changed_slots(row_keys: Keys, rows: Rows) -> Integers:
    watched = np.flatnonzero(row_keys != 0)
    # The mask is for a smaller table that has replaced ours.
    changed: Integers = watched[rows.key[watched & (rows.count - 1)] != row_keys[watched]]
    return changed
