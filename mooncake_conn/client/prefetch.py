"""The tiers behind the pool, as an engine uses them. With none set, nothing here starts anything."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..counters import Counters
from ..identity import Fixes
from ..settings import Settings
from ..tiers.mover import FetchHandle, FetchRequest, Mover
from .prefix import Prefix


class Prefetch:
    """A copy from the tiers into the pool that is under way. It ends within the tiers' timeouts."""

    def __init__(self, mover: Mover, handle: FetchHandle) -> None:
        self._mover = mover
        self._handle = handle

    def is_pending(self) -> bool:
        """Once this is false, match the prefix again."""
        return self._mover.is_pending(self._handle)

    def cancel(self) -> None:
        self._mover.cancel(self._handle)


class Prefetcher:
    def __init__(self, settings: Settings, counters: Counters, *, is_enabled: bool) -> None:
        self.has_tiers = is_enabled and bool(settings.tiers or settings.listen)
        self._start_mover = functools.partial(Mover, settings, counters)
        self._mover = self._start_mover() if self.has_tiers else None

    def set_identity(self, facts: Mapping[str, Any] | None, fixes: Fixes) -> None:
        if self.has_tiers and facts is not None:
            self._mover = self._mover or self._start_mover()
        if self._mover:
            self._mover.set_identity(facts, fixes)

    def start(self, prefix: Prefix, start: int, limit: int, request: int, *, may_write: bool) -> Prefetch | None:
        if not self._mover:
            return None
        handle = self._mover.fetch(
            FetchRequest(prefix.hashes, start, limit, prefix.index, may_write, request, prefix.tenant)
        )
        return None if handle is None else Prefetch(self._mover, handle)

    def offer(self, namespace: bytes, hashes: Sequence[bytes]) -> None:
        if self._mover:
            self._mover.offer(namespace, hashes)

    def close(self) -> None:
        if self._mover:
            self._mover.close()
            self._mover = None
