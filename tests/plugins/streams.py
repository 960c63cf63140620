"""A GPU's side stream that runs late, so that the staged copies can be tested on CPU tensors. Needs torch alone."""

import random
import threading
import time

from mooncake_conn_plugins.common.staging import StagedCopier
from mooncake_conn_plugins.common.streams import ThreadEvent, ThreadStream


class Completion(ThreadEvent):
    def synchronize(self):
        assert threading.current_thread() is not threading.main_thread(), "The engine's thread waited for the device."
        super().synchronize()


class SlowStream(ThreadStream):
    """Runs its work in order, after a random delay, and only while `may_run()`. So streams overtake each other."""

    def __init__(self, may_run, max_delay):
        super().__init__()
        self._may_run = may_run
        self._max_delay = max_delay

    def pinned(self, num_bytes):
        return super().pinned(num_bytes).fill_(77)

    def run(self, after, work):
        assert threading.current_thread() is not threading.main_thread(), "The engine's thread launched a copy."
        return Completion(super().run(after, lambda: self._run_late(work)).future)

    def _run_late(self, work):
        while not self._may_run():
            time.sleep(0.001)
        time.sleep(random.random() * self._max_delay)
        work()


class Gate(threading.Event):
    """Open at first. It lists the copiers that it holds, so that a test can drain one of them."""

    def __init__(self):
        super().__init__()
        self.copiers = []
        self.set()


class GatedCopier(StagedCopier):
    """Its streams stand still while `gate` is clear. A real device ends what it has begun, so a full drain passes."""

    def __init__(self, client, layouts, stage=0, *, gate, blocks_per_buffer=3, max_delay=0.002):
        gate.copiers.append(self)
        self._is_draining = False
        block_bytes = max(layout.block_bytes for layout in layouts.values())
        buffer_bytes = (blocks_per_buffer * block_bytes + block_bytes // 2) // 8 * 8  # With room for their rows.

        def make_stream():
            return SlowStream(lambda: gate.is_set() or self._is_draining, max_delay)

        super().__init__(client, layouts, stage, make_stream=make_stream, buffer_bytes=buffer_bytes)

    def drain(self, timeout=None):
        self._is_draining = timeout is None
        super().drain(timeout)
        self._is_draining = False

    def close(self):
        self._is_draining = True
        super().close()
