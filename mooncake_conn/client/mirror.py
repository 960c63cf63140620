"""Repeats the leader's bookkeeping on a host that it cannot see, and tells it what that host holds.

Each pool has its own clock, and learns from the requests that it hears of. The host's first rank does for each request
what the leader does in its own table. The other ranks there must then give their blocks the same ticks.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..pool.eviction import history
from ..pool.eviction.chain import Chain, Demand
from ..pool.eviction.policy import Priorities, with_request
from ..pool.index.prefix_index import PrefixIndex
from ..pool.index.table import Field, Keys, hash_keys
from ..pool.slots.allocator import Slots
from ..pool.store import Store
from .layout import ModelLayout
from .prefix import Prefix
from .tenancy import DEFAULT_TENANCY, Tenancy


class Action(enum.Enum):
    ADMIT = enum.auto()
    ADVANCE = enum.auto()
    PROBE_FULL = enum.auto()  # Only the groups with full attention, whose gaps end every hit that reaches them.
    PROBE_ALL = enum.auto()
    TOUCH_AGAIN = enum.auto()
    UNPIN = enum.auto()
    END_HANDOFF = enum.auto()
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


class ProbeAnswer(NamedTuple):
    prefix_id: int
    kind: Action
    host: int
    end: int  # Of the longest hit that the host has all its parts of.


def probe(store: Store, prefix: Prefix, kind: Action, limit: int) -> int:
    index = prefix.index
    if kind == Action.PROBE_FULL:
        full = [number for number, group in enumerate(index.groups) if group.window is None]
        if not full:
            return limit
        index = PrefixIndex([index.groups[number] for number in full], [index.layouts[number] for number in full])
    return store.longest_hit(index, prefix.keys, 0, limit)


class Mirror:
    """Every rank of such a host has one, and only the first one's follows the leader."""

    def __init__(self, store: Store, model: bytes, layout: ModelLayout, host: int, engine_id: bytes) -> None:
        """`layout` has the host's parts."""
        self._store = store
        self._model = model
        self._layout = layout
        self._host = host
        self._engine_id = engine_id
        self._prefixes: dict[int, Prefix] = {}

    def follow(self, updates: Iterable[PrefixUpdate]) -> list[ProbeAnswer]:
        answers = []
        for update in updates:
            if update.action == Action.FORGET:
                self._prefixes.pop(update.prefix_id, None)
                continue
            if update.prefix_id not in self._prefixes:
                chain = Chain(self._model, *update.tenancy)
                self._prefixes[update.prefix_id] = Prefix(chain, update.namespace, self._layout)
            prefix = self._prefixes[update.prefix_id]
            prefix.extend(update.hashes)
            prefix.num_open_saves = update.num_open_saves
            if update.action in (Action.PROBE_FULL, Action.PROBE_ALL):
                end = probe(self._store, prefix, update.action, update.end)
                answers.append(ProbeAnswer(update.prefix_id, update.action, self._host, end))
                continue
            with self._store.attempt() as slots:
                if slots:
                    self._apply(update, prefix, slots)
        return answers

    def translate(self, prefix_id: int, priorities: Priorities) -> Priorities:
        """Return the leader's priorities in this host's ticks.

        Call this after the forward pass has ended. The first rank has taken part in that, so it has seen the step.
        """
        with self._store.attempt() as slots:
            if slots:
                clock = slots.table.header[Field.CLOCK]
                notes = [history.read(slots.table.rows, key, clock) for key in self._note_keys(prefix_id)]
                request, tick = (clock - runs[0].age if runs else clock for runs in notes)
                return priorities._replace(
                    tick=tick, values=[with_request(each, request) for each in priorities.values]
                )
        return priorities

    def _apply(self, update: PrefixUpdate, prefix: Prefix, slots: Slots) -> None:
        match update.action:
            case Action.ADMIT:
                prefix.admit(slots, update.end, update.prompt_end, update.demand)
            case Action.ADVANCE:
                prefix.advance(slots, update.end, update.prompt_end)
                for key, tick in zip(self._note_keys(update.prefix_id), prefix.ticks, strict=True):
                    history.write(slots.table.rows, key, bytes([history.NOTE]), tick)
            case Action.TOUCH_AGAIN:
                prefix.touch_again(slots.table)
            case Action.UNPIN:
                prefix.is_prefilled = True
                prefix.unpin_if_done(slots.policy)
            case Action.END_HANDOFF:
                prefix.unpin_prefill(slots.policy)

    def _note_keys(self, prefix_id: int) -> list[Keys]:
        """The history maps keys to ticks for all processes, so it takes a request's two ticks to the other ranks."""
        return [hash_keys([b"%b %d %b" % (self._engine_id, prefix_id, name)]) for name in (b"request", b"tick")]
