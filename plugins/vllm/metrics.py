"""Counts, on their way from the scheduler to vLLM's log line and its /metrics."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from mooncake_conn.hashing import resolve_seed
from mooncake_conn.settings import Settings
from mooncake_conn.tiers import mover

PREFIX = "vllm:mooncake_conn_"
GAUGE_SECONDS = 1.0

_FAULTS = ("damaged", "untrusted", "adapter", "unchecked", "off", "error")
REASONS = {
    "failed_loads": ("missing", "busy", "unplanned", *_FAULTS),
    "skipped_saves": ("full", "staging", *_FAULTS[1:]),
    "unshared_requests": ("adapter", "media", "streaming"),
}
COUNTERS = {
    "asked_tokens": "Tokens that vLLM's own prefix cache did not have.",
    "hit_tokens": "Tokens that came from the pool instead of being computed.",
    "load_bytes": "Bytes read from the pool, by all ranks.",
    "load_seconds": "Time spent on loads, by each one's slowest rank.",
    "saved_blocks": "Blocks stored in the pool.",
    "save_bytes": "Bytes written to the pool, by all ranks.",
    "save_seconds": "Time spent on saves, by each one's slowest rank.",
    "failed_loads": "Loads that ended early. Their requests recomputed the rest.",
    "skipped_saves": "Blocks that were not stored.",
    "unshared_requests": "Requests served wholly or partly without the pool.",
}
TIER_COUNTERS = mover.COUNTERS
GAUGES = {
    "sharing": "1 while the engine uses the pool.",
    "unreproducible": "1 if no other process can compute this engine's block hashes.",
    "pool_used_bytes": "Memory that the pool owns on this host.",
    "pool_capacity_bytes": "Memory that the pool may own on this host.",
}


class Counts:
    """What has happened since it was last taken. A key is a counter's name, then its label's value if it has one."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self._gauges: dict[str, int] = {}
        self._gauges_due = 0.0

    def add(self, name: str, amount: float, label: str | None = None) -> None:
        if amount:
            key = name if label is None else f"{name} {label}"
            self._counts[key] = self._counts.get(key, 0) + amount

    def is_due(self) -> bool:
        return bool(self._counts) or time.monotonic() >= self._gauges_due

    def take(self, gauges: Mapping[str, int]) -> dict[str, Any] | None:
        counts, self._counts, self._gauges_due = self._counts, {}, time.monotonic() + GAUGE_SECONDS
        former, self._gauges = self._gauges, {name: int(value) for name, value in gauges.items()}
        return {"counters": counts, "gauges": dict(self._gauges)} if counts or former != self._gauges else None


class Stats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        counters = Counter(self.data.get("counters", {})) + Counter(other.data.get("counters", {}))
        return Stats({"counters": dict(counters), "gauges": self.data.get("gauges", {}) | other.data.get("gauges", {})})

    def reduce(self) -> dict[str, float]:
        values = self.data.get("counters", {}) | self.data.get("gauges", {})
        return {key.replace(" ", ":", 1): round(value, 4) for key, value in values.items()}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._counters: dict[str, prometheus_client.Counter] = {}
        self._gauges = {
            name: self._gauge_cls(PREFIX + name, text, labelnames=self._labelnames, multiprocess_mode="mostrecent")
            for name, text in GAUGES.items()
        }
        # From the start, so that a rate sees the first increase and an alert needs no request.
        zeros = {f"{name} {reason}".strip(): 0 for name in COUNTERS for reason in REASONS.get(name, [""])}
        settings = Settings.parse(config.kv_transfer_config.kv_connector_extra_config)
        zeros |= {f"{name} {label}": 0 for name, label in mover.counter_keys(settings)}
        is_reproducible = resolve_seed(config.cache_config.prefix_caching_hash_algo).is_reproducible
        for engine in self.per_engine_labelvalues:
            self.observe({"counters": zeros, "gauges": {"unreproducible": int(not is_reproducible)}}, engine)

    def observe(self, transfer_stats_data: Mapping[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for key, amount in transfer_stats_data.get("counters", {}).items():
            name, *label = key.split(" ", 1)
            self._counter(name).labels(*labels, *label).inc(amount)
        for name, value in transfer_stats_data.get("gauges", {}).items():
            self._gauges[name].labels(*labels).set(value)

    def _counter(self, name: str) -> prometheus_client.Counter:
        if name not in self._counters:
            label = ["tier"] if name in TIER_COUNTERS else ["reason"] if name in REASONS else []
            text = (COUNTERS | TIER_COUNTERS)[name]
            self._counters[name] = self._counter_cls(PREFIX + name, text, labelnames=[*self._labelnames, *label])
        return self._counters[name]
