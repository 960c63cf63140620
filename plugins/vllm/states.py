"""Recurrent states. A block holds the state at its end only when vLLM offers it, and only while vLLM caches it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import compat
from .catalog import Catalog, Tracked
from .planner import Blocks


class Offer(NamedTuple):
    group: int
    block_id: int
    num_tokens: int


class BoundaryStates:
    def __init__(self) -> None:
        self.block_pool: Any = None
        self._waiting: dict[Tracked, list[Offer]] = {}

    def take_ready(
        self, output: Any, requests: Mapping[str, Tracked], catalog: Catalog
    ) -> dict[str, dict[int, Blocks]]:
        """The states that can be copied after this step, by request and cache group."""
        offers, self._waiting = self._waiting, {}
        for request_id, listed in output.kv_connector_block_state.boundary_state_offloads.items():
            if tracked := requests.get(request_id):
                # With drafts, the state reaches its block only once they are verified.
                queue = self._waiting if request_id in output.scheduled_spec_decode_tokens else offers
                queue.setdefault(tracked, []).extend(Offer(*each) for each in listed)
        ready: dict[str, dict[int, Blocks]] = {}
        for tracked, listed in offers.items():
            for offer in sorted(set(listed), key=lambda offer: offer.num_tokens):
                stride = catalog.groups[offer.group].stride
                num_blocks, rest = divmod(offer.num_tokens, stride * catalog.hash_block_size)
                end = num_blocks * stride
                if rest or end > tracked.max_length or offer.num_tokens > tracked.max_save_tokens:
                    continue
                if end > tracked.length:  # Its name needs tokens that are yet to come.
                    self._waiting.setdefault(tracked, []).append(offer)
                elif compat.is_cached_as(
                    self.block_pool, offer.block_id, tracked.request.block_hashes[end - 1], offer.group
                ):
                    groups = ready.setdefault(tracked.request.request_id, {})
                    groups.setdefault(offer.group, []).append((num_blocks - 1, offer.block_id))
        return ready

    def forget(self, tracked: Tracked) -> None:
        self._waiting.pop(tracked, None)
