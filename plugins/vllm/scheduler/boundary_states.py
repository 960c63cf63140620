"""Recurrent states. A block holds the state at its end only when vLLM offers it, and only while vLLM caches it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import compat
from .request_state import RequestState


class Offer(NamedTuple):
    group_id: int
    block_id: int
    num_tokens: int  # The state is that after so many tokens.


class BoundaryStates:
    def __init__(self) -> None:
        self.block_pool: Any = None
        self._waiting: dict[RequestState, list[Offer]] = {}

    def take_ready(self, output: Any, states: Mapping[str, RequestState]) -> dict[str, dict[int, dict[int, int]]]:
        """Return the blocks whose states can be copied after this step, by request and cache group."""
        offers = self._waiting
        self._waiting = {}
        for request_id, listed in output.kv_connector_block_state.boundary_state_offloads.items():
            if request_id in states:
                # With drafts, the state reaches its block only once they are verified.
                queue = self._waiting if request_id in output.scheduled_spec_decode_tokens else offers
                queue.setdefault(states[request_id], []).extend(Offer(*each) for each in listed)
        ready: dict[str, dict[int, dict[int, int]]] = {}
        for state, listed in offers.items():
            for offer in sorted(set(listed), key=lambda offer: offer.num_tokens):
                block_index = self._ready_block_index(state, offer)
                if block_index is not None:
                    groups = ready.setdefault(state.request.request_id, {})
                    groups.setdefault(offer.group_id, {})[block_index] = offer.block_id
        return ready

    def forget(self, state: RequestState) -> None:
        self._waiting.pop(state, None)

    def _ready_block_index(self, state: RequestState, offer: Offer) -> int | None:
        """Return where an offered block stands in its chain, or None if it cannot be saved now."""
        stride = next(each.group.stride for each in state.cache.groups if each.id == offer.group_id)
        num_blocks, num_extra_tokens = divmod(offer.num_tokens, stride * state.hash_block_size)
        end = num_blocks * stride
        if num_extra_tokens or end > state.max_length or offer.num_tokens > state.max_save_tokens:
            return None
        if end > state.length:  # Its name needs tokens that are yet to come.
            self._waiting.setdefault(state, []).append(offer)
            return None
        block_hash = state.request.block_hashes[end - 1]
        if not compat.is_cached_as(self.block_pool, offer.block_id, block_hash, offer.group_id):
            return None
        return num_blocks - 1
