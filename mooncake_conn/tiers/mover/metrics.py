"""The mover's counters. Each has a label, which names a tier or the address that peers read from."""

from ...settings import Address, Settings

_TIER_COUNTERS = {
    "tier_fetched_blocks": "Blocks copied from the tier into the pool.",
    "tier_fetched_bytes": "Bytes of KV copied from the tier into the pool.",
    "tier_written_blocks": "Blocks written to the tier.",
    "tier_written_bytes": "Bytes written to the tier, with headers.",
    "tier_dropped_blocks": "Blocks not written: the queue was full, the write failed, or the pool had evicted them.",
    "tier_damaged_blocks": "Blocks from the tier that failed verification.",
    "tier_expired_blocks": "Blocks that were found in the tier after the pool's ttl, and deleted or left unread.",
    "tier_timeouts": "Requests that stopped waiting for the tier.",
    "tier_errors": "Calls to the tier that failed.",
    "tier_outages": "Times that the tier began to be skipped.",
}
_LISTENER_COUNTERS = {
    "tier_served_blocks": "Blocks sent to peers.",
    "tier_served_bytes": "Bytes sent to peers, with headers.",
    "tier_refusals": "Connections and messages from peers that were refused.",
}
COUNTERS = _TIER_COUNTERS | _LISTENER_COUNTERS


def listener_label(address: Address) -> str:
    return f"listen://{address}"


def counter_keys(settings: Settings) -> list[tuple[str, str]]:
    """Return the name and the label of every counter that a mover with these settings keeps."""
    keys = [(name, url.label) for url in settings.tiers for name in _TIER_COUNTERS]
    if settings.listen:
        keys += [(name, listener_label(settings.listen)) for name in _LISTENER_COUNTERS]
    return keys
