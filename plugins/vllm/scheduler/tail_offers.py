"""With `--prefix-match-unit`, vLLM keeps the recurrent state near a prompt's end, although that is inside a block."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import compat
from .boundary_states import Offer
from .request_state import RequestState


class Tail(NamedTuple):
    state: RequestState
    end: int  # In hashes.
    block_ids: dict[int, int]  # By cache group.


class TailOffers:
    """An attention block is stored whole, so the part after the tail must hold no other request's KV.

    Its layout is the attention backend's secret, so we cannot clear that part. But vLLM clears each new block of a
    model with recurrent layers, and only a hit that ends inside a block starts from a copy of another request's.
    """

    def __init__(self, cache_config: Any) -> None:
        self.block_pool: Any = None
        self._num_groups = len(cache_config.kv_cache_groups)
        self._clears_new_blocks = bool(getattr(cache_config, "needs_kv_cache_zeroing", False))

    def take(self, output: Any, states: Mapping[str, RequestState], admitted: Sequence[RequestState]) -> Iterator[Tail]:
        """Yield the tails that can be copied after this step. Call this after the step's other saves are planned."""
        for each in admitted:
            block_index, num_hit_tokens = divmod(each.request.num_computed_tokens, _block_size(each))
            each.copied_block_index = block_index if num_hit_tokens and not each.has_loaded else None
        block_state = output.kv_connector_block_state
        for request_id, listed in block_state.boundary_state_offloads.items():
            state = states.get(request_id)
            if state is None or not self._may_save(state) or request_id in output.scheduled_spec_decode_tokens:
                continue
            offers = [Offer(*each) for each in listed]
            for num_tokens in sorted({offer.num_tokens for offer in offers}):
                tail = self._tail(state, offers, num_tokens, block_state.get_block_ids(request_id))
                if tail:
                    yield tail

    def _may_save(self, state: RequestState) -> bool:
        cache = state.cache
        shares_every_group = len(cache.groups) == self._num_groups
        is_possible = cache.has_tails and shares_every_group and self._clears_new_blocks
        # After a failed load vLLM may give the request a copy of another's block, which we do not see.
        return is_possible and state.may_save and not state.has_failed_load and not cache.is_closed

    def _tail(
        self, state: RequestState, offers: Sequence[Offer], num_tokens: int, tables: Sequence[Sequence[int]]
    ) -> Tail | None:
        block_size = _block_size(state)
        block_index, num_extra_tokens = divmod(num_tokens, block_size)
        end = num_tokens // state.hash_block_size
        if not num_extra_tokens or end > state.num_planned:
            return None
        if block_index == state.copied_block_index or (block_index + 1) * block_size > state.max_save_tokens:
            return None
        block_ids = {each.id: tables[each.id][block_index] for each in state.cache.groups if not each.is_recurrent}
        block_hash = state.request.block_hashes[end - 1]
        for offer in offers:
            is_here = offer.num_tokens == num_tokens
            if is_here and compat.is_cached_as(self.block_pool, offer.block_id, block_hash, offer.group_id):
                block_ids[offer.group_id] = offer.block_id
        return Tail(state, end, block_ids) if len(block_ids) == self._num_groups else None


def _block_size(state: RequestState) -> int:
    return state.cache.alignment * state.hash_block_size
