"""The terminal.

Nothing is read as markup, and control characters are escaped, since names come from users.
"""

import json
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from ..errors import printable

MAX_TEXT = 2000

# Only a terminal gets lines wrapped, so that grep finds them whole.
_WIDTH = None if sys.stdout.isatty() else 10 * MAX_TEXT
console = Console(markup=False, emoji=False, highlight=False, width=_WIDTH)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


class CommandError(Exception):
    """The message names the cause and the fix."""


def say(text: str) -> None:
    console.print(printable(text, MAX_TEXT))


def warn(text: str, end: str = "\n") -> None:
    errors.print(f"mooncake-conn: {printable(text, MAX_TEXT)}", end=end)


def conclude(as_json: bool, report: object, *lines: str) -> None:
    if as_json:
        print(json.dumps(report), flush=True)
    else:
        for line in filter(None, lines):
            say(line)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table whose long cells fold, so that names can be copied.

    A leading > aligns a column right.
    """
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        name = heading.lstrip(">")
        result.add_column(name, justify="right" if heading[0] == ">" else "left", overflow="fold")
    for row in rows:
        result.add_row(*(printable(cell, MAX_TEXT) for cell in row))
    return result


def progress_bar() -> Progress:
    return Progress(console=errors, transient=True, disable=not errors.is_terminal)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
