"""vLLM's block hashes: the algorithms, the seed rule, and whether another process can reproduce them."""

import hashlib
import itertools
import operator
import os
import pickle
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import cbor2
import xxhash

from .errors import printable

MAX_TOKENS = 1 << 24
PUBLIC_SEED = "vllm-none-hash"
CRYPTOGRAPHIC = frozenset({"sha256", "sha256_cbor"})

ALGORITHMS: dict[str, Callable[[object], bytes]] = {
    "sha256": lambda value: hashlib.sha256(pickle.dumps(value, protocol=5)).digest(),
    "sha256_cbor": lambda value: hashlib.sha256(cbor2.dumps(value, canonical=True)).digest(),
    "xxhash": lambda value: xxhash.xxh3_128_digest(pickle.dumps(value, protocol=5)),
    "xxhash_cbor": lambda value: xxhash.xxh3_128_digest(cbor2.dumps(value, canonical=True)),
}

_random_seeds: dict[int, str] = {}  # By process id, so that a forked child draws its own.


class UnreproducibleHashWarning(UserWarning):
    """No other process can compute the same hashes."""


@dataclass(frozen=True, repr=False)
class Seed:
    """The text that a chain of hashes starts from. Show only its digest."""

    text: str
    is_reproducible: bool = True

    @property
    def digest(self) -> str:
        if self.text == PUBLIC_SEED:
            return "default"
        # Slow on purpose: a 32-bit seed is quickly found from a plain digest.
        secret = self.text.encode(errors="surrogateescape")
        return "digest " + hashlib.pbkdf2_hmac("sha256", secret, b"mooncake-conn seed", 20_000, 12).hex()


def resolve_seed(algorithm: str) -> Seed:
    """Apply vLLM's seed rule. An algorithm that we do not know counts as non-cryptographic."""
    text = os.environ.get("PYTHONHASHSEED")
    if text is not None:
        return Seed(text)
    if algorithm in CRYPTOGRAPHIC:
        return Seed(PUBLIC_SEED)
    # With a known seed, anyone could precompute collisions.
    return Seed(_random_seeds.setdefault(os.getpid(), os.urandom(32).hex()), is_reproducible=False)


def explain_unreproducible(algorithm: str) -> str:
    weakness = "is not" if algorithm in ALGORITHMS else "is not known to be"
    return (
        f"Block hashes are not reproducible: {printable(algorithm)} {weakness} collision resistant, "
        "so it is seeded at random in each process."
    )


def block_hashes(
    token_ids: Iterable[int],
    block_size: int = 16,
    algorithm: str = "sha256",
    cache_salt: str | None = None,
    lora: tuple[str, str | os.PathLike[str]] | None = None,
) -> list[bytes]:
    """Return the hash of each full block of tokens, equal to vLLM's.

    `lora` is an adapter's name and path.
    """
    if algorithm not in ALGORITHMS:
        raise ValueError(f"Unknown hash algorithm {algorithm!r}. Use one of {', '.join(ALGORITHMS)}.")
    if isinstance(block_size, bool) or not hasattr(block_size, "__index__") or block_size < 1:
        raise ValueError(f"block_size must be a positive whole number of tokens, not {block_size!r}.")
    if cache_salt is not None and not isinstance(cache_salt, str):
        raise TypeError(f"cache_salt must be text or None, not {type(cache_salt).__name__}.")
    tokens = _plain_integers(token_ids)
    adapter_keys = () if lora is None else (_adapter_key(lora),)
    salt_keys = (("cache_salt", _unshared(cache_salt)),) if cache_salt else ()

    seed = resolve_seed(algorithm)
    if not seed.is_reproducible:
        advice = "Nothing stored under them can be shared. Use sha256, or give every process the same PYTHONHASHSEED."
        warnings.warn(f"{explain_unreproducible(algorithm)} {advice}", UnreproducibleHashWarning, stacklevel=2)

    hash_of = ALGORITHMS[algorithm]
    parent = hash_of(seed.text)
    hashes: list[bytes] = []
    for start in range(0, len(tokens) - block_size + 1, block_size):
        extra_keys = adapter_keys if start else adapter_keys + salt_keys
        parent = hash_of((parent, tokens[start : start + block_size], extra_keys or None))
        hashes.append(parent)
    return hashes


def _plain_integers(token_ids: Iterable[int]) -> tuple[int, ...]:
    """Convert ids to Python's integers.

    Those of numpy and torch pickle differently, and so hash differently.
    """
    try:
        if isinstance(token_ids, bytes | bytearray):
            raise TypeError("these are bytes")
        values = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        tokens = tuple(map(operator.index, itertools.islice(values, MAX_TOKENS + 1)))
    except TypeError as error:
        raise TypeError(f"token_ids must be one flat sequence of integers from a tokenizer: {error}.") from None
    if len(tokens) > MAX_TOKENS:
        raise ValueError(f"A prompt has too many tokens: the limit is {MAX_TOKENS}.")
    return tokens


def _adapter_key(lora: object) -> tuple[str, str, str]:
    match lora:
        case (str(name), path) | {"name": str(name), "path": path}:
            if isinstance(path, str | os.PathLike):
                return ("lora", _unshared(name), _unshared(os.fspath(path)))
    raise TypeError(f"lora must be a pair of the adapter's name and path, not {lora!r}.")


def _unshared(text: str) -> str:
    """Copy a string.

    Pickle writes a repeated object as a reference, and vLLM's strings arrive as separate objects.
    """
    return text.encode(errors="surrogatepass").decode(errors="surrogatepass")
