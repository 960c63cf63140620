"""`hash`: the block hashes of prompts, and how far each is cached."""

import functools
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from ..hashing import ALGORITHMS, block_hashes, explain_unreproducible, resolve_seed
from ..identity import ALGORITHM_FACT, SEED_FACT
from ..pool.admin.records import Record
from ..pool.index.prefix_index import Group, PrefixIndex
from ..pool.index.table import Keys, hash_keys
from ..pool.store import Store
from ..settings import Settings
from .inputs import read_prompts
from .inspect import Model, attached, explain_no_pool, pool_exists, read_models, typed
from .output import conclude, console, counted, say, table, warn

MAX_BRIEF_HASHES = 10
MAX_SHOWN_MODELS = 8

Chains = Callable[[int, str], list[list[bytes]]]
"""Each prompt's hashes, for a block size and an algorithm."""


def hash_prompts(options: Namespace, settings: Settings) -> int:
    prompts = read_prompts(options.tokens)

    @functools.cache
    def chains(block_size: int, algorithm: str) -> list[list[bytes]]:
        with warnings.catch_warnings(action="ignore"):
            return [block_hashes(ids, block_size, algorithm, options.salt, options.lora) for ids in prompts]

    is_reproducible = resolve_seed(options.algorithm).is_reproducible
    if not is_reproducible:
        fix = "No engine computes these. Use sha256, or give the engines and this command the same PYTHONHASHSEED."
        warn(f"{explain_unreproducible(options.algorithm)} {fix}")
    listed: list[dict[str, Any]] = [
        {"tokens": len(ids), "hashes": [each.hex() for each in chain], "cached": []}
        for ids, chain in zip(prompts, chains(options.block_size, options.algorithm), strict=True)
    ]
    has_pool = bool(options.pool) or pool_exists(settings)
    if has_pool:
        with attached(settings) as (store, slots):
            for model in read_models(slots):
                for prompt, found in zip(listed, _look_up(store, model, chains, options), strict=True):
                    prompt["cached"].append(found)
    if options.json:
        report = {
            "algorithm": options.algorithm,
            "block_size": options.block_size,
            "reproducible": is_reproducible,
            "pool": settings.pool if has_pool else None,
            "prompts": listed,
        }
        conclude(True, report)
        return 0
    models = listed[0]["cached"]
    notes = list(_explain_other_hashing(models, options))
    if not models:
        notes.append(f"Nothing is cached: pool {settings.pool} is empty." if has_pool else explain_no_pool(settings))
    # A long list would push the answer off a screen, and is of no use if no model has these hashes.
    is_brief = console.is_terminal or 0 < len(models) == len(notes)
    for index, prompt in enumerate(listed):
        if index:
            print()
        _show(prompt, options, [] if index else notes, is_brief=is_brief)
    return 0


def _look_up(store: Store, model: Model, chains: Chains, options: Namespace) -> Iterator[dict[str, Any]]:
    """Yield how far each prompt is cached, hashed as this model's engines do.

    `tokens` is None if unknown.
    """
    engine = model.records[0].engine if model.records else {}
    algorithm = typed(model.facts, ALGORITHM_FACT, str) or options.algorithm
    block_size = model.recorded_count("hash_block_size") or options.block_size
    seed = typed(model.facts, SEED_FACT, str)
    note = None
    if engine.get("problem") and not model.num_blocks:
        note = "its cache is off: see doctor"
    elif engine and options.lora:
        note = "unknown for an adapter"  # Engines store its blocks under a digest of its files.
    elif algorithm not in ALGORITHMS:
        note = "unknown algorithm"
    elif seed and seed != resolve_seed(algorithm).digest:
        note = "unset PYTHONHASHSEED" if seed == "default" else "set its PYTHONHASHSEED"
    found = {"id": model.digest.hex(), "name": model.name, "algorithm": algorithm, "note": note}
    if note:
        for _ in chains(options.block_size, options.algorithm):
            yield found | {"block_size": None, "tokens": None}
        return
    for chain in chains(block_size, algorithm):
        keys = hash_keys(chain)
        length = max((_cached_hashes(store, record, keys) for record in model.records), default=0)
        yield found | {"block_size": block_size, "tokens": length * block_size}


def _cached_hashes(store: Store, record: Record, keys: Keys) -> int:
    """Return the length of the hit that this record's engine could have."""
    groups = []
    layouts = []
    # A record of the Python API lists no groups.
    default_groups: list[Any] = [{"stride": 1, "namespaces": [record.namespace]}]
    for described in typed(record.engine, "groups", list) or default_groups:
        match described:
            case {"stride": int(stride), "namespaces": [bytes(), *_] as namespaces} if stride > 0:
                groups.append(Group(stride, typed(described, "window", int)))
                layouts.append([namespaces])
            case _:
                return 0
    return store.longest_hit(PrefixIndex(groups, layouts), keys, 0, len(keys))


def _show(prompt: dict[str, Any], options: Namespace, notes: list[str], *, is_brief: bool) -> None:
    size = options.block_size
    hashes = prompt["hashes"]
    left = prompt["tokens"] % size
    rest = f", and {left} left over" if left else ""
    tokens = counted(prompt["tokens"], "token")
    say(f"{tokens}: {counted(len(hashes), 'block')} of {size}{rest} ({options.algorithm})")
    if prompt["cached"]:
        rows = []
        for model in sorted(prompt["cached"], key=lambda model: -(model["tokens"] or 0))[:MAX_SHOWN_MODELS]:
            cached = model["note"] or f"{model['tokens']:,}"
            block_size = model["block_size"] or ""
            rows.append((model["id"][:8], model["name"], model["algorithm"], block_size, cached))
        console.print("", table(("Model", "Name", "Algorithm", ">Block size", ">Cached tokens"), rows), "")
    if len(prompt["cached"]) > MAX_SHOWN_MODELS:
        say(f"--json lists {counted(len(prompt['cached']) - MAX_SHOWN_MODELS, 'more model')}.")
    for note in notes[:MAX_SHOWN_MODELS]:
        say(note)
    shown = hashes[:MAX_BRIEF_HASHES] if is_brief else hashes
    for index, block_hash in enumerate(shown):
        print(f"{index:>6}  {block_hash}")
    if len(shown) < len(hashes):
        say(f"--json lists {len(hashes) - len(shown):,} more.")


def _explain_other_hashing(models: list[dict[str, Any]], options: Namespace) -> Iterator[str]:
    """Yield a line for each model whose hashes are not the printed ones.

    The printed ones follow the options alone, so that a script gets the same whatever is running.
    """
    for model in models:
        flags = []
        if model["block_size"] not in (None, options.block_size):
            flags.append(f"--block-size {model['block_size']}")
        if model["algorithm"] in ALGORITHMS and model["algorithm"] != options.algorithm:
            flags.append(f"--algorithm {model['algorithm']}")
        if flags:
            yield f"Model {model['id'][:8]} does not use the hashes below. For its own, give {' '.join(flags)}."
