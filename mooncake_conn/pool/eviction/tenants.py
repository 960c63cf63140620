"""The tenants that have had the most hits of late. Only they have a share of their own."""

import time

import numpy as np
from numpy.typing import NDArray

MAX_TENANTS = 32
RECENT_MINUTES = 60
HIT_POINTS = 16
MAX_SCORE = 128
CROWD_POINTS = 3
MAX_CROWD = 200
TENANTS = np.dtype(
    [("owners", "<u4", MAX_TENANTS), ("minutes", "<u2", MAX_TENANTS), ("scores", "u1", MAX_TENANTS), ("crowd", "u1", 1)]
)


class RecentTenants:
    """The list has room for all of a company's teams, but not for all users if each has a salt.

    Once it is full, a place is kept by hitting more often than the tenants without one. Those take points from all, as
    in Misra and Gries's count of frequent items. So a session that has ended soon gives its share up.
    """

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        listed = memory.view(TENANTS)[0]
        self._owners: NDArray[np.uint32] = listed["owners"]
        self._minutes: NDArray[np.uint16] = listed["minutes"]  # The low bits of the time of each one's last hit.
        self._scores: NDArray[np.uint8] = listed["scores"]
        self._crowd: NDArray[np.uint8] = listed["crowd"]  # Rises with the hits that no share covers.

    def note_hit(self, owner: int, pool_share: float, *, is_regular: bool) -> None:
        """The request takes `pool_share` of the pool. It is regular if its prompt has returned before."""
        are_recent = self._are_recent()
        scores = np.minimum(self._scores, MAX_SCORE) * are_recent
        is_full = bool(are_recent.all())
        crowd = min(self._crowd.item(), MAX_CROWD) * is_full
        # In a crowd, keeping the starts of sessions that outgrow their shares would keep others from staying whole.
        is_too_large = is_full and pool_share * (1 + np.count_nonzero(scores > HIT_POINTS) + crowd) > 1
        owners = self._owners.tolist()
        if owner in owners:
            place = owners.index(owner)
            score = scores.item(place) // 2 if is_too_large else scores.item(place) + HIT_POINTS
            self._crowd[0] = crowd + CROWD_POINTS if is_too_large else max(crowd - 1, 0)
        elif is_full and not is_regular:
            return  # Retries and short chats, under new salts, cost the others nothing.
        else:
            if is_full:
                self._crowd[0] = crowd + CROWD_POINTS
                self._scores[:] = np.maximum(scores, 1) - 1
            place = int((scores + are_recent).argmin())
            score = HIT_POINTS
            if scores.item(place) > HIT_POINTS or is_too_large:
                return
        self._owners[place] = owner
        self._scores[place] = min(score, MAX_SCORE)
        self._minutes[place] = _minute()

    def with_shares(self) -> NDArray[np.uint32]:
        """In a full list one hit earns no share, since most such tenants never come back."""
        are_recent = self._are_recent()
        return self._owners[self._scores > HIT_POINTS if are_recent.all() else are_recent]

    def forget(self) -> None:
        self._memory[:] = 0

    def _are_recent(self) -> NDArray[np.bool_]:
        ages = (_minute() - self._minutes).view(np.int16)
        return np.asarray((abs(ages) <= RECENT_MINUTES) & (self._owners != 0))


def _minute() -> np.uint16:
    return np.uint16(int(time.time()) // 60 % (1 << 16))
