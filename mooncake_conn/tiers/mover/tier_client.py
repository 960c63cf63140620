"""One tier inside the child, and the threads that read from it."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ...counters import Counters
from ...pool.store import Store
from .. import blocks
from ..backends.folder import FolderTier
from ..backends.mooncake import MooncakeTier
from ..base import Tier
from ..blocks import BadFileError, Name, Payload
from .circuit_breaker import CircuitBreaker
from .write_queue import WriteQueue

NUM_ASKERS, NUM_READERS = 8, 4  # Apart, so that a miss does not queue behind another request's hit.
MIN_IN_PLACE_BYTES = 512 << 10  # Smaller files gain more from being read ahead on several threads.


class TierClient(CircuitBreaker):
    def __init__(self, tier: Tier, store: Store, counts: Counters, on_change: Callable[[], None]) -> None:
        super().__init__(tier, counts, on_change)
        self.outbox = WriteQueue(self, store)
        self.block_bytes = 0  # The size of recent blocks, which sets the size of batches.
        self.batch_bytes, self.num_batches_ahead = blocks.BATCH_BYTES, NUM_READERS
        if isinstance(tier, MooncakeTier):
            # Its loads take turns, so few large ones are faster. Its buffer holds 3 for each of 8 fetches, and writes.
            self.batch_bytes, self.num_batches_ahead = min(tier.buffer_bytes // 28, 4 * blocks.BATCH_BYTES), 2
        self._askers, self._readers = ThreadPoolExecutor(NUM_ASKERS), ThreadPoolExecutor(NUM_READERS)

    def start(self) -> None:
        super().start()
        self.outbox.start()

    def check_overdue(self) -> None:
        super().check_overdue()
        self.outbox.check_overdue()

    def look_up(self, names: Sequence[Name]) -> Future[Sequence[bool] | None]:
        """Calls run on other threads, since they may never return. The result is None after a fault."""
        return self._askers.submit(self.ask, self.tier.contains, names)

    def load(self, names: Sequence[Name]) -> Future[Sequence[Payload | None] | None]:
        """The result has each block's verified payload, or None."""
        return self._readers.submit(self._load, names)

    @property
    def reads_in_place(self) -> bool:
        return isinstance(self.tier, FolderTier) and self.block_bytes >= MIN_IN_PLACE_BYTES

    def read_in_place(self, names: Sequence[Name], land: Callable[[Sequence[Payload]], bool]) -> Future[bool | None]:
        """Give `land` payloads that go from their files to their slots, which saves a copy. The result is its result.

        A fault of a file ends that early with the result True, and is left for `load` to explain.
        """
        return self._readers.submit(self._read_in_place, names, land)

    def _load(self, names: Sequence[Name]) -> Sequence[Payload | None] | None:
        if (loaded := self.ask(self.tier.load, names)) is None:
            return None
        found = {name: stored for name, stored in zip(names, loaded, strict=True) if stored is not None}
        payloads = {name: blocks.unpack(name, stored) for name, stored in found.items()}
        if damaged := [name.key for name, payload in payloads.items() if payload is None]:
            self.count(damaged_blocks=len(damaged))
            self.warn(
                "damaged",
                "returned a damaged block, which counts as a miss. If this repeats, check its storage, "
                "and run `mooncake-conn check` on the hosts that write to it.",
            )
            self.outbox.forget_seen()
            if self.tier.is_writable:
                with contextlib.suppress(Exception):  # It may be mounted read-only.
                    self.watched(lambda: self.tier.remove(damaged), self.tier.url.timeout)
        elif found:
            self.block_bytes = max(map(len, found.values()))
        return [payloads.get(name) for name in names]

    def _read_in_place(self, names: Sequence[Name], land: Callable[[Sequence[Payload]], bool]) -> bool | None:
        tier = self.tier
        assert isinstance(tier, FolderTier)

        def open_one(name: Name) -> Payload:
            payload = self.watched(lambda: blocks.open_file(name, tier.path_of(name.key), files), tier.url.timeout)
            return payload._replace(fill=lambda to: self.watched(lambda: payload.fill(to), tier.url.timeout))

        # All are opened first, so that a dead mount or a missing file evicts nothing.
        with contextlib.suppress(BadFileError), contextlib.ExitStack() as files:
            payloads = [open_one(name) for name in names]
            return land(payloads) if self.is_live else None
        return True
