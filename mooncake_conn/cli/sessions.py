"""The sessions of a trace: each turn's whole prompt, and the order in which several users would send them."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MIN_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 600.0  # A user who leaves for the night would otherwise count as one who is there.
FIRST_PAUSE_SECONDS = 10.0  # Before a user's next session.
STAGGER_SECONDS = 3.0


class Turn(NamedTuple):
    session: str
    seconds: float | None = None  # When it was sent, on its session's clock.
    delay_seconds: float | None = None  # Or how long after the turn before it.


@dataclass
class Context:
    """What a session has sent and received so far, in a trace whose rows have only each turn's new tokens."""

    name: str
    block_size: int
    ids: list[str] = field(default_factory=list)
    num_tokens: int = 0

    def extend(self, new_ids: list[str], num_new_tokens: int) -> list[str]:
        """Return the full blocks of the turn's whole prompt."""
        if self.num_tokens == len(self.ids) * self.block_size:
            self.ids = self.ids + new_ids
        self.num_tokens += num_new_tokens
        # After an answer or a part of a block, the trace's ids no longer line up with the prompt's blocks.
        missing = range(len(self.ids), self.num_tokens // self.block_size)
        self.ids = self.ids + [f"{self.name} {position}" for position in missing]
        return self.ids


def has_whole_prompts(rows: Iterable[object]) -> bool:
    """Sessions' rows have either whole prompts or each turn's new tokens. Only the first kind repeats a first id."""
    first_ids: dict[str, object] = {}
    for row in rows:
        match row:
            case {"session_id": session, "hash_ids": [first, *_]} if session is not None:
                if first_ids.get(str(session)) == first:
                    return True
                first_ids[str(session)] = first
    return False


def overlap(turns: Sequence[Turn], num_users: int) -> list[int]:
    """Return the order of the requests if each user runs one session after another, at its recorded pace."""
    sessions: dict[str, list[int]] = {}
    for index, turn in enumerate(turns):
        sessions.setdefault(turn.session, []).append(index)
    waiting = iter(sessions.values())
    due = [(STAGGER_SECONDS * user, user, session, 0) for user, session in zip(range(num_users), waiting, strict=False)]
    order = []
    while due:
        now, user, session, number = heapq.heappop(due)
        order.append(session[number])
        if number + 1 < len(session):
            pause = _pause(turns[session[number]], turns[session[number + 1]])
            heapq.heappush(due, (now + pause, user, session, number + 1))
        elif following := next(waiting, None):
            heapq.heappush(due, (now + FIRST_PAUSE_SECONDS, user, following, 0))
    return order


def _pause(turn: Turn, following: Turn) -> float:
    seconds = following.delay_seconds
    if seconds is None and turn.seconds is not None and following.seconds is not None:
        seconds = following.seconds - turn.seconds
    return min(max(seconds or 0, MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)
