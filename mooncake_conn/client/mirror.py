"""Tells eviction of an engine's requests, on a host that its leader cannot see.

Each pool has its own clock, and learns from the requests that it hears of. So a rank there repeats for its own parts
what the leader does in its table, and gives the blocks that it saves its own priorities.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..identity import part_digest
from ..pool.eviction.chain import Chain, Demand
from ..pool.eviction.policy import positions_of
from ..pool.slots.allocator import Slots
from ..pool.store import Store
from .layout import ModelLayout, Transfer
from .prefix import Prefix
from .tenancy import DEFAULT_TENANCY, Tenancy


class Action(enum.Enum):
    ADMIT = enum.auto()
    ADVANCE = enum.auto()
    RETAIN = enum.auto()
    UNPIN = enum.auto()
    FORGET = enum.auto()


class PrefixUpdate(NamedTuple):
    prefix_id: int
    action: Action
    namespace: bytes = b""
    tenancy: Tenancy = DEFAULT_TENANCY
    hashes: Sequence[bytes] = ()  # Those that it has gained.
    num_open_saves: int = 0
    end: int = 0
    prompt_end: int = 0
    demand: Demand | None = None


class Mirror:
    def __init__(self, store: Store, namespace: bytes, layout: ModelLayout) -> None:
        """`layout` has the parts that this rank saves."""
        self._store = store
        self._layout = layout
        # The ranks of one host must not take each other's requests for returns.
        self._history_name = part_digest(namespace, [[each.id, each.own_parts] for each in layout.groups])
        self._prefixes: dict[int, Prefix] = {}

    def follow(self, updates: Iterable[PrefixUpdate]) -> None:
        for update in updates:
            if update.action == Action.FORGET:
                self._prefixes.pop(update.prefix_id, None)
                continue
            if update.prefix_id not in self._prefixes:
                chain = Chain(self._history_name, *update.tenancy)
                self._prefixes[update.prefix_id] = Prefix(chain, update.namespace, self._layout)
            prefix = self._prefixes[update.prefix_id]
            prefix.extend(update.hashes)
            prefix.num_open_saves = update.num_open_saves
            with self._store.attempt() as slots:
                if slots:
                    _apply(update, prefix, slots)

    def with_own_priorities(self, prefix_id: int, transfers: Sequence[Transfer]) -> list[Transfer]:
        """Return none for a request under an identity that the engine no longer has."""
        prefix = self._prefixes.get(prefix_id)
        return [
            each._replace(priorities=prefix.priorities(positions_of(np.array(each.priorities.values)).tolist()))
            for each in transfers
            if prefix is not None and each.priorities
        ]


def _apply(update: PrefixUpdate, prefix: Prefix, slots: Slots) -> None:
    match update.action:
        case Action.ADMIT:
            prefix.admit(slots, update.end, update.prompt_end, update.demand)
        case Action.ADVANCE:
            prefix.advance(slots, update.end, update.prompt_end)
        case Action.RETAIN:
            prefix.touch_again(slots.table)
        case Action.UNPIN:
            prefix.is_prefilled = True
            prefix.unpin_if_done(slots.policy)
