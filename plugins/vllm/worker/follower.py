"""What a rank does for its host's pool, if the scheduler is on another host."""

from dataclasses import replace

from mooncake_conn.client import CacheClient, Mirror

from ...common.jobs import Job
from ..metadata import ConnectorMetadata, Placement


class Follower:
    def __init__(self, client: CacheClient, rank: int) -> None:
        self.host: int | None = None  # None if the engine has one host. The scheduler's is 0.
        self._client = client
        self._rank = rank
        self._facts: object = None
        self._mirror: Mirror | None = None

    def follow(self, metadata: ConnectorMetadata) -> None:
        if metadata.placement:
            self._move(metadata.placement)
        if self._mirror:
            self._mirror.follow(metadata.prefix_updates)

    def adapt(self, save: Job) -> Job:
        if not self._mirror:
            return save
        return replace(save, transfers=self._mirror.with_own_priorities(save.prefix_id, save.transfers))

    def _move(self, placement: Placement) -> None:
        self.host, own = next(each for each in enumerate(placement.engine.hosts) if self._rank in each[1].ranks)
        facts = placement.facts
        if not self.host or not placement.parts[self._rank]:
            return
        if facts is None:
            self._client.close()
        elif self._rank == own.ranks[0]:
            self._client.describe(facts, placement.layout_of(own.ranks), replace(placement.engine, own_host=self.host))
        # The requests under way outlast a change that is only in a host's trouble.
        if facts is not None and facts != self._facts:
            self._mirror = self._client.new_mirror(facts, placement.layout_of([self._rank]))
        self._facts = facts
