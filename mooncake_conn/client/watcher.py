"""Follows which blocks are in the pool, for a host that tells routers of them."""

import threading
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..pool.store import Store
from .layout import ModelLayout
from .prefix import Prefix


class _Shelf(NamedTuple):
    namespace: bytes
    group_index: int


class BlockWatcher:
    """Other processes evict without telling us, so a host polls. Safe to share between threads."""

    def __init__(self, store: Store, layout: ModelLayout) -> None:
        self._store = store
        self._layout = layout
        self._lock = threading.Lock()
        self._watched: dict[_Shelf, dict[int, object]] = {}  # The host's label for each block, by its key.

    def watch(self, prefix: Prefix, group_index: int, labels: dict[int, object]) -> list[int]:
        """Watch those of some blocks that are in the pool, and return the indices of the ones that are new.

        `labels` has, for each of a range of block indices, what `take` shall return for that block.
        """
        if not labels:
            return []
        blocks = range(min(labels), max(labels) + 1)
        keys = prefix.keys[prefix.index.groups[group_index].positions(blocks)].tolist()
        added = []
        with self._store.attempt() as slots, self._lock:
            if slots:
                found = prefix.index.locate(slots.table, prefix.keys, group_index, blocks)
                watched = self._watched.setdefault(_Shelf(prefix.namespace, group_index), {})
                for offset in np.flatnonzero(found >= 0).tolist():
                    if keys[offset] not in watched:
                        watched[keys[offset]] = labels[blocks[offset]]
                        added.append(blocks[offset])
        return added

    def find_removed(self) -> list[tuple[_Shelf, list[int]]]:
        """Look for watched blocks that have left the pool. This is the slow half of a poll, and changes nothing."""
        removed = []
        for shelf in list(self._watched):
            with self._lock:
                keys = np.fromiter(self._watched.get(shelf, ()), np.uint64)
            for layout in self._layout.index(shelf.namespace).layouts[shelf.group_index]:
                keys = keys[~self._store.present(layout, keys)]
            removed.append((shelf, keys.tolist()))
        return removed

    def take(self, removed: list[tuple[_Shelf, list[int]]] | None = None) -> dict[int, list[object]]:
        """Stop watching what `find_removed` found, or else all blocks. Return their labels, by the group's id."""
        labels = defaultdict(list)
        with self._lock:
            if removed is None:
                removed = [(shelf, list(watched)) for shelf, watched in self._watched.items()]
            for shelf, keys in removed:
                watched = self._watched.get(shelf, {})
                for key in keys:
                    if key in watched:
                        labels[self._layout.groups[shelf.group_index].id].append(watched.pop(key))
                if not watched:
                    self._watched.pop(shelf, None)
        return labels
