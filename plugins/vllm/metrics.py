"""Carries the client's counters and gauges to vLLM's log line and its /metrics."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from mooncake_conn.client import COUNTERS, GAUGES, counter_keys, label_name
from mooncake_conn.hashing import resolve_seed
from mooncake_conn.settings import Settings

PREFIX = "vllm:mooncake_conn_"


class ConnectorStats(KVConnectorStats):
    data: dict[str, Any]  # As `CacheClient.take_stats` returns it.

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        counters = Counter(self.data.get("counters", {})) + Counter(other.data.get("counters", {}))
        gauges = self.data.get("gauges", {}) | other.data.get("gauges", {})
        return ConnectorStats({"counters": dict(counters), "gauges": gauges})

    def reduce(self) -> dict[str, float]:
        values = self.data.get("counters", {}) | self.data.get("gauges", {})
        return {key.replace(" ", ":", 1): round(value, 4) for key, value in values.items()}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._counters: dict[str, Any] = {}
        self._gauges = {
            name: self._gauge_cls(
                PREFIX + name, text, labelnames=self._label_names(name), multiprocess_mode="mostrecent"
            )
            for name, text in GAUGES.items()
        }
        # Everything exists from the start, so that a rate sees the first increase and an alert needs no request.
        settings = Settings.parse(config.kv_transfer_config.kv_connector_extra_config)
        zeros = {" ".join(filter(None, key)): 0 for key in counter_keys(settings)}
        seed = resolve_seed(config.cache_config.prefix_caching_hash_algo)
        for engine in self.per_engine_labelvalues:
            self.observe({"counters": zeros, "gauges": {"unreproducible": int(not seed.is_reproducible)}}, engine)

    def observe(self, transfer_stats_data: Mapping[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for key, amount in transfer_stats_data.get("counters", {}).items():
            name, *own_label = key.split(" ", 1)
            self._counter(name).labels(*labels, *own_label).inc(amount)
        for key, value in transfer_stats_data.get("gauges", {}).items():
            name, *own_label = key.split(" ", 1)
            self._gauges[name].labels(*labels, *own_label).set(value)

    def _counter(self, name: str) -> Any:
        if name not in self._counters:
            self._counters[name] = self._counter_cls(PREFIX + name, COUNTERS[name], labelnames=self._label_names(name))
        return self._counters[name]

    def _label_names(self, metric: str) -> list[str]:
        return [*self._labelnames, *filter(None, [label_name(metric)])]
