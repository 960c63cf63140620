"""Holds back Python's signal handlers while the pool's files are open.

A handler can raise between any two steps, even between opening a file and storing its descriptor, and no `finally` is
safe from that. The slots that were locked would stay locked for as long as the process lives.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)  # Ctrl-C, a shutdown and a timeout.
_main = SimpleNamespace(is_deferring=False)
_sigaction = ctypes.PyDLL(None).sigaction


class _Deferral:
    """Stands in for one signal's handler."""

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        self._number = number
        self._handler = handler
        self._has_arrived = False
        # `signal.signal` drops a handler or a flag that C code has set, so we put those back.
        self._action = ctypes.create_string_buffer(256)
        _sigaction(number, None, self._action)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _main.is_deferring:
            self._has_arrived = True
        else:
            self._handler(number, frame)

    def end(self) -> None:
        signal.signal(self._number, self._handler)
        _sigaction(self._number, self._action, None)
        if self._has_arrived:
            self._handler(self._number, None)


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run the handlers of signals that arrive in this block at its end. Only the main thread runs any."""
    if _main.is_deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as deferrals:
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                deferral = _Deferral(number, handler)
                deferrals.callback(deferral.end)
                signal.signal(number, deferral)
        # While this is off, the stand-ins pass signals on. So one that an exception leaves in place does no harm.
        _main.is_deferring = True
        try:
            yield
        finally:
            _main.is_deferring = False


os.register_at_fork(after_in_child=lambda: setattr(_main, "is_deferring", False))
