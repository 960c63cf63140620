"""The tiers behind the pool, as the scheduler uses them. With none set, nothing here starts anything."""

import atexit
import os
from collections.abc import Mapping
from typing import Any

from mooncake_conn.counters import Counters
from mooncake_conn.pool.index import PrefixIndex
from mooncake_conn.settings import Settings
from mooncake_conn.tiers.mover import FetchRequest, Mover

from .catalog import Catalog, Tracked
from .jobs import Job
from .ledger import Ledger
from .membership import Membership
from .metrics import Counts


class Remote:
    def __init__(self, settings: Settings, counts: Counts, ledger: Ledger, membership: Membership) -> None:
        self._counts, self._ledger, self._membership = counts, ledger, membership
        self._pid = os.getpid()
        self._tier_counters = Counters()
        self._mover = Mover(settings, self._tier_counters) if settings.tiers or settings.listen else None
        if self._mover:
            atexit.register(self.close)  # vLLM never shuts down an engine that runs in a script's own process.

    def set_identity(self, facts: Mapping[str, Any] | None) -> None:
        if self._mover:
            self._mover.set_identity(facts, {})

    def fetch(self, tracked: Tracked, catalog: Catalog, start: int, limit: int, *, may_write: bool) -> bool:
        """Ask the tiers, once, for what the pool lacks. Return whether to wait for them."""
        if self._mover and not tracked.has_fetched:
            groups = [
                (parts.group, [catalog.namespaces(tracked.base, index, shards) for shards in parts.splits])
                for index, parts in enumerate(catalog.parts)
            ]
            index = PrefixIndex([group for group, _ in groups], [layouts for _, layouts in groups])
            want = FetchRequest(tracked.names(), start, limit, index, may_write)
            tracked.has_fetched, tracked.ticket = True, self._mover.fetch(want)
        return tracked.ticket is not None

    def is_fetching(self, tracked: Tracked) -> bool:
        if self._mover and tracked.ticket and not self._mover.is_pending(tracked.ticket):
            tracked.ticket = None
        return tracked.ticket is not None

    def cancel(self, tracked: Tracked) -> None:
        if self._mover and tracked.ticket:
            self._mover.cancel(tracked.ticket)

    def offer(self, job: Job, catalog: Catalog) -> None:
        if self._mover:
            for transfer in job.transfers:
                for namespace in catalog.namespaces(job.base, transfer.group, transfer.shards):
                    self._mover.offer(namespace, transfer.hashes)

    def collect_counts(self) -> None:
        if self._mover:
            for (name, tier), amount in self._tier_counters.take().items():
                self._counts.add(name, amount, tier)

    def close(self) -> None:
        """The last saves of a script may be in the pool, with no step left to report them."""
        if self._mover and self._pid == os.getpid():
            atexit.unregister(self.close)
            if catalog := self._membership.catalog:
                for job in self._ledger.unreported_saves():
                    self.offer(job, catalog)
            self._mover.close()
