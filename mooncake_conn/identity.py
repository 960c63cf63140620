"""Facts about a model: the namespace that they name, and how two sets of them differ."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import cbor2

from .errors import printable

MAX_FACTS_BYTES = 1 << 20
MAX_FACTS_DEPTH = 192  # cbor2 decodes 400 levels, and a set takes two.
MODEL_DIGEST_BYTES = 8

# Facts that the engine writes and the command reads.
ALGORITHM_FACT = "hash algorithm"
ENGINE_FACT = "engine"  # vLLM's identities lack it.
SEED_FACT = "PYTHONHASHSEED"
MODEL_ID_PREFIX = "model_id "  # Starts the fact "weights" where a user has vouched for them.

Fixes = Mapping[str, str]
"""The advice that makes two engines agree on each fact that users can set. Each engine records its own."""

_GENERAL_FIX = "start the engines with the same options"


def _check_shape(facts: object) -> None:
    """Refuse what would overflow the encoder's stack, or take for ever. Facts may even contain themselves."""
    level = [facts]
    num_values = 0
    for _ in range(MAX_FACTS_DEPTH):
        inner: list[object] = []
        for value in level:
            if isinstance(value, str | bytes | bytearray | int | float):
                continue
            if isinstance(value, Mapping):
                inner += [*value, *value.values()]
            elif isinstance(value, Sequence | Set):
                inner += itertools.islice(value, MAX_FACTS_BYTES + 1)
            elif isinstance(value, cbor2.CBORTag):
                inner.append(value.value)
            if num_values + len(inner) > MAX_FACTS_BYTES:
                raise ValueError(f"These facts take too many bytes: the limit is {MAX_FACTS_BYTES}. Use a digest.")
        if not inner:
            return
        num_values += len(inner)
        level = inner
    raise ValueError(f"These facts are nested over {MAX_FACTS_DEPTH} deep, or contain themselves. Use a digest.")


def encode_facts(facts: object) -> bytes:
    _check_shape(facts)
    try:
        encoded = cbor2.dumps(facts, canonical=True)
    except (cbor2.CBOREncodeError, RecursionError, UnicodeError) as error:
        raise TypeError(f"Facts must be CBOR-encodable (text, numbers, lists, dictionaries): {error}.") from None
    if len(encoded) > MAX_FACTS_BYTES:
        raise ValueError(f"These facts take {len(encoded)} bytes and the limit is {MAX_FACTS_BYTES}. Use a digest.")
    return encoded


def namespace_digest(facts: object, part: object = None) -> bytes:
    """Digest a model's facts, and the part of its KV that one rank holds, into 16 bytes."""
    model = hashlib.sha256(encode_facts(facts)).digest()
    return part_digest(model, part)


def part_digest(parent: bytes, part: object) -> bytes:
    """Derive a namespace within the same model as `parent`."""
    digest = hashlib.sha256(parent + encode_facts(part)).digest()
    return parent[:MODEL_DIGEST_BYTES] + digest[:8]


class Difference(NamedTuple):
    fact: str
    ours: str
    theirs: str
    fix: str

    def __str__(self) -> str:
        return f"{self.fact} is {self.ours} here and {self.theirs} there ({self.fix})"


def differences(ours: Mapping[str, object], theirs: Mapping[str, object], fixes: Fixes) -> list[Difference]:
    """List the facts that keep two identities apart, those that users set first.

    The text is safe to print.
    """
    found = []
    for name in dict.fromkeys([*fixes, *ours, *theirs]):
        fix = printable(fixes.get(name, _GENERAL_FIX))
        if name == "weights" and (_has_model_id(ours) or _has_model_id(theirs)):
            fix = "if the weights are the same, give every engine the same 'model_id', or none"
        for path, mine, other in _differing_leaves(str(name), ours.get(name), theirs.get(name)):
            if not _is_consequence(path, ours, theirs):
                found.append(Difference(printable(path), _show(mine), _show(other), fix))
    return found


def _is_consequence(path: str, ours: Mapping[str, object], theirs: Mapping[str, object]) -> bool:
    """Return whether a fact differs only because another one does, which is the one that people can change."""
    if path == SEED_FACT:
        # Without the variable, the algorithm chooses the seed.
        is_unset = all(facts.get(SEED_FACT) in ("default", "random") for facts in (ours, theirs))
        return is_unset and ours.get(ALGORITHM_FACT) != theirs.get(ALGORITHM_FACT)
    is_of_block_size = path == "hash block size" or path.endswith((".block_size", ".kernel block"))
    return is_of_block_size and ours.get("block size") != theirs.get("block size")


def have_same_engine_kind(ours: Mapping[str, object], theirs: Mapping[str, object]) -> bool:
    """Return whether any options could make the engines share. vLLM and SGLang hash and lay out blocks differently."""
    return ours.get(ENGINE_FACT) == theirs.get(ENGINE_FACT)


def _has_model_id(facts: Mapping[str, object]) -> bool:
    return str(facts.get("weights")).startswith(MODEL_ID_PREFIX)


def _differing_leaves(path: str, ours: object, theirs: object) -> Iterator[tuple[str, object, object]]:
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for key in {**ours, **theirs}:
            yield from _differing_leaves(f"{path}.{key}", ours.get(key), theirs.get(key))
    elif cbor2.dumps(ours, canonical=True) != cbor2.dumps(theirs, canonical=True):
        yield path, ours, theirs


def _show(value: object) -> str:
    return "unset" if value is None else printable(value, limit=80)
