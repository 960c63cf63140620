"""Prefill and decode on two engines of one host. A router sends the request to each in turn.

It marks the prefill with `do_remote_decode`, and copies our part of the reply into the decoder's request.
"""

from typing import Any

from vllm.v1.request import RequestStatus

from mooncake_conn.client import Stats

from ...common.errors import UnsupportedError
from .request_state import RequestState

PREFILL_PARAMETER = "do_remote_decode"
# Beside this name vLLM passes on the prefill's count of cached tokens, and the decoder reports that instead of its own.
DECODE_PARAMETER = "do_remote_prefill"
POSITION_PARAMETER = "mrope_position_delta"


class Handoffs:
    def __init__(self, config: Any, stats: Stats) -> None:
        self._is_producer: bool = config.kv_transfer_config.is_kv_producer
        self._uses_mrope: bool = config.model_config.uses_mrope
        self._stats = stats
        self.is_enabled = True  # Under a MultiConnector, the handoff is another connector's.

    def drop_position_shift(self, request: Any) -> None:
        """From 0.35 on, any KV consumer lets a client shift a prompt's positions, which its hashes do not cover."""
        params = request.kv_transfer_params
        if not self._uses_mrope or not isinstance(params, dict) or not params.get(POSITION_PARAMETER):
            return
        if self.is_enabled:
            del params[POSITION_PARAMETER]  # Without us vLLM would ignore it, and our decoders get the media.
        elif not request.mm_features:
            raise UnsupportedError(
                f"a request for another connector has {POSITION_PARAMETER}, which leaves KV of other positions in "
                "vLLM's own cache. Send the decoder the prompt's media"
            )

    def classify(self, state: RequestState) -> None:
        params = state.request.kv_transfer_params
        if self.is_enabled and isinstance(params, dict):
            state.is_for_decoder = self._is_producer and bool(params.get(PREFILL_PARAMETER))
            state.is_prefilled = bool(params.get(DECODE_PARAMETER))

    def on_admitted(self, state: RequestState, num_missing_tokens: int, *, is_loading: bool) -> None:
        """`num_missing_tokens` are in blocks that a hit could have had, and that the request must compute."""
        if state.is_for_decoder:
            state.prefix.is_reserved = True
        elif state.is_prefilled:
            self._stats.count_handoff()
            self._stats.count_recomputed(num_missing_tokens)
            if not is_loading:
                self._end(state)

    def on_load_ended(self, state: RequestState, num_lost_tokens: int) -> None:
        if state.is_prefilled:
            self._stats.count_recomputed(num_lost_tokens)
            self._end(state)

    def on_finished(self, state: RequestState) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` of the request's reply."""
        if not state.is_for_decoder or not state.is_admitted:
            return None
        if state.request.status == RequestStatus.FINISHED_ABORTED:
            state.prefix.is_reserved = False
            state.cache.unpin(state.prefix)
            return None
        return {DECODE_PARAMETER: True}

    def _end(self, state: RequestState) -> None:
        state.is_prefilled = False  # After a preemption it is an ordinary request.
        state.cache.end_handoff(state.prefix)
