"""Limits how many fetches copy at once. The others wait for their turn, but a miss is answered without one."""

import contextlib
import threading

from ..blocks import Name

MAX_LONG_FETCHES = 8  # This bounds the buffers of loads, and lets the first hits of a burst end in time.


class FetchLimiter:
    """What a method takes stays taken until `held` is closed."""

    def __init__(self) -> None:
        self._permits = threading.Semaphore(MAX_LONG_FETCHES)
        self._leaders: dict[Name, threading.Event] = {}

    def take(self, timeout: float, held: contextlib.ExitStack) -> bool:
        """Wait for a turn, and return whether one came in time."""
        is_taken = self._permits.acquire(timeout=timeout)
        if is_taken:
            held.callback(self._permits.release)
        return is_taken

    def lead(self, name: Name, held: contextlib.ExitStack) -> threading.Event | None:
        """Become the fetch that copies a hit from this block on. If another is, return the event of its end."""
        has_ended = threading.Event()
        leader = self._leaders.setdefault(name, has_ended)
        if leader is not has_ended:
            return leader
        held.callback(has_ended.set)
        held.callback(self._leaders.pop, name)
        return None
