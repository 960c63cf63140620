"""Runs the leader's jobs on one rank's slots."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mooncake_conn.client import Outcome
from mooncake_conn.errors import FaultLog, MissReason

from ..common.copier import Copier
from ..common.jobs import Job
from .kv_pools import page_ids


class Slots(NamedTuple):
    """Where one group's last pages up to `end` are on this rank."""

    tokens: torch.Tensor
    end: int


class Copy(Future[bool]):
    """A job under way. SGLang frees its slots once it is done, so cancelling only hurries it."""

    def __init__(self, job: Job, copier: Copier) -> None:
        super().__init__()
        self.job = job
        self.outcome = Outcome()
        self.is_wanted = True
        self._copier = copier

    def cancel(self) -> bool:
        self.is_wanted = False
        if not self.done():
            self._copier.cancel([self.job.id])
        return False

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.set_result(outcome.reason is None)


class _Unplaced(NamedTuple):
    """A job whose slots are on their way from the device."""

    copy: Copy
    slots: Mapping[int, Slots]
    have_arrived: Any  # An event.
    run: Callable[[Job], None]


class Copies:
    def __init__(self, copier: Copier, page_size: int, forward_stream: Any) -> None:
        """`forward_stream` is the CUDA stream that runs the model, or None on a CPU."""
        self._copier = copier
        self._page_size = page_size
        self._forward_stream = forward_stream
        self._unplaced: deque[_Unplaced] = deque()
        self._running: dict[int, Copy] = {}
        self._faults = FaultLog()

    def load(self, job: Job, slots: Mapping[int, Slots]) -> Copy:
        return self._start(job, slots, self._copier.load)

    def save(self, job: Job, slots: Mapping[int, Slots]) -> Copy:
        return self._start(job, slots, lambda placed: self._copier.save([placed]))

    def poll(self) -> None:
        while self._unplaced and self._unplaced[0].have_arrived.query():
            self._run(self._unplaced.popleft())
        if self._running:
            for job_id, outcome in self._copier.take_results():
                if job_id in self._running:
                    self._running.pop(job_id).end(outcome)

    def drain(self) -> None:
        for each in self._unplaced:
            each.have_arrived.synchronize()
        self.poll()
        self._copier.drain()
        self.poll()

    def close(self) -> None:
        self.drain()
        self._copier.close()

    def _start(self, job: Job, slots: Mapping[int, Slots], run: Callable[[Job], None]) -> Copy:
        """Reading the slots at once would wait for the forward pass, and so stall overlap scheduling."""
        copy = Copy(job, self._copier)
        with self._failing(copy):
            on_host = {key: Slots(each.tokens.to("cpu", non_blocking=True), each.end) for key, each in slots.items()}
            have_arrived = torch.get_device_module(next(iter(slots.values())).tokens.device).Event()
            have_arrived.record()
            self._unplaced.append(_Unplaced(copy, on_host, have_arrived, run))
        self.poll()
        return copy

    def _run(self, unplaced: _Unplaced) -> None:
        copy = unplaced.copy
        if not copy.is_wanted:
            copy.end(Outcome(reason=MissReason.CANCELLED))
            return
        with self._failing(copy):
            placed = self._place(copy.job, unplaced.slots)
            # The forward pass under way may still write these slots, or read those that were freed just now.
            with torch.cuda.stream(self._forward_stream):
                unplaced.run(placed)
            self._running[placed.id] = copy

    @contextlib.contextmanager
    def _failing(self, copy: Copy) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._faults.warn("start", f"A copy could not start, and counts as a miss: {error!r}. Please report this.")
            copy.end(Outcome(reason=MissReason.ERROR))

    def _place(self, job: Job, slots: Mapping[int, Slots]) -> Job:
        """Turn the blocks' places in the chain into this rank's pages."""
        pages = {}
        for group_id, (tokens, end) in slots.items():
            ids = page_ids(tokens, self._page_size)
            pages[group_id] = dict(zip(range(end - len(ids), end), ids, strict=True))
        transfers = [
            each._replace(block_ids=[pages[each.group_id][place] for place in each.block_ids]) for each in job.transfers
        ]
        return replace(job, transfers=transfers)
