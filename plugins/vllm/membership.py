"""The engine's identity, its record in the pool, and what its log says of whom it can share with."""

import math
import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mooncake_conn.errors import SettingError, logger, printable
from mooncake_conn.hashing import Seed, explain_unreproducible, resolve_seed
from mooncake_conn.identity import ALGORITHM_FACT, MODEL_DIGEST_BYTES, SEED_FACT, differences, namespace_digest
from mooncake_conn.pool.records import Record, read_records
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import format_size

from . import compat, fingerprint, verdict
from .catalog import Catalog, Parts
from .jobs import UnsupportedError
from .messages import Hello

MAX_NAMED_NEIGHBOURS, MAX_NAMED_DIFFERENCES = 3, 4
_HASH_FIXES = "Use --prefix-caching-hash-algo sha256, or give every engine the same PYTHONHASHSEED."
_RANDOM_SEED = re.compile("[0-9a-f]{64}")


class Membership:
    def __init__(self, store: Store, config: Any, cache_config: Any) -> None:
        self._store, self._config, self._cache_config = store, config, cache_config
        self._algorithm: str = config.cache_config.prefix_caching_hash_algo
        self._seed = resolve_seed(self._algorithm)  # A prediction: vLLM resolves its own later.
        self._is_seed_confirmed = False
        self._started = time.time()
        self._problem: str | None = None
        self.has_met_workers = False
        self.facts: dict[str, Any] = {}
        self.base = b""
        self.remark = ""  # Ends the start-up line.
        self.catalog: Catalog | None = None  # None unless the engine shares.
        if not self._seed.is_reproducible and store.settings.on_unreproducible == "error":
            raise SettingError(
                f"mooncake-conn: {explain_unreproducible(self._algorithm)} The setting 'on_unreproducible' is "
                f"'error', so the engine does not start. {_HASH_FIXES}"
            )

    @property
    def is_reproducible(self) -> bool:
        return self._seed.is_reproducible

    def meet_workers(self, hellos: Sequence[Hello]) -> None:
        self.has_met_workers = True
        for hello in hellos:
            for name, value in hello.facts.items() if hello.rank == 0 else ():
                self.facts[name] = self.facts[name] | value if name in self.facts else value
        try:
            self.catalog = self._make_catalog(hellos)
        except UnsupportedError as error:
            self.leave(str(error))
        else:
            self._join()

    def confirm_seed(self) -> bool:
        """At the first request, take the seed that vLLM really uses. Return whether that changed the identity."""
        if self._is_seed_confirmed:
            return False
        self._is_seed_confirmed = True
        if not self.catalog or (text := compat.effective_seed()) == self._seed.text:
            return False
        self._seed = Seed(text, text == os.environ.get("PYTHONHASHSEED") or not _RANDOM_SEED.fullmatch(text))
        logger.warning("vLLM's hashes start from another seed than PYTHONHASHSEED and its algorithm foretold.")
        self._join()
        return True

    def leave(self, reason: str) -> None:
        """Stop sharing for good. The record stays, so that `mooncake-conn doctor` can tell why."""
        self.has_met_workers, self.catalog = True, None
        if self._problem is None:
            self._problem = f"{reason[:1].upper()}{reason[1:]}."
            logger.warning("This engine serves without the cache, because %s.", reason)
            self._join()

    def _make_catalog(self, hellos: Sequence[Hello]) -> Catalog:
        parallel, place = self._config.parallel_config, fingerprint.place(self._store.settings)
        for hello in hellos:
            if hello.problem:
                raise UnsupportedError(hello.problem)
        verdict.check_config(self._config)
        num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        if len(hellos) != num_ranks or any(hello.place != place for hello in hellos):
            raise UnsupportedError(
                "its workers do not all see its shared memory, or do not all answer to one scheduler. Keep each "
                "engine's workers on one host, with one /dev/shm"
            )
        splits_by_head = all(split.heads for hello in hellos for split in hello.splits.values())
        hash_block_size = self._cache_config.hash_block_size
        self.facts["hash block size"] = hash_block_size
        if not splits_by_head or self.facts.get("batch invariance"):
            self.facts["tensor parallel size"] = parallel.tensor_parallel_size
        if devices := sorted({hello.device for hello in hellos if hello.device}):
            self.facts["kind of GPU"] = ", ".join(devices)
        parts = []
        for index, group in enumerate(compat.cache_groups(self._cache_config)):
            holders = [hello for hello in hellos if index in hello.splits]
            splits = [hello.splits[index] for hello in holders]
            if len({split.shards for split in splits}) != 1:
                raise UnsupportedError("its pipeline stages split their KV heads in different ways")
            heads = math.gcd(*(split.heads for split in splits)) if splits_by_head else 0
            block_bytes = {hello.stage: hello.splits[index].block_bytes for hello in holders}
            parts.append(Parts(group.kind, group.in_hashes(hash_block_size), block_bytes, splits[0].shards, heads))
        return Catalog(parts, hash_block_size)

    def _join(self) -> None:
        seed = self._seed
        self.facts |= {ALGORITHM_FACT: self._algorithm, SEED_FACT: seed.digest if seed.is_reproducible else "random"}
        self.base = namespace_digest(self.facts)
        if not seed.is_reproducible and self._problem is None:
            self.catalog = None
            self._problem = f"{explain_unreproducible(self._algorithm)} This engine will not share KV. {_HASH_FIXES}"
            logger.warning("%s", self._problem)
        self._store.join(Record(self.base, self.facts, self._describe_engine()))
        if self.catalog:
            self._greet(self.catalog)

    def _describe_engine(self) -> dict[str, Any]:
        catalog, name, settings = self.catalog, self._config.model_config.served_model_name, self._store.settings
        engine = {
            "model": str(name),
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "started": self._started,
            "role": self._config.kv_transfer_config.kv_role,
            "tp": self._config.parallel_config.tensor_parallel_size,
            "problem": self._problem,
            "reproducible": self._seed.is_reproducible,
            "fixes": fingerprint.FIXES,
            "tiers": [str(url) for url in settings.tiers],
            "listen": settings.listen and str(settings.listen),
        }
        if self._config.model_config.multimodal_config:
            engine["path"] = self._config.model_config.model
        if catalog:
            engine["hash_block_size"] = catalog.hash_block_size
            engine["block_bytes"] = catalog.least_hit_bytes()
            engine["groups"] = [
                vars(parts.group) | {"namespaces": catalog.namespaces(self.base, index, parts.shards)}
                for index, parts in enumerate(catalog.parts)
            ]
        return engine

    def _greet(self, catalog: Catalog) -> None:
        with self._store.attempt() as slots:
            if not slots:
                return
            if not slots.can_hold(catalog.least_hit_bytes()):
                logger.warning(
                    "This engine shares nothing until pool %r is larger: its capacity is %s, and the shortest hit "
                    "takes %s. Raise it with %s.",
                    self._store.settings.pool,
                    format_size(slots.table.capacity),
                    format_size(catalog.least_hit_bytes()),
                    self._store.settings.command("resize SIZE"),
                )
                return
            model, rows = self.base[:MODEL_DIGEST_BYTES], slots.table.rows
            others = [
                each for each in read_records(slots) if each.is_live and each.engine.get("started") != self._started
            ]
            num_engines = sum(each.model == model and not each.engine.get("problem") for each in others)
            num_blocks = int((rows.blocks() & (rows.model == int.from_bytes(model, "little"))).sum())
            logger.info(
                "Sharing KV through pool %r (capacity %s, %s hashes) with %s and %s already there.%s",
                self._store.settings.pool,
                format_size(slots.table.capacity),
                printable(self._algorithm),
                _counted(num_engines, "other engine"),
                _counted(num_blocks, "block"),
                self.remark,
            )
            self._warn_of_other_paths([each for each in others if each.model == model])
            self._warn_of_strangers([each for each in others if each.model != model])

    def _warn_of_other_paths(self, records: Sequence[Record]) -> None:
        ours = self._config.model_config.model
        if others := [each.engine["path"] for each in records if each.engine.get("path", ours) != ours]:
            logger.warning(
                "This engine shares only the text before a prompt's first media with an engine that serves the model "
                "as %s, because vLLM's hashes of media cover that name. Give every engine the same path or Hub name.",
                printable(others[0]),
            )

    def _warn_of_strangers(self, records: Sequence[Record]) -> None:
        """Engines with our weights or our name were surely meant to share with us."""
        clauses, name = [], str(self._config.model_config.served_model_name)
        for record in {each.model: each for each in records}.values():
            if isinstance(record.facts, Mapping) and (
                record.facts.get("weights") == self.facts["weights"] or record.engine.get("model") == name
            ):
                found = differences(self.facts, record.facts, fingerprint.FIXES)
                # Layers differ whenever a setting does, and the setting is what people can change.
                found = [each for each in found if not each.fact.startswith("layers")] or found
                named = "; ".join(map(str, found[:MAX_NAMED_DIFFERENCES]))
                who = printable(f"pid {record.engine.get('pid')} on {record.engine.get('host')}")
                clauses.append(f"With {who}: {named}.")
        if clauses:
            logger.warning(
                "This engine cannot share KV with %s of the same weights or name. %s %s lists it all.",
                "an engine" if len(clauses) == 1 else "other engines",
                " ".join(clauses[:MAX_NAMED_NEIGHBOURS]),
                self._store.settings.command("doctor"),
            )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
