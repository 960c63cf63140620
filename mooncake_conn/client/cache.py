"""One process's connection to the cache."""

import atexit
import contextlib
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import logger
from ..identity import MODEL_DIGEST_BYTES, namespace_digest
from ..pool import transfer
from ..pool.admin.retirement import retire
from ..pool.eviction.policy import Priorities
from ..pool.segments.buffers import Blocks
from ..pool.segments.directory import SHM_PATH
from ..pool.slots.lease import BlockBatch, Outcome, ReadLease
from ..pool.store import Store
from ..settings import Settings
from .layout import GroupLayout, ModelLayout
from .mirror import Mirror
from .model_cache import ModelCache
from .prefetch import Prefetcher
from .registry import EngineInfo, Registration
from .spread_cache import SpreadCache
from .stats import Stats


class CacheClient:
    """Each process of an engine has one. The engine's leader registers it and plans, and any process copies.

    Only the leader talks to the tiers, and warns of what is wrong with the pool as a whole.
    """

    def __init__(self, settings: Settings, *, is_leader: bool = True) -> None:
        self.settings = settings
        self.model_cache: ModelCache | None = None  # None unless the engine shares.
        self.mirror: Mirror | None = None  # Only on another host than the leader's.
        self._store = Store(settings, is_worker=not is_leader)
        self.stats = Stats(self._store)
        self._registration = Registration(self._store)
        self._prefetcher = Prefetcher(settings, self.stats.counters, is_enabled=is_leader)
        self._pid = os.getpid()
        # The one before the last may have had saves under way when it was first retired.
        self._recent_models: deque[bytes] = deque(maxlen=2)
        if not is_leader:
            self._store.faults.mute("capacity", "filesystem", "wipe")
        if self._prefetcher.has_tiers:
            atexit.register(self.close)  # An engine inside a script is never shut down.

    def shm_id(self) -> str:
        """Return a text that is equal in all processes that see the same shared memory."""
        with contextlib.suppress(OSError):  # It must not come into being between two processes' calls.
            self._store.directory.prepare()
        folder = Path(self.settings.directory or SHM_PATH)
        status = next(each for each in (folder, *folder.parents) if os.path.exists(each)).stat()
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {status.st_dev} {status.st_ino} {self.settings.pool}"

    # The leader's calls.

    def register(
        self,
        facts: Mapping[str, Any],
        groups: Sequence[GroupLayout],
        engine: EngineInfo,
        alignment: int = 1,
        *,
        is_update: bool = False,
    ) -> ModelCache:
        """Start to share under the identity that the facts name, and say so in the log. An earlier one is closed.

        A hit ends on a multiple of `alignment` hashes, and on a block boundary of every group. With `is_update` the
        engine has new weights: nothing is logged, and blocks of old ones that no engine has any more go first.
        """
        self._close_model_cache()
        layout = ModelLayout(groups, alignment)
        namespace = namespace_digest(facts)
        if engine.hosts and self._prefetcher.has_tiers:
            logger.warning(
                "This engine does not use its 'tiers' and 'listen', because its ranks are on several hosts, and a tier "
                "would get and give only one host's part of each block. Leave those settings out."
            )
            self._prefetcher.close()
            self._prefetcher.has_tiers = False
        arguments = self._store, self._prefetcher, self.stats, namespace, layout
        self.model_cache = SpreadCache(len(engine.hosts), *arguments) if engine.hosts else ModelCache(*arguments)
        self._prefetcher.set_identity(facts, engine.fixes)
        self._registration.join(facts, engine, layout, greets=not is_update)
        self._note_model(namespace, is_update=is_update)
        return self.model_cache

    def name_weights_by_files(self, facts: Mapping[str, Any], live_digest: str) -> dict[str, Any]:
        return self._registration.name_weights_by_files(facts, live_digest)

    def stay_out(self, facts: Mapping[str, Any], engine: EngineInfo, reason: str, *, warns: bool = True) -> None:
        """Stop sharing, or never start, and warn. `reason` completes a sentence that ends in "because"."""
        if warns:
            logger.warning("This engine serves without the cache, because %s.", reason)
        self.record_problem(facts, engine, f"{reason[:1].upper()}{reason[1:]}.")

    def record_problem(self, facts: Mapping[str, Any], engine: EngineInfo, problem: str) -> None:
        """Stop sharing without a warning. The engine stays listed, so that `doctor` can show the problem."""
        self._close_model_cache()
        self._prefetcher.set_identity(None, engine.fixes)
        self._registration.join_with_problem(facts, engine, problem)

    def take_stats(self, *, is_reproducible: bool = True) -> dict[str, Any] | None:
        """Return the counters' increases and the gauges, or None if there is nothing new."""
        is_sharing = self.model_cache is not None
        return self.stats.take(is_sharing=is_sharing, is_reproducible=is_reproducible, drift=self._registration.drift)

    # The calls of a rank on another host than the leader's. The leader also updates its own record so.

    def describe(self, facts: Mapping[str, Any], layout: ModelLayout, engine: EngineInfo) -> None:
        """Write the engine's record, for `status`, `doctor` and a holder. Blocks of its earlier weights go first."""
        self._registration.join(facts, engine, layout, greets=False)
        self._note_model(namespace_digest(facts), is_update=True)

    def start_mirror(self, facts: Mapping[str, Any], layout: ModelLayout, host: int, engine_id: bytes) -> None:
        self.mirror = Mirror(self._store, namespace_digest(facts), layout, host, engine_id)

    # Any process's calls. They are safe on any thread.

    def read(self, batch: BlockBatch, blocks: Blocks) -> Outcome:
        """Copy the batch's leading intact blocks to `blocks`."""
        return transfer.read(self._store, batch, blocks)

    def write(self, batch: BlockBatch, blocks: Blocks, priorities: Priorities) -> Outcome:
        """Store those of the blocks that the pool lacks, up to the first that finds no room."""
        return transfer.write(self._store, batch, blocks, priorities)

    def open_read(
        self, batch: BlockBatch, outcome: Outcome
    ) -> contextlib.AbstractContextManager[Iterator[tuple[slice, ReadLease]]]:
        """Lease the batch's blocks in turn, for a reader that wants only some of each payload."""
        return transfer.reading(self._store, batch, outcome)

    def scrub(self, batch: BlockBatch) -> None:
        """Unpublish the batch's damaged blocks, so that they are saved again."""
        transfer.scrub(self._store, batch)

    def close(self) -> None:
        """Leave the pool. Its blocks stay, and the tiers get a moment to take the last ones. `register` joins again."""
        atexit.unregister(self.close)
        if self._pid != os.getpid():
            return  # A forked child must not end its parent's mover.
        if self.model_cache:
            self.model_cache.offer_unfinished_saves()
            self.model_cache.close()
        self._prefetcher.close()
        self._store.close()

    def _note_model(self, namespace: bytes, *, is_update: bool) -> None:
        model = namespace[:MODEL_DIGEST_BYTES]
        if self._recent_models and self._recent_models[-1] == model:
            return
        if is_update and self._recent_models:
            with self._store.attempt() as slots:
                if slots:
                    retire(slots, set(self._recent_models))
        self._recent_models.append(model)

    def _close_model_cache(self) -> None:
        if self.model_cache:
            self.model_cache.close()
            self.model_cache = None
