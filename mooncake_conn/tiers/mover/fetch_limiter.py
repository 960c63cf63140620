"""Which of a mover's fetches may do long work. A miss needs no turn, so it never waits for another request's hit."""

import contextlib
import threading

from ..blocks import Name

NUM_TURNS = 8  # This bounds the buffers of loads, and lets the first hits of a burst end in time.


class Turns:
    """What a method takes stays taken until `held` is closed."""

    def __init__(self) -> None:
        self._turns = threading.Semaphore(NUM_TURNS)
        self._leaders: dict[Name, threading.Event] = {}

    def take(self, timeout: float, held: contextlib.ExitStack) -> bool:
        """Wait for a turn, and return whether one came in time."""
        is_taken = self._turns.acquire(timeout=timeout)
        if is_taken:
            held.callback(self._turns.release)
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
