"""Token lists, read as people save them, and the text and JSON that traces are read from too."""

import contextlib
import csv
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from ..errors import printable
from ..settings import format_size
from .output import CommandError

MAX_TOKENS_BYTES = 16 << 20
TOKEN_FIELDS = ("prompt_token_ids", "token_ids", "input_ids", "tokens", "prompt")

# A comment line, but not a spreadsheet's cell such as #N/A.
REMARK = re.compile(r"^[ \t]*(#(?![A-Z]+[/!?])|//).*", re.MULTILINE)
MAX_TITLE_LINES = 20
_PROSE = re.compile(r"\s*(#+|//+) +[^\s,;]")  # A token has no space in its middle.
_TYPED = re.compile(r"\d[\d\s,;]*|[{([].*", re.DOTALL)
# 12.0 and 1.2e+01 are how pandas and numpy save 12. 1.000 and 024 may be parts of a number with separators.
_WHOLE = re.compile(r"(0|[1-9]\d{0,19})(\.00?)?|\d(\.\d{1,20})?[eE]\+?[01]?\d", re.ASCII)
_BRACKETED = re.compile(r"\s*(?:\w*\()?(\[+|\()(?P<body>[^][(){}]*)(\]+|\))(?:,[^()]*\)|\))?\s*")


class LineError(Exception):
    """Something is wrong on one line of the input."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason


class Columns(NamedTuple):
    """What the headings of a CSV say."""

    delimiter: str
    num_columns: int
    id_column: int


def read_prompts(words: Sequence[str]) -> list[list[int]]:
    """Read the ids that were typed as arguments, or those of the one file that the arguments name."""
    source = " ".join(words) or "-"
    is_typed = source != "-" and not os.path.exists(source) and (len(words) > 1 or _TYPED.fullmatch(source))
    with naming_lines("the arguments" if is_typed else source):
        text = source if is_typed else read_text(source, MAX_TOKENS_BYTES)
        prompts = _parse_prompts(text)
        if not any(prompts):
            raise LineError(1, "there are no token ids.")
        return prompts


def _parse_prompts(text: str) -> list[list[int]]:
    bare = REMARK.sub("", text)
    bracketed = _BRACKETED.fullmatch(bare)
    if bracketed:  # This is one flat list, as JSON, Python, numpy or torch prints it.
        # Blank lines stand for what precedes the list, so that errors name the right line.
        padding = "\n" * bare[: bracketed.start("body")].count("\n")
        return [_numbers(padding + bracketed["body"], wrapped=True)]
    if bare.lstrip().startswith(("[", "{")):
        return [prompt for line, value in json_values(bare) for prompt in prompts_in(value, line)]
    # A CSV keeps its remarks, since a line that starts with # may be a token's row.
    column = _csv_column(text)
    if column is not None:
        return [column]
    return [_numbers(bare, wrapped=False)]


@contextlib.contextmanager
def naming_lines(path: str) -> Iterator[None]:
    try:
        yield
    except LineError as error:
        raise CommandError(f"{_name_of(path)}, line {error.line}: {error.reason}") from None


def _name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str, limit: int) -> str:
    name = _name_of(path)
    with open(0 if path == "-" else os.path.expanduser(path), "rb") as file:
        if file.isatty():
            print("Reading from the terminal. End with Ctrl-D.", file=sys.stderr)
        too_large = f"{name} is larger than the limit of {format_size(limit)}. Use a part of it."
        if os.fstat(file.fileno()).st_size > limit:
            raise CommandError(too_large)
        data = file.read(limit + 1)  # A pipe has no size to check beforehand.
        if len(data) > limit:
            raise CommandError(too_large)
    # Only ASCII matters to us, so a byte of another encoding in an extra field does no harm.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if "\0" in text:
        raise CommandError(f"{name} is not text. Unpack it if it is compressed, or save it as UTF-8.")
    if text.startswith("version https://git-lfs"):
        raise CommandError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if not text.strip():
        raise CommandError(f"{name} is empty.")
    return text


def json_values(text: str, *, unpack: bool = False) -> Iterator[tuple[int, Any]]:
    """Yield each value of JSON or JSON Lines with its line.

    `unpack` yields the items of an outer array instead, if they are arrays or objects.
    """
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    num_open = 0
    # Files that were joined with `cat` keep their byte-order marks.
    gap = re.compile(r"(?:[\s\ufeff,\]]+|\[(?=\s*(?:[][{]|$)))*" if unpack else r"[\s\ufeff]*")
    while True:
        position = gap.match(text, end).end()  # type: ignore[union-attr]
        num_open += text.count("[", end, position) - text.count("]", end, position)
        if position >= len(text):
            break
        line += text.count("\n", start, position)
        start = position
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise LineError(line, f"the JSON that starts here is broken. {cause}.") from None
        except (ValueError, RecursionError):
            raise LineError(line, "a number is too long, or the JSON is nested too deeply.") from None
        yield line, value
    if num_open > 0:
        raise LineError(line, "the array is never closed. Was the file cut short?")


def prompts_in(value: object, line: int, depth: int = 0) -> list[list[int]]:
    if isinstance(value, dict) and depth < 4:
        found = {name: value[name] for name in TOKEN_FIELDS if holds_ids(value.get(name))}
        lists = list(found.values())
        if any(ids != lists[0] for ids in lists):
            raise LineError(line, f"{' and '.join(found)} hold different tokens. Keep only the prompt's.")
        if lists:
            return prompts_in(lists[-1], line, depth + 1)
    elif isinstance(value, list):
        if value and all(isinstance(item, list | dict) for item in value) and depth < 4:
            return [prompt for item in value for prompt in prompts_in(item, line, depth + 1)]
        return [[whole_number(item, line, "a token id") for item in value]]
    raise LineError(
        line,
        f"expected a list of token ids, alone or in one of the fields {', '.join(TOKEN_FIELDS)}.",
    )


def holds_ids(value: object) -> bool:
    """Return whether a value is a list of ids, and not the pieces of text that tokenizers save as `tokens`."""
    return isinstance(value, list) and all(item.isdecimal() for item in value if isinstance(item, str))


def _numbers(text: str, *, wrapped: bool) -> list[int]:
    """Read one row or one column of numbers.

    Only brackets or a trailing comma show that a row goes on.
    """
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip(" \t,;")]
    wrapped = wrapped or all(line.endswith(",") for _, line in lines[:-1])
    ids = []
    for number, line in lines:
        if line.lstrip(' "')[:1].isalpha():
            cause = f"{printable(repr(line.strip()), 40)} has neither token ids nor a heading such as token_id"
            raise LineError(number, f"{cause}. Tokenize a text first, or put # before a title.")
        words = [word.strip("\"'") for word in re.findall(r"[^\s,;]+", line)]
        ids += [whole_number(word, number, "a token id") for word in words]
        if len(words) > 1 and not wrapped:
            fix = "Put one prompt in [ ], or each of several in [ ] on its own line."
            raise LineError(number, f"several lines of several numbers may be one prompt or many. {fix}")
        if re.search(r"(^|[,;]) *[,;] *\d", line):
            raise LineError(number, "an id is missing between two separators.")
        if re.search(r"\d,\d{3}\b", line) and re.search(r"\d(;|,?\s)\s*\d", line):
            raise LineError(
                number,
                "a comma may part two ids or the thousands of one. Use one kind of separator.",
            )
    return ids


def _csv_column(text: str) -> list[int] | None:
    """Read the column under a heading such as token_id, below any title. Return None if there is no such heading."""
    lines = enumerate(io.StringIO(text), 1)
    for number, line in itertools.islice(lines, MAX_TITLE_LINES):
        # A column of row numbers is often headed #.
        is_comment = REMARK.match(line) and not line.startswith(("#,", "#;", "#\t"))
        columns = None if is_comment else _columns(line, number)
        if columns:
            return list(_csv_ids(lines, columns))
        if re.fullmatch(r"\s*\d[\d\s,;]*", line):
            break
    return None


def _columns(headings: str, number: int) -> Columns | None:
    for delimiter in ",;\t":
        cells = _cells([headings[:1000]], delimiter, number)
        words = [re.sub("[ -]", "_", cell.strip().lower()) for cell in cells]
        names = [word.removesuffix("s") + "s" for word in words]  # The singular counts too.
        found = [index for index, name in enumerate(names) if name.endswith("_ids") and name in TOKEN_FIELDS]
        found = found or [index for index, name in enumerate(names) if name == "tokens"]
        if len(found) > 1:
            raise LineError(number, "several columns may hold the token ids. Keep only the prompt's.")
        if found:
            return Columns(delimiter, len(cells), found[0])
    return None


def _csv_ids(lines: Iterator[tuple[int, str]], columns: Columns) -> Iterator[int]:
    for number, line in lines:
        if _is_comment(line, number, columns):
            continue
        # The csv module takes further lines only while a quoted cell is open, as for a newline token.
        later_lines = (later for _, later in lines)
        cells = _cells(itertools.chain([line], later_lines), columns.delimiter, number)
        if any("\n" in cell and columns.delimiter in cell and re.search(r"\d", cell) for cell in cells):
            raise LineError(number, 'a quote opens here and takes in other rows. Write the token " as """".')
        if not "".join(cells).strip():
            continue
        if len(cells) <= columns.id_column or "".join(cells[columns.num_columns :]).strip():
            raise LineError(number, "this row does not fit the headings. Put one token id in each row.")
        yield whole_number(cells[columns.id_column], number, "a token id")


def _is_comment(line: str, number: int, columns: Columns) -> bool:
    """Tell a comment from the row of a token such as #, ##ing or //."""
    if line.startswith(columns.delimiter) or not REMARK.match(line):
        return False
    if columns.id_column == 0 or columns.delimiter not in line:
        return True
    if not _PROSE.match(line):
        return False
    cells = _cells([line], columns.delimiter, number)
    if len(cells) == columns.num_columns and _WHOLE.fullmatch(cells[columns.id_column].strip()):
        raise LineError(
            number,
            "this may be a comment or a row. Delete it, or put its first cell in double quotes.",
        )
    return True


def _cells(lines: Iterable[str], delimiter: str, number: int) -> list[str]:
    """Return the cells of the first row."""
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise LineError(number, f"the CSV is broken: {error}. Check the quotes of this row.") from None


def whole_number(value: object, line: int, what: str) -> int:
    if type(value) is int and value >= 0:
        return value
    text = str(value).strip()
    if _WHOLE.fullmatch(text):
        number = Decimal(text)
        if number == int(number):
            return int(number)
    raise LineError(
        line,
        f"{printable(repr(value), 40)} is not {what}. Use whole numbers from 0, with no separators.",
    )
