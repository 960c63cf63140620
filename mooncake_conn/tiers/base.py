"""What a tier is, and how one is found by the scheme of its URL."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import ClassVar

from ..errors import SettingError, printable
from ..identity import Fixes
from ..settings import TierUrl, suggest

ENTRY_POINT_GROUP = "mooncake_conn.tiers"
TOO_SLOW = "it does not answer in time. If it is only slow, raise `timeout` in its URL"

Buffer = bytes | bytearray | memoryview


class TierError(OSError):
    """A tier cannot do what was asked. The message names the cause and the fix, and holds no secret."""


class RefusedError(TierError):
    """A peer answers, but cannot share with this engine."""


@dataclass
class Context:
    """What a tier may know of the engine."""

    group: int | None = None  # The `group` setting.
    facts: Mapping[str, object] | None = None  # The engine's identity, which can change. None without an engine.
    may_create: bool = True  # False for the command, which must leave no new store behind a mistyped URL.
    fixes: Fixes = field(default_factory=dict)  # For messages: which of the engine's options changes each fact.


@dataclass(frozen=True)
class Batching:
    """How the mover should size and overlap its calls to a tier. These hints change only the speed."""

    load_bytes: int = 8 << 20  # About how much one `load` asks for.
    num_loads_ahead: int = 4  # The calls to `load` that one request keeps under way.
    num_writers: int = 1  # The threads that call `save`. One is enough for a client with threads of its own.
    min_load_into_bytes: int | None = None  # Blocks of this size or more are read with `load_into`. None for never.


class Tier(ABC):
    """Keeps opaque blocks by key. A key is hex digits and one dot, and always names the same content.

    Methods are called from several threads at once. They report a fault by raising, and should give up after about
    `url.timeout` seconds. A tier may lose or damage any block: every one is verified on its way into the pool.
    """

    options: ClassVar[Sequence[str]] = ()
    """The options that a URL may have, besides `timeout`."""

    is_writable: ClassVar[bool] = True
    """If not, `save`, `remove` and `clear` are never called."""

    is_swept: ClassVar[bool] = False
    """Whether `list_headers` is cheap enough for movers to delete the expired blocks now and then."""

    batching: Batching = Batching()
    """A tier may set its own, in its class or in `__init__`."""

    def __init__(self, url: TierUrl, context: Context) -> None:
        """Raise ValueError for a wrong URL. This also runs in the engine, so it must not wait or start anything."""
        self.url = url
        self.context = context

    @abstractmethod
    def connect(self) -> None:
        """Get ready, and raise unless the store answers. Called before first use, and again after each fault."""

    @abstractmethod
    def contains(self, keys: Sequence[str]) -> Sequence[bool]:
        """Say which blocks are there. A tier that evicts should count this as a use."""

    @abstractmethod
    def load(self, keys: Sequence[str]) -> Sequence[Buffer | None]:
        """Return each block, or None for a missing one. The caller keeps the buffers, so do not reuse them."""

    def load_into(self, key: str, offset: int, destinations: Sequence[memoryview]) -> int:
        """Fill the destinations in order with a block's bytes from `offset` on, and return how many were read.

        This reads straight into the pool, and is called only if `batching.min_load_into_bytes` is set. After an error
        or a short read the mover calls `load` instead.
        """
        raise TierError("this tier cannot load blocks in place")

    def save(self, blocks: Mapping[str, memoryview]) -> None:
        """Store blocks, each whole or not at all. The views are valid only during the call."""
        raise TierError("this tier cannot be written")

    def remove(self, keys: Sequence[str]) -> None:
        """Delete blocks that are damaged, expired or erased. Some may be gone already."""
        raise TierError("this tier cannot delete blocks")

    def list_headers(self, num_bytes: int) -> Iterator[tuple[str, Buffer]]:
        """Yield each block's key and its first bytes, while blocks are being removed. Erasing a tenant needs this."""
        raise TierError("this tier cannot list its blocks, so one tenant's cannot be found. Clear it whole")

    def clear(self, prefix: str) -> int:
        """Delete the blocks whose keys start with `prefix`, and nothing else. Return how many."""
        raise TierError("this tier cannot be cleared")


def find_kind(scheme: str) -> type[Tier]:
    """Return the class for a scheme. Raise ValueError or ImportError unless it is installed."""
    kinds = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if scheme not in kinds:
        hint = suggest(scheme, sorted(kinds)) if kinds else "install mooncake-conn with pip"
        raise ValueError(f"no installed tier has that scheme; {hint}")
    kind: type[Tier] = kinds[scheme].load()
    return kind


def make_tier(url: TierUrl, context: Context) -> Tier:
    """Return a tier that is not connected yet. Raise SettingError for a URL that can never work on this host."""
    try:
        kind = find_kind(url.scheme)
        for name in url.options:
            if name not in kind.options:
                raise ValueError(f"it has no option {name!r}; {suggest(name, [*kind.options, 'timeout'])}")
        return kind(url, context)
    except (ValueError, ImportError) as error:
        cause = printable(error, 500)
        raise SettingError(as_sentence(f"The mooncake-conn tier {url.label} cannot be used: {cause}")) from None


def require_extra(extra: str, *modules: str) -> None:
    """Check for a client library without importing it, since some start threads or catch signals."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"{module} is not installed; in mooncake-conn's folder, run `pip install '.[{extra}]'`")


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, OSError | SettingError) else f"{type(error).__name__}: {error}"
    return printable(text.strip().rstrip("."), 1200)


def as_sentence(text: str) -> str:
    return text if text.endswith("?") else f"{text}."
