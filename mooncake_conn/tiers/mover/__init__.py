"""The mover: a child process of the engine that moves blocks between the pool and the tiers.

`supervisor` runs in the engine and talks through `ipc` to `process`. There each tier has a `tier_client`, with a
`circuit_breaker`, a `lookup_queue` and a `write_queue`. Each request has a `fetch`, which keeps `block_states`, waits
for the `fetch_limiter`, and ends with a `write_back`.
"""

from .ipc import FetchRequest
from .metrics import COUNTERS, counter_keys
from .supervisor import FetchHandle, Mover

__all__ = ["COUNTERS", "FetchHandle", "FetchRequest", "Mover", "counter_keys"]
