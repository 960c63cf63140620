"""Whether the engine shares, and under which identity. The leader keeps its record in the pool."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mooncake_conn.client import CacheClient, EngineInfo, GroupLayout
from mooncake_conn.errors import logger
from mooncake_conn.identity import ENGINE_FACT
from mooncake_conn.settings import Settings

from ..common.errors import explain
from .fingerprint import ENGINE_KIND, FIXES, HASH_ALGORITHM
from .metrics import Metrics
from .ranks import Ranks


class Membership:
    def __init__(self, settings: Settings, arguments: Mapping[str, Any], ranks: Ranks, metrics: Metrics | None) -> None:
        self.ranks = ranks
        self.client = CacheClient(settings, is_leader=ranks.is_leader)
        self.is_sharing = False  # Equal on all ranks, so that they can skip their exchanges together.
        self.facts: dict[str, Any] = {ENGINE_FACT: ENGINE_KIND}  # Complete on the leader alone.
        self.groups: Sequence[GroupLayout] = ()
        self._metrics = metrics
        self._has_left = False
        self._engine = EngineInfo(
            model=str(arguments["served_model_name"]),
            role="kv_both",
            tensor_parallel_size=ranks.size,
            hash_algorithm=HASH_ALGORITHM,
            hash_block_size=arguments["page_size"],
            fixes=FIXES,
            port=arguments["port"],
            data_parallel_rank=arguments.get("dp_rank"),
        )

    def add_remark(self, sentence: str) -> None:
        """Add to the end of the start-up line."""
        self._engine = replace(self._engine, remark=f"{self._engine.remark} {sentence}".strip())

    def join(self, *, is_update: bool = False) -> None:
        """Start to share under `facts`. Every rank calls this."""
        self.is_sharing = True
        if not self.ranks.is_leader or self._has_left:
            return
        try:
            self.client.register(self.facts, self.groups, self._engine, is_update=is_update)
        except Exception as error:
            self.stop_planning(explain(error))
            return
        if is_update:
            logger.info("This engine has new weights, and shares with those that had the same updates.")
        self.export_metrics()

    def leave(self, reason: str) -> None:
        """Stop sharing for good. Every rank calls this."""
        self.is_sharing = False
        self.stop_planning(reason)

    def stop_planning(self, reason: str) -> None:
        """Make the leader plan nothing more. Only the first reason is told."""
        if self.ranks.is_leader and not self._has_left:
            self._has_left = True
            self.client.stay_out(self.facts, self._engine, reason)
            self.export_metrics()

    def export_metrics(self) -> None:
        if self._metrics:
            stats = self.client.take_stats()
            if stats:
                self._metrics.observe(stats)
