"""Carries the client's counters and gauges to SGLang's /metrics, which gathers those of all its processes."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from mooncake_conn.client import COUNTERS, GAUGES, counter_keys, label_name
from mooncake_conn.settings import Settings

PREFIX = "sglang:mooncake_conn_"


class Metrics:
    def __init__(self, settings: Settings, labels: Mapping[str, str]) -> None:
        self._labels = list(labels.values())
        names = {name: [*labels, *filter(None, [label_name(name)])] for name in COUNTERS | GAUGES}
        self._counters = {
            name: Counter(PREFIX + name, text, names[name], registry=None) for name, text in COUNTERS.items()
        }
        self._gauges = {
            name: Gauge(PREFIX + name, text, names[name], registry=None, multiprocess_mode="mostrecent")
            for name, text in GAUGES.items()
        }
        # Everything exists from the start, so that a rate sees the first increase and an alert needs no request.
        zeros = {" ".join(filter(None, key)): 0 for key in counter_keys(settings)}
        self.observe({"counters": zeros, "gauges": {"sharing": 0}})

    def observe(self, stats: Mapping[str, Any]) -> None:
        for key, amount in stats["counters"].items():
            name, *own_label = key.split(" ", 1)
            self._counters[name].labels(*self._labels, *own_label).inc(amount)
        for key, value in stats["gauges"].items():
            name, *own_label = key.split(" ", 1)
            self._gauges[name].labels(*self._labels, *own_label).set(value)
