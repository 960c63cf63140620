"""FetchLimiter the values that a user gave, and that are not known to be harmless, into facts of an identity.

A value may be a secret, so only its digest is kept.
"""

import dataclasses
import fnmatch
import functools
import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

from vllm import envs

from ..common.facts import plain
from .settings_table import TABLE, Effect

FACT_PREFIX = "setting "


@functools.cache
def effect_of(name: str) -> Effect | None:
    """A name that the table has in full wins over a pattern."""
    for matches in (str.__eq__, fnmatch.fnmatchcase):
        for effect, entries in TABLE.items():
            if any(matches(name, entry) for entry in entries.split()):
                return effect
    return None


def of_engine(args: Any) -> dict[str, str]:
    """Return the digests of the arguments and variables that may change KV, and are not at their defaults."""
    return _digests([*walk_arguments(args), *_walk_variables()])


def of_request(request: Any) -> dict[str, str]:
    """Do the same for the fields of a request that its block hashes leave out."""
    fields = _walk_fields(request, "request.")
    return _digests([*fields, *_walk_fields(request.pooling_params, "pooling_params.")])


def adapter_name(lora_request: Any, files_digest: str) -> str:
    fields = _digests(list(_walk_fields(lora_request, "lora_request.")))
    return f"{files_digest} {fields}" if fields else files_digest


def walk_arguments(args: Any, prefix: str = "") -> Iterator[tuple[str, object, object]]:
    """Yield each name with its value and its default. A section that the table does not name as a whole is opened."""
    if isinstance(args, Mapping):
        yield from ((f"{prefix}{name}", value, None) for name, value in args.items())
        return
    for field in dataclasses.fields(args):
        name = prefix + field.name
        value = getattr(args, field.name, None)
        if effect_of(name) is None and (dataclasses.is_dataclass(value) or isinstance(value, Mapping)):
            yield from walk_arguments(value, f"{name}.")
        elif field.init:
            yield name, value, _default_of(field)


@functools.cache
def fields_that_may_change_kv(kind: type, prefix: str) -> dict[str, object]:
    """Return the defaults of those of a class's fields that may change KV."""
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if not _is_known_safe(prefix + each.name)}


def _walk_fields(owner: Any, prefix: str) -> Iterator[tuple[str, object, object]]:
    if owner is not None:
        for name, default in fields_that_may_change_kv(owner.__class__, prefix).items():
            yield prefix + name, getattr(owner, name, default), default


def _walk_variables() -> Iterator[tuple[str, object, object]]:
    for name, read in envs.environment_variables.items():
        if name in os.environ and not _is_known_safe(name):
            value = read()
            text = os.environ.pop(name)
            try:
                default = read()
            finally:
                os.environ[name] = text
            yield name, value, default


def _default_of(field: Any) -> object:
    """vLLM's defaults come as values, as factories, or as pydantic's fields that hold either."""
    if hasattr(field.default, "default_factory"):
        field = field.default
    return field.default_factory() if callable(field.default_factory) else field.default


def _is_known_safe(name: str) -> bool:
    return effect_of(name) in (Effect.HARMLESS, Effect.COVERED)


def _digests(settings: list[tuple[str, object, object]]) -> dict[str, str]:
    digests = {}
    for name, given, default in settings:
        if _is_known_safe(name):
            continue
        value, default = (None if each in ({}, [], "") else each for each in (plain(given), plain(default)))
        if value != default:
            digests[name] = "digest " + hashlib.sha256(repr(value).encode()).hexdigest()[:16]
    return digests
