"""The requests that wait for other engines. Of those that wait for the same blocks, one polls and the others sleep."""

from mooncake_conn.client import PrefillLock

from .request_state import RequestState


class Waiters:
    def __init__(self) -> None:
        self.sleeping: set[str] = set()  # The ids of the requests that do not poll.
        self._awaited: dict[RequestState, bytes | None] = {}
        self._groups: dict[bytes | None, dict[RequestState, PrefillLock]] = {}  # The first of each polls.

    def __len__(self) -> int:
        return len(self._awaited)

    def add(self, state: RequestState, lock: PrefillLock) -> None:
        self._awaited[state] = lock.awaited
        group = self._groups.setdefault(lock.awaited, {})
        if group:
            self.sleeping.add(state.request.request_id)
        group[state] = lock

    def is_waiting(self, state: RequestState) -> bool:
        return state in self._awaited and self._poll(self._awaited[state])

    def poll(self) -> bool:
        """Return whether all go on waiting. The others are to be looked up again."""
        results = [self._poll(awaited) for awaited in list(self._groups)]
        return all(results)

    def remove(self, state: RequestState) -> None:
        if state.request.request_id in self.sleeping:
            self.sleeping.remove(state.request.request_id)
            del self._groups[self._awaited.pop(state)][state]
        elif state in self._awaited:
            self._wake(self._awaited[state])

    def wake_all(self) -> None:
        for awaited in list(self._groups):
            self._wake(awaited)

    def _poll(self, awaited: bytes | None) -> bool:
        polling = next(iter(self._groups[awaited].values()))
        # If it has gone on to wait for more, the others may not share that.
        if polling.is_waiting() and polling.awaited == awaited:
            return True
        self._wake(awaited)
        return False

    def _wake(self, awaited: bytes | None) -> None:
        group = self._groups.pop(awaited)
        polling, *others = group.values()
        for lock in others:
            lock.catch_up(polling)
        for state in group:
            del self._awaited[state]
            self.sleeping.discard(state.request.request_id)
