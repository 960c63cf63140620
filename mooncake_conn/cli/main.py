"""The options, and the one place that turns an error into a message.

A command is imported only when it runs.
"""

import argparse
import contextlib
import io
import logging
import pkgutil
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import PoolError, SettingError, printable
from ..hashing import ALGORITHMS
from ..pool.segments.stamp import NO_SALT, UNKNOWN_TENANT
from ..settings import Settings, from_environment, parse_size

_POOL_OPTIONS = {
    "pool": (
        "NAME",
        "the engines' 'pool' (default: $MOONCAKE_CONN_POOL, else this user's; status and doctor look at all)",
    ),
    "directory": ("PATH", "the engines' 'directory' (default: $MOONCAKE_CONN_DIRECTORY, else /dev/shm)"),
    "group": ("GROUP", "the engines' 'group', for a pool that several users share"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly in `| head`.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="mooncake-conn: %(message)s")
    parser = _parser()
    defaults = argparse.Namespace(**dict.fromkeys(_POOL_OPTIONS), json=False, version=False)
    options, unknown = parser.parse_known_args(arguments, defaults)
    if unknown:  # argparse would show the usage of the whole program, and not that of the command.
        getattr(options, "parser", parser).error(f"unrecognized arguments: {printable(' '.join(unknown))}")
    if options.version:
        from importlib.metadata import version

        print("mooncake-conn", version("mooncake-conn"))
        return 0
    if "run" not in options:
        parser.print_help()
        return 0

    from .output import CommandError, warn

    try:
        settings = Settings.parse({name: getattr(options, name) for name in _POOL_OPTIONS})
        options.pool = options.pool or from_environment().get("pool")
        run = pkgutil.resolve_name(f"{__package__}.{options.run}")
        return int(run(options, settings))
    except (CommandError, SettingError, PoolError) as error:
        warn(str(error))
    except OSError as error:
        warn(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 2


def _parser() -> argparse.ArgumentParser:
    # These have no defaults, so that they work before the command's name as well as after it.
    report = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    pool_options = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    report.add_argument("--json", action="store_true", help="print one line of JSON")
    for name, (metavar, text) in _POOL_OPTIONS.items():
        pool_options.add_argument(f"--{name}", metavar=metavar, help=text)
    parser = argparse.ArgumentParser(
        prog="mooncake-conn",
        description="Inspect, repair and size the KV cache that vLLM and SGLang engines share on this host.",
        epilog="No hits? Run `mooncake-conn doctor` while the engines are up.",
        parents=[pool_options, report],
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, run: str, text: str, *, uses_pool: bool = True) -> argparse.ArgumentParser:
        parents = [pool_options, report] if uses_pool else [report]
        description = f"{text[0].upper()}{text[1:]}."
        added = commands.add_parser(name, help=text, description=description, parents=parents, allow_abbrev=False)
        added.set_defaults(run=run, parser=added)
        return added

    status = command("status", "status:status", "show the pools, their engines, tenants and hit rate")
    add = status.add_argument
    add("--watch", nargs="?", const=2, type=_seconds, metavar="SECONDS", help="repeat until Ctrl-C (default: every 2)")
    _add_tenant_options(status.add_mutually_exclusive_group().add_argument)

    add = command("doctor", "doctor:doctor", "explain which engines share, and why the others do not").add_argument
    add("--tier", action="append", default=[], metavar="URL", help="probe this tier too, besides the engines' own")

    add = command("hash", "hashes:hash_prompts", "hash token ids, and show how far they are cached").add_argument
    add("tokens", nargs="*", metavar="TOKENS", help="token ids, or a file of them (default: standard input)")
    add("--algorithm", choices=ALGORITHMS, type=_keyword, default="sha256", help="(default: %(default)s)")
    add("--block-size", type=_count, default=16, metavar="TOKENS", help="(default: %(default)s)")
    add("--salt", help="the request's cache_salt")
    add("--lora", nargs=2, metavar=("NAME", "PATH"), help="the request's adapter")

    add = command("check", "maintenance:check", "audit a pool's names, table, budget and checksums").add_argument
    add("--fix", action="store_true", help="drop what is damaged, and rebuild a damaged table")

    clear = command("clear", "clear:clear", "empty a pool or erase a tenant, also under live engines")
    clear.add_argument("-y", "--yes", action="store_true", help="do not ask")
    clear.add_argument("--tiers", action="store_true", help="clear the tiers that the pool's engines use too")
    clear.add_argument("--tier", action="append", default=[], metavar="URL", help="clear this tier too")
    add = clear.add_mutually_exclusive_group().add_argument
    add("--model", help="only this model's blocks: a name or an id from `status`")
    add("--remove", action="store_true", help="delete the pool itself too")
    _add_tenant_options(add)

    add = command("resize", "maintenance:resize", "change the capacity of a live pool").add_argument
    add("size", nargs="+", metavar="SIZE", help="such as 8GiB, 1.5GB, 512M or 25%%")

    add = command("ttl", "maintenance:ttl", "change how long a live pool keeps a block that is not used").add_argument
    add("time", nargs="+", metavar="TIME", help="such as 30m, 1h or 7d, or never")

    add = command(
        "hold", "hold:hold", "own a pool's memory, so that the engines' limits need no room for it"
    ).add_argument
    add("--capacity", metavar="SIZE", help="such as 200GiB (default: the pool's own, or as for an engine)")
    add("--ttl", metavar="TIME", help="expire blocks that are not used for this long, such as 1h")
    add("--port", type=_port, help="serve /metrics and /health on this port (default: off)")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="the address for --port (default: %(default)s)")

    text = "check and time the copies between a GPU and a pool of its own"
    add = command("selftest", "selftest:selftest", text, uses_pool=False).add_argument
    add("--device", default="cuda", help="cuda, cuda:N or cpu (default: %(default)s)")
    add("--directory", default=argparse.SUPPRESS, metavar="PATH", help=_POOL_OPTIONS["directory"][1])

    add = command("replay", "replay:replay", "show a trace's hit rate against capacity", uses_pool=False).add_argument
    add(
        "trace",
        metavar="TRACE",
        help="prompts of token ids, the output of hash --json, a trace of hash ids, or - for standard input",
    )
    add(
        "--block-size",
        type=_count,
        metavar="TOKENS",
        help="tokens per block, unless the trace says (default: 16, or 512 for hash ids)",
    )
    add("--bytes-per-token", type=_bytes, metavar="SIZE", help="the model's KV per token, such as 128KiB")
    add("--capacity", type=_bytes, nargs="+", default=[], metavar="SIZE", help="capacities to try, as memory")
    add("--blocks", type=_count, nargs="+", default=[], metavar="COUNT", help="capacities to try, in blocks")
    add("--users", type=_count, metavar="COUNT", help="run so many of the trace's sessions at once")
    add("--plot", type=lambda text: Path(text).expanduser(), metavar="FILE", help="save a .png, .svg or .pdf")
    return parser


def _add_tenant_options(add: Callable[..., object]) -> None:
    add("--salt", action="append", help="only the tenant with this cache_salt; - reads it from standard input")
    add("--no-salt", dest="tenant", action="store_const", const=NO_SALT, help="only the requests with no cache_salt")
    add("--unowned", dest="tenant", action="store_const", const=UNKNOWN_TENANT, help="only blocks of older releases")


def _keyword(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _count(text: str) -> int:
    # 3,000 is a number, but 100,200 may be a list.
    match = re.fullmatch(r"\d{1,12}|\d{1,3}(,000){1,3}|\d\d?,\d{3}", text.strip())
    number = int(text.replace(",", "")) if match else 0
    if not number:
        raise argparse.ArgumentTypeError(f"{printable(text)} is not one whole number above 0; use spaces in a list")
    return number


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text.strip()) or not 0 < int(text) < 1 << 16:
        raise argparse.ArgumentTypeError(f"{printable(text)} is not a port from 1 to 65535; --host takes the address")
    return int(text)


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,5}\.?\d*|\.\d+) ?s?", text.strip())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{printable(text)} is not a number of seconds above 0")
    return float(match[1])


def _bytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        size = parse_size(text, least=1)
        if isinstance(size, int):
            return size
    raise argparse.ArgumentTypeError(f"{printable(text)} is not a size such as 128KiB or 8GiB")
