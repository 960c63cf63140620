"""The settings, read as people type them."""

import difflib
import grp
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote

from .errors import SettingError, printable

MIN_CAPACITY_BYTES = 64 << 10
MAX_CAPACITY_BYTES = 1 << 50
MAX_TTL_SECONDS = 3650 * 86_400
MAX_TIERS = 64
DEFAULT_TIMEOUT_SECONDS = 2.0
DEFAULT_PEER_PORT = 7600
VARIABLES = {"pool": "MOONCAKE_CONN_POOL", "directory": "MOONCAKE_CONN_DIRECTORY"}

# No dots: they separate the fields of a segment's name, so that one pool's prefix is never another's.
POOL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")

_SIZE = re.compile(
    r"(?P<number>([1-9]\d{0,2}([,_]\d{3})+|\d+)(\.\d*)?(e\+?\d{1,2})?|\.\d+)\s*"
    r"(?:(?P<percent>%)|(?P<prefix>[kmgt])(?P<suffix>i?b?)|b|bytes?)?",
    re.ASCII,
)
_DURATION_PART = re.compile(
    r"(\d{1,12}(?:\.\d*)?|\.\d+) ?"
    r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?|$)[ ,]*",
    re.ASCII,
)
_UNIT_SECONDS = {"w": 7 * 86_400, "d": 86_400, "h": 3600, "m": 60, "s": 1, "": 1}
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)", re.I | re.A)
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]*|\*))(?::(?P<port>\d{1,5}))?", re.I | re.A)
_SECRET_NAME = re.compile(r"(secret|passw|token|key|credential|signature)(?!.*_(file|env|prefix)$)", re.I)
_TRUE = ("true", "yes", "on", "1", "y", "t")
_FALSE = ("false", "no", "off", "0", "n", "f")


@dataclass(frozen=True)
class Share:
    """A capacity given as a part of the memory that the pool's folder can hold."""

    fraction: float


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class TierUrl:
    """Where a tier is.

    A URL with credentials is refused, so `str()` is safe to log, and parses again.
    """

    text: str
    scheme: str = field(repr=False)
    host: str = field(repr=False)  # With the port, if there is one.
    path: str = field(repr=False)
    options: Mapping[str, str] = field(repr=False, compare=False)  # All but `timeout`.
    timeout: float = field(repr=False)  # The longest that a request waits for this tier, in seconds.

    def __str__(self) -> str:
        return self.text

    @property
    def label(self) -> str:
        """Return the tier's name for logs and metrics."""
        return printable(self.text.partition("?")[0])


def format_size(num_bytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if num_bytes >= 1 << power:
            return f"{round(num_bytes / (1 << power), 2):g} {unit}"
    return f"{num_bytes:g} B"


def parse_size(value: object, least: int = MIN_CAPACITY_BYTES) -> int | Share:
    """Read `8GiB`, `8 gb`, `512M`, `25%` or bytes.

    GB is decimal; GiB, and G as in Docker, are binary.
    """
    match = _SIZE.fullmatch(" ".join(str(value).lower().split())[:100])
    if match is None:
        raise ValueError("use a size such as 8GiB, 1.5GB, 512M or 25%")
    number = Decimal(re.sub("[,_]", "", match["number"]))
    if match["percent"]:
        if not 0 < number <= 100:
            raise ValueError("use a share above 0% and up to 100%")
        return Share(float(number) / 100)
    base = 1000 if match["suffix"] == "b" else 1024
    power = "kmgt".index(match["prefix"]) + 1 if match["prefix"] else 0
    num_bytes = int(number * base**power)
    if num_bytes < least:
        guess = f"{number * 100:.0f}%" if number < 1 else f"{number}GiB"
        hint = f"; did you mean {guess}?" if number and not match["prefix"] and number <= 4096 else ""
        raise ValueError(f"the least is {format_size(least)}{hint}")
    if num_bytes > MAX_CAPACITY_BYTES:
        raise ValueError(f"the most is {format_size(MAX_CAPACITY_BYTES)}")
    return num_bytes


def format_duration(seconds: int) -> str:
    """Return a text that `parse_ttl` reads."""
    unit = next(unit for unit in "dhms" if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def parse_ttl(value: object) -> int | None:
    """Read `1h`, `1h30m`, `2 days` or seconds. None stands for no limit."""
    text = " ".join(str(value.total_seconds() if isinstance(value, timedelta) else value).lower().split())[:100]
    if text in ("never", "none", "off"):
        return None
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or (len(parts) > 1 and not parts[-1][1]):
        raise ValueError("use a time such as 90s, 30m, 1h or 7d, or never")
    seconds = sum(Decimal(number) * _UNIT_SECONDS[unit[:1]] for number, unit in parts)
    if not 1 <= seconds <= MAX_TTL_SECONDS:
        raise ValueError(f"use a time from 1s to {format_duration(MAX_TTL_SECONDS)}, or never")
    return int(seconds)


def suggest(word: object, choices: Iterable[str]) -> str:
    """Name the valid choices, the nearest one first."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1, cutoff=0)[0]
    return f"the nearest valid choice is {nearest!r} (all: {', '.join(choices)})"


def _parse_boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(suggest(word, ["true", "false"]))
    return word in _TRUE


def _parse_policy(value: object) -> str:
    word = str(value).strip().lower()
    choices = ["warn", "error"]
    if word not in choices:
        raise ValueError(suggest(word, choices))
    return word


def _parse_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("use text that is not empty")
    return str(value).strip()


def _parse_pool_name(value: object) -> str:
    name = _parse_text(value)
    if not POOL_NAME.fullmatch(name):
        nearest = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:64] or "shared"
        raise ValueError(f"use up to 64 letters, digits, dashes and underscores, such as {nearest!r}")
    return name


def _parse_directory(value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ValueError("use the path of a folder on a tmpfs, such as /dev/shm/kv")
    path = os.path.expandvars(os.path.expanduser(path.strip()))  # No shell looks inside quoted JSON.
    if path.startswith("$"):
        raise ValueError("that variable is not set; use the path of a folder on a tmpfs")
    path = os.path.abspath(path)
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError("that is a file; use the path of a folder on a tmpfs")
    return path


def _parse_group(value: object) -> int:
    name = _parse_text(value)
    try:
        # A container often has a group's number but not its name.
        group_id = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"no such group; {suggest(name, _own_group_names())}") from None
    if os.geteuid() != 0 and group_id not in (os.getegid(), *os.getgroups()):
        raise ValueError(f"this user is not in that group; {suggest(name, _own_group_names())}")
    return group_id


def _own_group_names() -> list[str]:
    names = {group.gr_gid: group.gr_name for group in grp.getgrall()}
    own_ids = dict.fromkeys([os.getegid(), *os.getgroups()])
    return [names.get(group_id, str(group_id)) for group_id in own_ids]


def parse_address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text)
    host = (match["ipv6"] or match["name"]) if match else ""
    if not match or not host or not 0 < int(match["port"] or 1) <= 65535:
        raise ValueError(f"use a host and a port up to 65535, such as 10.0.0.5:{default_port} or [::1]:{default_port}")
    return Address("0.0.0.0" if host == "*" else host, int(match["port"] or default_port))


def _parse_listen(value: object) -> Address:
    text = re.sub("^(peer|tcp)://", "", _parse_text(value)).rstrip("/")
    if text.lstrip(":").isdecimal():
        raise ValueError(f"name the address too, such as 0.0.0.0:{text.lstrip(':')[:5]} for every interface")
    return parse_address(text, DEFAULT_PEER_PORT)


def parse_tier(value: object) -> TierUrl:
    """Read a URL, or a folder's path. No error repeats the text, which may hold a secret."""
    text = str(value).strip() if isinstance(value, str | os.PathLike | TierUrl) else ""
    if text.startswith(("/", "~")):
        text = f"file://{os.path.expanduser(text)}"
    match = _URL.fullmatch(text) if len(text) <= 4096 and text.isprintable() else None
    if not match:
        raise ValueError("use URLs such as file:///mnt/kv, s3://bucket/prefix, mooncake://master:50051 or peer://host")
    scheme = match["scheme"].lower()
    path = unquote(match["path"])
    if scheme == "file" and re.search(r"[,$&;#]|\s/|^/~", match["path"]):
        raise ValueError(
            "give several tiers as a list, options after a ?, and a path with no variables; if the folder's name "
            "really has one of , $ & ; # ~ in it, %-escape that"
        )
    pairs = [pair.partition("=") for pair in match["query"].split("&") if pair]
    options = {unquote(name).strip().lower(): unquote(option).strip() for name, _, option in pairs}
    has_login = "@" in (match["host"] if scheme == "file" else text)
    has_login_in_option = re.search("://.*@", " ".join(options.values()))
    if has_login or has_login_in_option or any(map(_SECRET_NAME.search, options)):
        raise ValueError("a URL must hold no credentials, since settings are logged; give them in the environment")
    if len(options) < len(pairs) or not all(options.values()) or "\0" in path:
        raise ValueError("give each option of a URL once, as in file:///mnt/kv?capacity=500GiB&timeout=5")
    timeout = _parse_timeout(options.pop("timeout", str(DEFAULT_TIMEOUT_SECONDS)))
    return TierUrl(text, scheme, match["host"], path, options, timeout)


def _parse_timeout(text: str) -> float:
    match = re.fullmatch(r"(?P<number>\d*\.?\d+) *(?P<unit>ms|s|)", text.lower())
    if match:
        seconds = float(match["number"]) / (1000 if match["unit"] == "ms" else 1)
        if 0.01 <= seconds <= 120:
            return seconds
    raise ValueError("use a timeout between 10ms and 120s")


def _parse_tiers(value: object) -> tuple[TierUrl, ...]:
    if isinstance(value, str):
        value = [each for each in re.split(r"[,\s]+(?=[\w+.-]+://)", value) if each.strip()]
    urls = tuple(map(parse_tier, value if isinstance(value, list | tuple) else [value]))
    if len(urls) > MAX_TIERS:
        raise ValueError(f"the most is {MAX_TIERS} tiers; for a cluster, use Mooncake Store")
    if len({url.label.rstrip("/") for url in urls}) < len(urls):
        raise ValueError("a tier is listed twice; options do not tell two tiers apart, but a path or a prefix does")
    return urls


def _show_setting(name: object, value: object) -> str:
    may_be_secret = name == "tiers" or _SECRET_NAME.search(str(name)) or re.search("://|@", repr(value))
    return printable(repr(name)) + ("" if may_be_secret else f" (given {printable(repr(value))})")


_PARSERS: dict[str, Callable[[object], Any]] = {
    "pool": _parse_pool_name,
    "capacity": parse_size,
    "ttl": parse_ttl,
    "directory": _parse_directory,
    "group": _parse_group,
    "verify": _parse_boolean,
    "wait_for_prefill": _parse_boolean,
    "on_unreproducible": _parse_policy,
    "model_id": _parse_text,
    "tiers": _parse_tiers,
    "listen": _parse_listen,
}


def from_environment() -> dict[str, str]:
    return {name: os.environ[variable] for name, variable in VARIABLES.items() if os.environ.get(variable, "").strip()}


@dataclass(frozen=True)
class Settings:
    pool: str = field(default_factory=lambda: f"user-{os.geteuid()}")
    capacity: int | Share | None = None
    directory: str | None = None
    group: int | None = None
    verify: bool = True
    on_unreproducible: str = "warn"
    model_id: str | None = None
    tiers: tuple[TierUrl, ...] = ()
    listen: Address | None = None
    wait_for_prefill: bool = True
    ttl: int | None = None  # In seconds.

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Settings":
        """Check what a user wrote. None stands for a setting's variable in the environment, or else its default."""
        values = {}
        inherited = {name: value for name, value in from_environment().items() if given.get(name) is None}
        for name, value in {**given, **inherited}.items():
            shown = _show_setting(name, value) + (f" in {VARIABLES[name]}" if name in inherited else "")
            if name not in _PARSERS:
                raise SettingError(f"Unknown mooncake-conn setting {shown}: {suggest(name, _PARSERS)}.")
            try:
                if value is not None:
                    values[name] = _PARSERS[name](value)
            except ValueError as error:
                raise SettingError(f"Wrong value for the mooncake-conn setting {shown}: {error}") from None
        if "group" in values and "directory" not in values:
            raise SettingError(
                "The mooncake-conn setting 'group' needs 'directory', such as /dev/shm/kv: the sticky bit of /dev/shm "
                "would stop the group's members from evicting each other's blocks."
            )
        return cls(**values)

    def command(self, words: str) -> str:
        """Return a command for this pool that a user can paste from a message."""
        given = {"pool": self.pool, "directory": self.directory, "group": self.group}
        defaults = Settings()
        parts = ["mooncake-conn", words]
        for name, value in given.items():
            if value is not None and (value != getattr(defaults, name) or name in from_environment()):
                parts.append(f"--{name} {shlex.quote(str(value))}")
        return f"`{' '.join(parts)}`"
