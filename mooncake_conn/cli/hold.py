"""`hold`: owns a pool's memory until it is ended, and serves the pool's metrics."""

import contextlib
import signal
import socket
import threading
import time
from argparse import Namespace
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ..client.stats import COUNTERS, GAUGES, eviction_gauges, label_name, memory_gauges
from ..errors import printable
from ..pool.admin import maintenance
from ..pool.admin.holder import Holder
from ..pool.admin.records import read_records
from ..pool.index.table import Field
from ..pool.segments.limits import resolve_capacity
from ..pool.slots.allocator import Slots
from ..pool.store import Store
from ..settings import Settings, format_size
from .output import CommandError, conclude

POLL_SECONDS = 0.02
UNHEALTHY_AFTER_SECONDS = 30
_TOTALS = {
    "pool_evictions": Field.EVICTIONS,
    "pool_expirations": Field.EXPIRATIONS,
    "pool_asked_tokens": Field.ASKED_TOKENS,
    "pool_hit_tokens": Field.HIT_TOKENS,
}
_HELP = {
    **COUNTERS,
    **GAUGES,
    "pool_asked_tokens": "Tokens that engines have asked the pool for.",
    "pool_hit_tokens": "Tokens that the pool has served.",
    "pool_blocks": "Blocks in the pool. Each rank's part counts as one.",
    "pool_engines": "Live engines on the pool.",
}


def hold(options: Namespace, settings: Settings) -> int:
    if options.ttl and options.ttl.strip()[-1:].isdigit():
        raise CommandError("Give --ttl a unit, as in 90s, 30m, 1h or 7d.")
    given = Settings.parse({"capacity": options.capacity, "ttl": options.ttl})
    settings = replace(settings, capacity=given.capacity, ttl=given.ttl)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # A scraper may hang up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Store(settings)) as store:
        store.faults.mute("capacity")
        monitor = _Monitor(store, options.host, options.port) if options.port else None
        holder = _take_over(store, store.attach())
        capacity = holder.slots.table.capacity
        report = {"pool": settings.pool, "directory": store.directory.path, "capacity_bytes": capacity}
        text = f"Holding pool {settings.pool} in {store.directory.path}, with a capacity of {format_size(capacity)}."
        conclude(options.json, report, text)
        while True:
            has_added = False
            with store.attempt() as slots:
                if slots:
                    holder = holder if holder.slots is slots else _take_over(store, slots)
                    has_added = holder.tend()
                    if monitor:
                        monitor.tended_at = time.monotonic()
            time.sleep(0 if has_added else POLL_SECONDS)
    return 0


def _take_over(store: Store, slots: Slots) -> Holder:
    if store.settings.capacity is not None:
        capacity = resolve_capacity(store.settings.capacity, store.directory.path)
        if capacity != slots.table.capacity:
            maintenance.resize(slots, capacity)
    holder = Holder(slots)
    holder.tend()
    return holder


class _Monitor(ThreadingHTTPServer):
    def __init__(self, store: Store, host: str, port: int) -> None:
        self.store = store
        self.tended_at = time.monotonic()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host.strip("[]"), port), _Handler)
        except OSError as error:
            raise CommandError(
                f"Cannot listen on {printable(host)}, port {port}: {error.strerror}. Give another --host or --port."
            ) from None
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: _Monitor
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].rstrip("/")
        if path not in ("/metrics", "/health"):
            self._answer(404, "There are /metrics and /health.\n")
            return
        text = None
        if time.monotonic() - self.server.tended_at < UNHEALTHY_AFTER_SECONDS:
            with self.server.store.attempt() as slots:
                if slots:
                    text = _exposition(slots, self.server.store.settings.pool) if path == "/metrics" else "ok\n"
        self._answer(200 if text else 503, text or "The pool cannot be held. The log says why.\n")

    def log_message(self, *_: object) -> None:
        """Probes would fill the log."""

    def _answer(self, status: int, text: str) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(text.encode())


def _exposition(slots: Slots, pool: str) -> str:
    table = slots.table
    values = {name: float(table.header[field]) for name, field in _TOTALS.items()}
    values |= memory_gauges(table) | eviction_gauges(slots.policy.density)
    values["pool_blocks"] = int(table.rows.blocks().sum())
    values["pool_engines"] = sum(record.is_live for record in read_records(slots))
    lines = []
    for key, value in values.items():
        name, _, label = key.partition(" ")
        metric = f"mooncake_conn_{name}_total" if name in _TOTALS else f"mooncake_conn_{name}"
        labels = f'pool="{pool}"' + (label and f',{label_name(name)}="{label}"')
        lines.append(f"# HELP {metric} {_HELP[name]}")
        lines.append(f"# TYPE {metric} {'counter' if name in _TOTALS else 'gauge'}")
        lines.append(f"{metric}{{{labels}}} {value}")
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))
