"""What a request's tokens and KV must be, worked out without the engine."""

from dataclasses import dataclass

import numpy as np
import xxhash

VOCABULARY_SIZE = 32000


def digest(*facts):
    return xxhash.xxh3_64_intdigest(repr(facts).encode())


def scramble(words):
    words = (words ^ (words >> np.uint64(31))) * np.uint64(0x9FB21C651E98DF25)
    words = (words ^ (words >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    return words ^ (words >> np.uint64(32))


@dataclass(frozen=True)
class Media:
    """An image in the prompt. Its KV follows `content`; vLLM hashes `identifier`, which is a client's uuid if given."""

    offset: int
    length: int
    content: str
    identifier: str | None = None


class Sequence:
    """A prompt and its whole continuation. `prefixes[i]` is a digest of the inputs up to and including the i-th."""

    def __init__(self, seed, tokens, num_generated, media=(), embeddings=None):
        inputs = np.array(tokens if embeddings is None else [digest(row) for row in embeddings.tolist()], np.uint64)
        for item in media:
            inputs[item.offset : item.offset + item.length] = digest(item.content)
        self.num_prompt_tokens = len(inputs)
        places = scramble(np.arange(len(inputs) + num_generated, dtype=np.uint64) + np.uint64(seed))
        self.tokens = np.concatenate([inputs, np.zeros(num_generated, np.uint64)])
        self.prefixes = np.cumsum(scramble(self.tokens ^ places))
        for i in range(len(inputs), len(self.tokens)):
            before = self.prefixes[i - 1 : i]
            self.tokens[i : i + 1] = before % np.uint64(VOCABULARY_SIZE)
            self.prefixes[i : i + 1] = before + scramble(self.tokens[i : i + 1] ^ places[i : i + 1])
        self.forward_passes = []  # the range of positions that each one computed

    def drafts(self, start, count):
        """Guesses at the tokens from `start` on. About one in three is wrong."""
        span = slice(start, start + count)
        return (self.tokens[span] ^ (self.prefixes[span] % np.uint64(3) == 0)).tolist()
