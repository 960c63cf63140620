"""Builds the engine's identity from what its workers know, and registers it."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from mooncake_conn.client import CacheClient, EngineInfo, GroupLayout
from mooncake_conn.errors import SettingError, logger, printable
from mooncake_conn.hashing import Seed, explain_unreproducible, resolve_seed
from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT

from ...common.errors import UnsupportedError
from .. import compat, support_checks, user_settings
from ..fixes import FIXES, HASH_FIXES
from ..launch import GIVEN_SETTINGS, SERVER_PORT
from ..metadata import WorkerHandshake
from ..settings_table import Effect
from .hosts import Hosts

MAX_TOLD_PROBLEMS = 20
HUGE_BLOCK_TOKENS = 256
SUGGESTED_MATCH_UNIT = 16

_RANDOM_SEED = re.compile("[0-9a-f]{64}")


class Handshake:
    def __init__(self, client: CacheClient, config: Any, cache_config: Any) -> None:
        self.is_done = False
        self.remark = ""  # Ends the start-up line.
        self.hosts = Hosts(client, config)
        self._client = client
        self._config = config
        self._cache_config = cache_config
        self._algorithm: str = config.cache_config.prefix_caching_hash_algo
        self._seed = resolve_seed(self._algorithm)  # A prediction: vLLM resolves its own later.
        self._is_seed_confirmed = False
        self._has_left = False
        self.starting_live_digest: str | None = None
        self._live_digest: str | None = None  # None while the weights are those of the start.
        self._starting_problem: str | None = None  # Why those have no name.
        self._weights_problem: str | None = None
        self._has_new_weights = False
        self._told_problems: set[str] = set()
        self._facts: dict[str, Any] = {}
        self._groups: list[GroupLayout] = []
        if not self._seed.is_reproducible and client.settings.on_unreproducible == "error":
            raise SettingError(
                f"mooncake-conn: {explain_unreproducible(self._algorithm)} The setting 'on_unreproducible' is "
                f"'error', so the engine does not start. {HASH_FIXES}"
            )

    @property
    def is_reproducible(self) -> bool:
        return self._seed.is_reproducible

    @property
    def is_sharing(self) -> bool:
        return self._client.model_cache is not None

    @property
    def may_rejoin(self) -> bool:
        """Whether nothing but its weights can keep the engine from sharing."""
        return self.is_done and not self._has_left

    def on_handshake(self, workers: Sequence[WorkerHandshake]) -> None:
        if self.is_done:
            return  # vLLM shakes hands again after a sleep.
        self.is_done = True
        self._facts = _merge_facts(workers)
        self.hosts.place(workers)
        memory = max(worker.memory for worker in workers)
        if memory.pinned_bytes:
            self.remark = f"{memory.describe()} {self.remark}".strip()
        self._starting_problem = next(filter(None, (worker.weights_problem for worker in workers)), None)
        self._weights_problem = self._starting_problem
        try:
            self._check(workers)
            self._add_given_settings()
            self._groups = self._lay_out_groups(workers)
        except UnsupportedError as error:
            self.leave(str(error))
        else:
            self._register()

    def confirm_seed(self) -> None:
        """Take the seed that vLLM really uses. That is known only from the first request on."""
        if self._is_seed_confirmed:
            return
        self._is_seed_confirmed = True
        if self._has_left:
            return
        text = compat.effective_seed()
        if text != self._seed.text:
            is_reproducible = text == os.environ.get("PYTHONHASHSEED") or not _RANDOM_SEED.fullmatch(text)
            self._seed = Seed(text, is_reproducible)
            logger.warning("vLLM's hashes start from another seed than PYTHONHASHSEED and its algorithm foretold.")
            self._register()

    def take_weights(self, live_digest: str | None, first_change: str | None) -> None:
        """Share under the identity of other weights, or with None those of the start. Older requests save no more."""
        is_first = live_digest and not self._has_new_weights
        self._has_new_weights |= bool(live_digest)
        self._live_digest = live_digest
        self._weights_problem = None if live_digest else self._starting_problem
        self._register()
        if is_first:
            logger.info(
                "This engine has new weights, first of all in %s, and shares KV through pool %r with the engines that "
                "have the same. Later updates are not logged: %s shows the present identity.",
                printable(first_change),
                self._client.settings.pool,
                self._client.settings.command("status"),
            )

    def invalidate_weights(self, reason: str) -> None:
        """Stop sharing until the weights have a name again."""
        self._weights_problem = reason
        self._register()

    def rejoin(self) -> None:
        """Register again after the client was closed, perhaps on another host."""
        if self.may_rejoin:
            self._register()

    def leave(self, reason: str) -> None:
        """Stop sharing for good. Only the first reason is told."""
        self.is_done = True
        if not self._has_left:
            self._has_left = True
            self._stay_out(reason)

    def _check(self, workers: Sequence[WorkerHandshake]) -> None:
        for worker in workers:
            if worker.problem:
                raise UnsupportedError(worker.problem)
        support_checks.check_config(self._config)
        if compat.num_replayed_tokens(self._cache_config) and not self._config.cache_config.enable_prefix_caching:
            raise UnsupportedError(
                "this model replays the end of each hit, which only approximates its KV. Use "
                "--enable-prefix-caching to accept that"
            )
        if len(workers) != compat.num_ranks(self._config):
            raise UnsupportedError("its workers do not all answer to one scheduler. Use vLLM's own executors")
        self.hosts.check()

    def _add_given_settings(self) -> None:
        for name, digest in getattr(self._config.model_config, GIVEN_SETTINGS).items():
            effect = user_settings.effect_of(name)
            if effect != Effect.CHANGES_ADAPTERS:
                self._facts[user_settings.FACT_PREFIX + name] = digest
            if effect is None:
                logger.warning(
                    "The setting %s is unknown here and may change KV, so this engine shares only with those that "
                    "have the same value. Leave it at its default, or upgrade mooncake-conn.",
                    printable(name),
                )

    def _lay_out_groups(self, workers: Sequence[WorkerHandshake]) -> list[GroupLayout]:
        hash_block_size = self._cache_config.hash_block_size
        splits_by_head = all(each.num_heads for worker in workers for each in worker.shardings.values())
        self._facts["hash block size"] = hash_block_size
        if not splits_by_head or self._facts.get("batch invariance"):
            self._facts["tensor parallel size"] = self._config.parallel_config.tensor_parallel_size
        may_resplit = splits_by_head and self._config.parallel_config.decode_context_parallel_size == 1
        layouts = []
        for group_id, group in compat.cache_groups(self._config, self._cache_config).items():
            holders = [worker for worker in workers if group_id in worker.shardings]
            shardings = [worker.shardings[group_id] for worker in holders]
            if len({each.num_shards for each in shardings}) != 1:
                raise UnsupportedError("its pipeline stages split their KV heads in different ways")
            layout = GroupLayout(
                id=group_id,
                group=group.in_hashes(hash_block_size),
                block_bytes={worker.stage: worker.shardings[group_id].block_bytes for worker in holders},
                num_shards=shardings[0].num_shards,
                num_heads=math.gcd(*(each.num_heads for each in shardings)) if may_resplit else 0,
                is_recurrent=group.kind == compat.RECURRENT,
            )
            layouts.append(layout)
        return layouts

    def _register(self) -> None:
        if self._seed.is_reproducible and self._weights_problem:
            self._wait_for_weights(self._weights_problem)
            return
        if self._seed.is_reproducible:
            block_size = compat.scheduler_block_size(self._config, self._cache_config)
            alignment = block_size // self._cache_config.hash_block_size
            facts = self._identity()
            engine = self._engine_info()
            groups = self.hosts.own_groups(self._groups)
            self._client.register(facts, groups, engine, alignment, is_update=self._has_new_weights)
            self.hosts.announce(facts, engine, self._groups, alignment)
            return
        self._has_left = True
        problem = f"{explain_unreproducible(self._algorithm)} This engine will not share KV. {HASH_FIXES}"
        logger.warning("%s", problem)
        self._client.record_problem(self._identity(), self._engine_info(), problem)
        self.hosts.announce(self._identity(), self._engine_info(), problem=problem)

    def _wait_for_weights(self, reason: str) -> None:
        """A training loop may get here at every step, so each reason is told once."""
        is_new = reason not in self._told_problems and len(self._told_problems) < MAX_TOLD_PROBLEMS
        if is_new:
            self._told_problems.add(reason)
        self._stay_out(reason, warns=is_new)

    def _stay_out(self, reason: str, *, warns: bool = True) -> None:
        self._client.stay_out(self._identity(), self._engine_info(), reason, warns=warns)
        self.hosts.announce(self._identity(), self._engine_info(), problem=f"It stays out because {reason}.")

    def _identity(self) -> dict[str, Any]:
        seed = self._seed.digest if self._seed.is_reproducible else "random"
        facts = self._facts | {ALGORITHM_FACT: self._algorithm, SEED_FACT: seed}
        if self._weights_problem:
            return facts | {"weights": "unknown"}
        if self._live_digest:
            # What another loader made, such as dummy weights, is gone.
            facts |= {"weights": f"in memory {self._live_digest}", "load format": "files"}
            return self._client.name_weights_by_files(facts, self._live_digest)
        return facts

    def _name_hosts(self) -> str:
        hosts = self.hosts.listed
        return f"Its ranks keep their parts on {' and '.join(map(str, hosts))}." if hosts else ""

    def _suggest_finer_hits(self) -> str:
        block_size = self._cache_config.hash_block_size
        is_hybrid = len(self._groups) > 1 and any(each.is_recurrent for each in self._groups)
        can_be_finer = all(
            each.group.stride == 1 and (each.is_recurrent or not each.group.window) for each in self._groups
        )
        if not (is_hybrid and can_be_finer) or self.hosts.listed or block_size < HUGE_BLOCK_TOKENS:
            return ""
        return (
            f"A hit ends on a multiple of {block_size} tokens. For longer hits, give every engine "
            f"--prefix-match-unit {math.gcd(block_size, SUGGESTED_MATCH_UNIT)}."
        )

    def _engine_info(self) -> EngineInfo:
        model_config = self._config.model_config
        return EngineInfo(
            model=str(model_config.served_model_name),
            role=self._config.kv_transfer_config.kv_role,
            tensor_parallel_size=self._config.parallel_config.tensor_parallel_size,
            hash_algorithm=self._algorithm,
            hash_block_size=self._facts.get("hash block size", 0),
            is_reproducible=self._seed.is_reproducible,
            media_path=model_config.model if model_config.multimodal_config else None,
            live_digest=self._live_digest or self.starting_live_digest,
            fixes=FIXES,
            remark=" ".join(filter(None, (self._name_hosts(), self.remark, self._suggest_finer_hits()))),
            hosts=self.hosts.listed,
            port=getattr(model_config, SERVER_PORT, None),
            data_parallel_rank=self._config.parallel_config.data_parallel_index or None,
        )


def _merge_facts(workers: Sequence[WorkerHandshake]) -> dict[str, Any]:
    """Join the facts of each pipeline stage's first rank. A fact that several stages have is a dictionary."""
    facts: dict[str, Any] = {}
    for worker in workers:
        if worker.rank == 0:
            for name, value in worker.facts.items():
                facts[name] = facts[name] | value if name in facts else value
    devices = sorted({worker.device for worker in workers if worker.device})
    if devices:
        facts["kind of GPU"] = ", ".join(devices)
    return facts
