"""Sends a request that has lost its load's blocks, by a failure or a reset, back to vLLM's ordinary queue.

vLLM would keep its reservation, and its place before the requests that hold blocks. If it then does not fit, those are
never looked at again, and the engine stalls.
"""

from typing import Any

from .. import compat


class Requeues:
    def __init__(self) -> None:
        self.scheduler: Any = None
        self._request_ids: set[str] = set()

    def add(self, request: Any) -> None:
        if not request.is_finished():
            self._request_ids.add(request.request_id)

    def defers(self, request: Any) -> bool:
        """Return whether to defer this lookup. vLLM queues a deferred request that has no blocks as a new one."""
        if request.request_id not in self._request_ids:
            return False
        self.forget(request)
        compat.drop_reservation(self.scheduler, request)
        return True

    def forget(self, request: Any) -> None:
        self._request_ids.discard(request.request_id)
