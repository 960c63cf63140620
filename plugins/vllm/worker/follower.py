"""What a rank does for its host's pool, if the scheduler is on another host."""

from dataclasses import replace

from mooncake_conn.client import CacheClient, ProbeAnswer

from ..metadata import ConnectorMetadata, Placement


class Follower:
    def __init__(self, client: CacheClient, rank: int) -> None:
        self.host: int | None = None  # None if the engine has one host. The scheduler's is 0.
        self._client = client
        self._rank = rank
        self._is_first = False
        self._facts: object = None

    def follow(self, metadata: ConnectorMetadata) -> list[ProbeAnswer]:
        if metadata.placement:
            self._move(metadata.placement)
        mirror = self._client.mirror
        return mirror.follow(metadata.prefix_updates) if mirror and self._is_first else []

    def _move(self, placement: Placement) -> None:
        self.host, own = next(each for each in enumerate(placement.engine.hosts) if self._rank in each[1].ranks)
        if not self.host:
            return
        self._is_first = self._rank == own.ranks[0]
        engine = replace(placement.engine, own_host=self.host)
        if placement.problem:
            self._facts = None
            if self._is_first:
                self._client.record_problem(placement.facts, engine, placement.problem)
            return
        layout = placement.layout_of(own.ranks)
        if self._is_first:
            self._client.describe(placement.facts, layout, engine)
        # The requests under way outlast a change that is only in a host's trouble.
        if placement.facts != self._facts:
            self._facts = placement.facts
            self._client.start_mirror(placement.facts, layout, self.host, placement.engine_id)
