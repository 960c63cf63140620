"""Loading a prefix once in an engine. A load enters vLLM's own cache when it ends, and its siblings then hit there."""

from typing import NamedTuple

from vllm.v1.request import RequestStatus

from .request_state import RequestState

# vLLM may not keep what was loaded, and then the siblings must not load one after another.
MAX_LOADS_AWAITED = 2
MIN_SHARED_FRACTION = 0.25  # Of a load, for its wait to be worth it.


class _Load(NamedTuple):
    state: RequestState
    start: int
    end: int


class SiblingLoads:
    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._loads: dict[bytes, list[_Load]] = {}  # By the hash of the first block.
        self._first_hashes: dict[RequestState, bytes] = {}
        self._awaited: dict[RequestState, set[str]] = {}  # The ids of the requests that each has waited for.

    def add(self, state: RequestState, start: int, end: int) -> None:
        if self._is_enabled:
            self.forget(state)
            first_hash = state.prefix.hashes[start]
            self._first_hashes[state] = first_hash
            self._loads.setdefault(first_hash, []).append(_Load(state, start, end))

    def should_wait(self, state: RequestState, start: int, limit: int) -> bool:
        """Return whether a load under way will give vLLM's own cache the blocks that this request lacks."""
        if start >= limit:
            return False
        for load in self._loads.get(state.prefix.hashes[start], ()):
            is_loading = load.state.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            if is_loading and _is_of_use(load, state, limit):
                _retain_end(load)
                awaited = self._awaited.setdefault(state, set())
                awaited.add(load.state.request.request_id)
                return len(awaited) <= MAX_LOADS_AWAITED
        return False

    def forget(self, state: RequestState) -> None:
        self._awaited.pop(state, None)
        first_hash = self._first_hashes.pop(state, None)
        if first_hash is not None:
            others = [load for load in self._loads.pop(first_hash) if load.state is not state]
            if others:
                self._loads[first_hash] = others


def _retain_end(load: _Load) -> None:
    """vLLM keeps windows and recurrent states only near a prompt's end, and where it knows that prompts part."""
    request = load.state.request
    request.shared_prefix_boundary = max(request.shared_prefix_boundary, load.end * load.state.hash_block_size)


def _is_of_use(load: _Load, state: RequestState, limit: int) -> bool:
    if all(each.group.window is None for each in state.cache.groups):
        needed = load.start + max(int((load.end - load.start) * MIN_SHARED_FRACTION), state.cache.alignment)
    else:
        needed = load.end  # Windows and states are loaded only for the end of a hit.
    # A hit in vLLM's own cache leaves a token to compute.
    longest_local_hit = (state.request.num_tokens - 1) // state.hash_block_size
    if needed > min(limit, longest_local_hit, load.end):
        return False
    is_same_variant = state.prefix.namespace == load.state.prefix.namespace
    return is_same_variant and state.prefix.hashes[needed - 1] == load.state.prefix.hashes[needed - 1]
