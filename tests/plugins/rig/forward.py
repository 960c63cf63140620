"""The stand-in forward pass: it writes KV that follows from the tokens, and checks all that attention would read."""

from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from tests.plugins.rig import versions
from tests.plugins.rig.sequence import Sequence, digest

JUNK = np.uint64(0xDEADDEADDEADDEAD)
COMPRESSION_RATIO = 4


class WrongKVError(AssertionError):
    """The forward pass read bytes that do not belong to the request's prefix."""


@dataclass
class Progress:
    """What a rank remembers of a running request."""

    request_id: str
    sequence: Sequence
    block_ids: list[list[int]]  # by group
    position: int  # the scheduler's count runs ahead of this one while drafts are unverified
    num_known_tokens: int  # the prompt, and after a preemption the output so far
    first_position: int  # where its first forward pass began
    drafts: list[int] = field(default_factory=list)
    state_column: int | None = None  # where in the block table the recurrent state is...
    state_offset: int = 0  # ...and how many accepted drafts further on


class Chunk:
    """One request's share of a step. Positions from `start` to `kept` are real, and up to `stop` rejected drafts."""

    def __init__(self, request, num_tokens, num_drafts):
        self.request, self.sequence = request, request.sequence
        self.start, self.stop = request.position, request.position + num_tokens
        self.first_draft = self.stop - num_drafts
        pairs = zip(request.drafts[:num_drafts], self.sequence.tokens[self.first_draft :], strict=False)
        self.kept = self.first_draft + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


class LayerCache:
    """A layer's tensor as 64-bit words: [kernel blocks, heads, tokens, content]."""

    def __init__(self, module, tensor, group, block_size, num_blocks, facts):
        self.name, self.kind, self.window = module.layer_name, module.layer.kind, module.sliding_window
        self.group, self.block_size, self.ahead, self.chunk = group, block_size, module.tokens_ahead, module.chunk
        self.words = tensor.view(torch.uint8).numpy().view(np.uint64)
        self.splits = len(self.words) // num_blocks
        self.keys = np.array(
            [
                [digest(facts, self.name, head, word) | 1 for word in range(self.words.shape[-1])]
                for head in module.global_heads
            ],
            np.uint64,
        )

    def kernel_blocks(self, block_ids):
        return [block * self.splits + i for block in block_ids for i in range(self.splits)]

    def fill(self, block_ids, word):
        self.words[self.kernel_blocks(block_ids)] = word

    def copy(self, pairs):
        sources, targets = zip(*pairs, strict=True)
        self.words[self.kernel_blocks(targets)] = self.words[self.kernel_blocks(sources)]

    def contents(self, sequence, start, stop):
        return sequence.prefixes[start + self.ahead : stop + self.ahead, None, None] * self.keys

    def check(self, request, found, start, stop):
        wrong = found != self.contents(request.sequence, start, stop)
        if wrong.any():
            offset, head, _ = np.argwhere(wrong)[0]
            word = found[wrong][0]
            what = {JUNK: "junk", 0: "zeros"}.get(word, "other bytes")
            raise WrongKVError(
                f"Request {request.request_id} read {what} at position {start + offset} of {self.name}, "
                f"head {head} of its rank. Its blocks are {request.block_ids[self.group]}."
            )


class AttentionCache(LayerCache):
    def positions(self, start, stop):
        return np.arange(start, stop)

    def span(self, request):
        return len(request.block_ids[self.group]) * self.block_size

    def slots(self, request, start, stop):
        columns, offsets = np.divmod(self.positions(start, stop), self.block_size)
        slots = np.array(request.block_ids[self.group])[columns] * self.block_size + offsets
        kernel_blocks, offsets = np.divmod(slots, self.words.shape[2])
        return kernel_blocks, slice(None), offsets

    def write(self, chunk, lookahead=0):
        request = chunk.request
        self.words[self.slots(request, chunk.start, chunk.kept)] = self.contents(
            chunk.sequence, chunk.start, chunk.kept
        )
        stop = min(max(chunk.stop, chunk.kept + lookahead), self.span(request))
        if stop > chunk.kept:
            self.words[self.slots(request, chunk.kept, stop)] = JUNK

    def read(self, chunk):
        start = max(0, chunk.start - self.window + 1) if self.window else 0
        start = chunk.start - chunk.start % self.chunk if self.chunk else start
        start = max(start, chunk.request.first_position) if self.kind == "replay" else start
        self.check(chunk.request, self.words[self.slots(chunk.request, start, chunk.kept)], start, chunk.kept)


def local_positions(start, stop, context_rank):
    """Returns which of some positions a context parallel rank holds, and where. vLLM's attention counts them so."""
    counts = get_dcp_local_seq_lens(torch.arange(start, stop + 1), *context_rank).numpy()
    is_local = np.diff(counts) > 0
    return is_local, counts[:-1][is_local]


class ContextParallelCache(AttentionCache):
    """A block has this rank's share of the tokens that it spans."""

    def __init__(self, module, *arguments):
        super().__init__(module, *arguments)
        self.context_rank = module.context_rank

    def positions(self, start, stop):
        return local_positions(start, stop, self.context_rank)[1]

    def contents(self, sequence, start, stop):
        return super().contents(sequence, start, stop)[local_positions(start, stop, self.context_rank)[0]]

    def span(self, request):
        return super().span(request) * self.context_rank[0]


class RingCache(AttentionCache):
    """A request's one block has the tokens since the last multiple of COMPRESSION_RATIO."""

    def slots(self, request, start, stop):
        return request.block_ids[self.group][0], slice(None), np.arange(start, stop) % self.block_size

    def write(self, chunk, lookahead=0):
        request = chunk.request
        first_open = chunk.start - chunk.start % COMPRESSION_RATIO
        self.check(request, self.words[self.slots(request, first_open, chunk.start)], first_open, chunk.start)
        start = max(chunk.start, chunk.kept - self.block_size)
        self.words[self.slots(request, start, chunk.kept)] = self.contents(chunk.sequence, start, chunk.kept)

    def read(self, chunk):
        """It was checked before the write replaced it."""


class RecurrentCache(LayerCache):
    """The state lives in the block of the step's last token. The state after each draft takes one more block."""

    def state(self, chunk, column):
        return self.words[chunk.request.block_ids[self.group][column]]

    def column(self, chunk):
        return (chunk.stop - 1) // self.block_size

    def carry_over(self, chunk):
        """Moves the state to this step's block, and returns that block's id if it did."""
        request, column = chunk.request, self.column(chunk)
        source = (chunk.start - 1) // self.block_size if request.state_column is None else request.state_column
        if source in (-1, column):
            return None
        self.state(chunk, column)[:] = self.state(chunk, source + request.state_offset)
        return request.block_ids[self.group][column]

    def advance(self, chunk):
        request, column = chunk.request, self.column(chunk)
        if chunk.start:
            offset = request.state_offset if request.state_column == column else 0
            self.check(request, self.state(chunk, column + offset), chunk.start - 1, chunk.start)
        for offset, stop in enumerate(range(chunk.first_draft, chunk.stop + 1)):
            state = self.contents(chunk.sequence, stop - 1, stop) if stop <= chunk.kept else JUNK
            self.state(chunk, column + offset)[:] = state

    def keep_boundary(self, chunk):
        """If accepted drafts reached the end of a block, that block gets the state as it was there."""
        boundary = chunk.kept // self.block_size * self.block_size
        if boundary >= chunk.first_draft:
            source = self.column(chunk) + boundary - chunk.first_draft
            self.state(chunk, boundary // self.block_size - 1)[:] = self.state(chunk, source)


class Batch:
    def __init__(self, chunks, caches, num_drafts, is_last_stage):
        self.chunks, self.num_drafts, self.is_last_stage = chunks, num_drafts, is_last_stage
        self.recurrent = [cache for cache in caches if cache.kind == "recurrent"]
        self.drafter = [cache for cache in caches if cache.kind == "draft"]
        self.attention = [cache for cache in caches if cache.kind not in ("recurrent", "draft")]

    def carry_over_states(self):
        return {cache.carry_over(chunk) for cache in self.recurrent for chunk in self.chunks}

    def attend(self, caches, lookahead=0):
        # All writes come first, as in a real layer: a request may hit blocks that another fills in this very step.
        for cache in caches:
            for chunk in self.chunks:
                cache.write(chunk, lookahead)
            for chunk in self.chunks:
                cache.read(chunk)

    def forward(self):
        self.attend(self.attention)
        sampled = {}
        for chunk in self.chunks:
            for cache in self.recurrent:
                cache.advance(chunk)
            is_sampled = chunk.first_draft >= chunk.request.num_known_tokens
            tokens = chunk.sequence.tokens[chunk.first_draft : chunk.kept + 1].tolist()
            sampled[chunk.request.request_id] = tokens if is_sampled else []
        return versions.runner_output(sampled if self.is_last_stage else {})

    def draft(self):
        """All that follows sampling."""
        self.attend(self.drafter, lookahead=self.num_drafts - 1)
        for chunk in self.chunks:
            request = chunk.request
            for cache in self.recurrent:
                cache.keep_boundary(chunk)
                request.state_column, request.state_offset = cache.column(chunk), chunk.kept - chunk.first_draft
            request.position = chunk.kept
            if chunk.first_draft >= request.num_known_tokens:
                request.drafts = chunk.sequence.drafts(chunk.kept + 1, self.num_drafts)
