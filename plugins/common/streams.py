"""A device's side streams. These are all the calls of the staged copies that differ between a GPU and a CPU."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch


class Event(Protocol):
    def synchronize(self) -> None: ...


class CopyStream(Protocol):
    def pinned(self, num_bytes: int) -> torch.Tensor:
        """Allocate host memory that the device can copy to and from by itself."""

    def bind_thread(self) -> None:
        """Prepare the calling thread for using this stream."""

    def mark(self) -> Event:
        """Return an event that completes with all the work given to the caller's current stream so far."""

    def run(self, after: Event, work: Callable[[], None]) -> Event:
        """Queue torch calls behind an event and the stream's earlier work, and return the event of their end."""


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Our kernels take microseconds. At the usual priority each would wait for one of the model's to end.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]

    def pinned(self, num_bytes: int) -> torch.Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)  # Or its first call would make a context on GPU 0.

    def mark(self) -> Event:
        return self._record(torch.cuda.current_stream(self._device))

    def run(self, after: Event, work: Callable[[], None]) -> Event:
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(after)  # type: ignore[arg-type]
            work()
            return self._record(self._stream)

    @staticmethod
    def _record(stream: torch.cuda.Stream) -> Event:
        # Blocking, so that a thread that waits for it sleeps instead of spinning.
        event: Event = stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]
        return event


class ThreadEvent(NamedTuple):
    future: Future[None] | None = None

    def synchronize(self) -> None:
        if self.future:
            self.future.result()


class ThreadStream:
    """A side stream played by a thread, so that the self-test and the tests can run staged copies on CPU tensors."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "mooncake-conn-stream")

    def pinned(self, num_bytes: int) -> torch.Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu")

    def bind_thread(self) -> None:
        pass

    def mark(self) -> Event:
        return ThreadEvent()  # On a CPU the caller's work is never behind.

    def run(self, after: Event, work: Callable[[], None]) -> Event:
        def run_after() -> None:
            after.synchronize()
            work()

        return ThreadEvent(self._thread.submit(run_after))
