"""The lookups that wait for one tier. While its threads are busy they are merged, so a burst costs few calls."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ..blocks import MAX_BATCH_BLOCKS, Name
from .circuit_breaker import CircuitBreaker

# Lookups have their own threads, so that a miss does not queue behind another request's load.
NUM_LOOKUP_THREADS = 8


class _Lookup(NamedTuple):
    names: Sequence[Name]
    future: Future[Sequence[bool] | None]


class LookupQueue:
    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self._threads = ThreadPoolExecutor(NUM_LOOKUP_THREADS)
        self._lock = threading.Lock()
        self._waiting: deque[_Lookup] = deque()

    def submit(self, names: Sequence[Name]) -> Future[Sequence[bool] | None]:
        """Start to ask which of the blocks the tier has. The result is None after a fault."""
        lookup = _Lookup(names, Future())
        self._waiting.append(lookup)
        self._threads.submit(self._ask)
        return lookup.future

    def _ask(self) -> None:
        lookups = [lookup for lookup in self._take() if lookup.future.set_running_or_notify_cancel()]
        if not lookups:
            return
        names = list(dict.fromkeys(name for lookup in lookups for name in lookup.names))
        answers = self._breaker.ask(self._breaker.tier.contains, names)
        is_found = dict(zip(names, answers or (), strict=False))
        for lookup in lookups:
            lookup.future.set_result(None if answers is None else [is_found[name] for name in lookup.names])

    def _take(self) -> list[_Lookup]:
        """Take the first lookups for one call. Merging never makes it large, since some tiers go key by key."""
        lookups: list[_Lookup] = []
        names: set[Name] = set()
        with self._lock:
            while self._waiting:
                merged = names.union(self._waiting[0].names)
                if lookups and len(merged) > max(MAX_BATCH_BLOCKS, len(names)):
                    break
                lookups.append(self._waiting.popleft())
                names = merged
        return lookups
