"""Counters that one side adds to and another collects."""

import threading

CounterKey = tuple[str, str | None]  # A counter's name, and the value of its label if it has one.


class Counters:
    """Increases since they were last taken. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._increases: dict[CounterKey, float] = {}

    def __bool__(self) -> bool:
        return bool(self._increases)

    def add(self, name: str, amount: float, label: str | None = None) -> None:
        if amount:
            with self._lock:
                self._increases[name, label] = self._increases.get((name, label), 0) + amount

    def take(self) -> dict[CounterKey, float]:
        with self._lock:
            increases = self._increases
            self._increases = {}
        return increases
