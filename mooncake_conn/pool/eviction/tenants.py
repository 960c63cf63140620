"""The tenants that have had the most hits of late. Only they have a share of their own."""

import time

import numpy as np
from numpy.typing import NDArray

MAX_TENANTS = 32
RECENT_MINUTES = 60
MAX_SCORE = 32
# A full list stands for more tenants than it can name, as when each user has a salt. Their shares are then smaller, and
# a hit or two do not earn one, since most users never come back.
CROWD = 256
MIN_SCORE_IN_A_CROWD = 8
TENANTS = np.dtype([("owners", "<u4", MAX_TENANTS), ("minutes", "<u2", MAX_TENANTS), ("scores", "u1", MAX_TENANTS)])


class RecentTenants:
    """Misra and Gries's count of frequent items. A tenant that finds the list full takes a point from all on it."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        listed = memory.view(TENANTS)[0]
        self._owners: NDArray[np.uint32] = listed["owners"]
        self._minutes: NDArray[np.uint16] = listed["minutes"]  # The low bits of the time of each one's last hit.
        self._scores: NDArray[np.uint8] = listed["scores"]

    def note_hit(self, owner: int) -> None:
        owners = self._owners.tolist()
        if owner in owners:
            place = owners.index(owner)
            self._scores[place] = min(self._scores.item(place) + 1, MAX_SCORE)
        else:
            scores = np.minimum(self._scores, MAX_SCORE) * self._are_recent()
            place = int(scores.argmin())
            if scores[place]:
                self._scores[:] = scores - 1
                return
            self._owners[place] = owner
            self._scores[place] = 1
        self._minutes[place] = _minute()

    def with_shares(self) -> tuple[NDArray[np.uint32], int]:
        """Return those that have a share, in order, and into how many shares the pool is cut at least."""
        are_recent = self._are_recent()
        if are_recent.all():
            return np.sort(self._owners[self._scores >= MIN_SCORE_IN_A_CROWD]), CROWD
        return np.sort(self._owners[are_recent]), 2

    def forget(self) -> None:
        self._memory[:] = 0

    def _are_recent(self) -> NDArray[np.bool_]:
        ages = (_minute() - self._minutes).view(np.int16)
        return np.asarray((abs(ages) <= RECENT_MINUTES) & (self._owners != 0))


def _minute() -> np.uint16:
    return np.uint16(int(time.time()) // 60 % (1 << 16))
