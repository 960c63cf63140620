"""A GPU's side stream, played by a thread, so that the staged copies run on CPU tensors. Needs torch alone."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch


class Completion:
    def __init__(self, future=None):
        self.future = future

    def synchronize(self):
        assert threading.current_thread() is not threading.main_thread(), "The engine's thread waited for the device."
        if self.future:
            self.future.result()


class SlowStream:
    """Runs its work in order, some time later, and only while `gate` is set."""

    def __init__(self, gate, max_delay=0.002):
        self._gate, self._max_delay, self._random = gate, max_delay, random.Random(0)
        self._stream = ThreadPoolExecutor(1)

    def pinned(self, count, dtype):
        return torch.full((count,), 77, dtype=dtype)

    def bind_thread(self):
        pass

    def mark(self):
        return Completion()  # On a CPU the compute stream is never behind.

    def run(self, after, work):
        return Completion(self._stream.submit(self._run_late, after, work))

    def _run_late(self, after, work):
        self._gate.wait()
        time.sleep(self._random.random() * self._max_delay)
        after.synchronize()
        work()
