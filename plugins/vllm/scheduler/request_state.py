"""What the connector remembers of a request."""

import sys
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from mooncake_conn.client import MAX_CHAIN_BLOCKS, ModelCache, Prefetch, Prefix, Tenancy

from ...common.jobs import Adapter


@dataclass(eq=False)
class RequestState:
    """Lengths count block hashes, unless their names say otherwise."""

    request: Any
    cache: ModelCache  # The identity that it was admitted under.
    prefix: Prefix
    hash_block_size: int
    lookahead_blocks: int = 0  # A block is named by the hash this far after its own.
    variant: dict[str, object] = field(default_factory=dict)  # What changes its KV, and is not in its hashes.
    tenancy: Tenancy = field(default_factory=Tenancy)
    adapter: Adapter | None = None
    pending_digest: Future[str] | None = None  # Of its adapter. Until then its blocks have no names.
    digest_deadline: float = 0
    max_length: int = MAX_CHAIN_BLOCKS
    max_load_tokens: int = sys.maxsize  # Beyond what vLLM's own cache has.
    max_save_tokens: int = sys.maxsize  # From the start of the prompt.
    may_save: bool = True
    num_holds: int = 0  # Its saves that hold blocks.
    is_for_decoder: bool = False  # Another engine will load its prompt, and go on.
    is_prefilled: bool = False  # Another engine has computed its prompt, which it has yet to load.

    # Its progress. A preemption starts it over, with a new lookup and new saves.
    num_preemptions: int = 0
    num_local_tokens: int = 0  # What vLLM's own cache had at the last lookup.
    oldest_step: int = 0  # None of its KV was computed before this step.
    is_admitted: bool = False
    has_loaded: bool = False
    is_parked: bool = False  # Its last blocks were allocated for our load, and not to run or for another connector's.
    has_prefetched: bool = False
    prefetch: Prefetch | None = None
    num_planned: int = 0  # The blocks before this have been considered for saving.
    num_announced: int = 0
    has_failed_load: bool = False
    copied_block_index: int | None = None  # The block that began as a copy of another request's.

    @property
    def length(self) -> int:
        """How many of its blocks have a name, and may be shared."""
        if self.pending_digest:
            return 0
        return max(0, min(len(self.request.block_hashes) - self.lookahead_blocks, self.max_length))

    @property
    def prompt_end(self) -> int:
        """The longest hit that leaves a token of the prompt to compute."""
        return int(self.request.num_prompt_tokens - 1) // self.hash_block_size - self.lookahead_blocks

    def update_prefix(self) -> Prefix:
        """Return the prefix, with the hashes that vLLM has added since the last call."""
        start = self.lookahead_blocks + len(self.prefix)
        stop = self.lookahead_blocks + self.length
        if stop > start:
            self.prefix.extend(self.request.block_hashes[start:stop])
        return self.prefix

    def start_over_if_preempted(self) -> None:
        if self.num_preemptions != self.request.num_preemptions:
            self.num_preemptions = self.request.num_preemptions
            self.start_over()

    def start_over(self) -> None:
        self.num_planned = 0
        self.is_admitted = False
        self.has_loaded = False
        self.is_parked = False
        self.has_prefetched = False
