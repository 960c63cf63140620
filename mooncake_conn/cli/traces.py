"""Reads a trace: requests with hash ids, conversations of them, prompts of token ids, or the output of `hash`."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from ..errors import printable
from ..pool.eviction.policy import MAX_CHAIN_BLOCKS
from ..pool.index.table import Keys, hash_keys
from .inputs import (
    REMARK,
    TOKEN_FIELDS,
    LineError,
    holds_ids,
    json_values,
    naming_lines,
    prompts_in,
    read_text,
    whole_number,
)
from .sessions import Context, Turn, has_whole_prompts

MAX_TRACE_BYTES = 256 << 20
MAX_TRACE_BLOCKS = 1 << 26
HASH_ID_TOKENS = 512  # The block size of Mooncake's traces, which do not state it.
TOKEN_BLOCK_SIZE = 16  # vLLM's usual one.
TEXT_FIELDS = (
    "prompt",
    "messages",
    "text",
    "text_input",
    "input",
    "inputs",
    "content",
    "conversations",
    "body",
    "tokens",
)
MAX_NESTING = 16
# What the hash ids of kv-cache-tester hold for: one agent, one conversation, or all conversations.
SCOPES = ("per_context", "local", "global")
# A request's position at each level of subagents.
RequestPath = tuple[int, ...]

_HOW_TO_TOKENIZE = (
    "An engine of your model turns text into token ids. If each line of log.jsonl is a request with a prompt or "
    'messages, run: grep { log.jsonl | while read -r line; do printf %s "$line" | curl -sS localhost:8000/tokenize '
    "-H 'Content-Type: application/json' -d @-; echo; done > tokens.jsonl"
)


class Trace(NamedTuple):
    block_size: int
    requests: list[Keys]  # The keys of each request's full blocks.
    turns: list[Turn]  # Each request's place in its session. One that has none is a session of its own.
    has_deltas: bool  # Its rows had only each turn's new tokens.


class _Entry(NamedTuple):
    """One JSON value of a trace."""

    kind: str  # Blocks of different kinds never match.
    block_size: int
    chains: Iterable[tuple[list[str], Turn]]  # The ids of each request's full blocks.


def read_trace(path: str, block_size: int | None) -> Trace:
    """Read a trace. `block_size` is for one that does not give its own, and the default follows its kind."""
    requests: list[Keys] = []
    turns = []
    num_blocks = 0
    first = None
    with naming_lines(path):
        text = REMARK.sub("", read_text(path, MAX_TRACE_BYTES))
        _require_json(text)
        rows = (value for _, value in json_values(text, unpack=True))
        contexts: dict[str, Context] | None = {} if "session_id" in text and not has_whole_prompts(rows) else None
        for number, (line, value) in enumerate(json_values(text, unpack=True)):
            entry = _entry(value, block_size, str(number), line, contexts)
            first = first or entry
            if entry.kind != first.kind:
                raise LineError(line, f"{first.kind} and {entry.kind} are mixed, and never match. Replay them apart.")
            if entry.block_size != first.block_size:
                small, large = sorted((first.block_size, entry.block_size))
                raise LineError(line, f"blocks of {small} and {large} tokens are mixed. Replay them apart.")
            for ids, turn in entry.chains:
                if len(ids) > MAX_CHAIN_BLOCKS:
                    raise LineError(line, f"a request has {len(ids):,} blocks, and the limit is {MAX_CHAIN_BLOCKS:,}.")
                num_blocks += len(ids)
                if num_blocks > MAX_TRACE_BLOCKS:
                    raise LineError(line, f"the requests so far have over {MAX_TRACE_BLOCKS:,} blocks. Use fewer.")
                requests.append(hash_keys(chain_hashes(ids)))
                turns.append(turn)
        if first is None:
            raise LineError(1, "there are no requests.")
        if not any(map(len, requests)):
            raise LineError(1, f"no request has a full block of {first.block_size} tokens.")
        return Trace(first.block_size, requests, turns, has_deltas=bool(contexts))


def chain_hashes(ids: Sequence[str]) -> list[bytes]:
    """Hash each id together with all before it, as an engine does."""
    hashes = []
    parent = b""
    for block_id in ids:
        parent = xxhash.xxh3_128_digest(parent + block_id.encode(errors="surrogatepass"))
        hashes.append(parent)
    return hashes


def _require_json(text: str) -> None:
    bare = text.lstrip()
    if bare and not bare.startswith(("[", "{")):
        line = text.count("\n", 0, len(text) - len(bare)) + 1
        cause = "this is not JSON. Put each prompt's token ids in [ ] on a line of its own, and # before a title."
        raise LineError(line, f"{cause} {_HOW_TO_TOKENIZE}")


def _entry(value: Any, block_size: int | None, name: str, line: int, contexts: dict[str, Context] | None) -> _Entry:
    fields = value if isinstance(value, dict) else {}
    session = fields.get("session_id")
    delay = _seconds(fields, "delay", 1000)
    turn = Turn(
        name if session is None else f"session {session}",
        _seconds(fields, "timestamp", 1000),
        _seconds(fields, "delay_ms", 1000) if delay is None else delay,
    )
    if _holds_requests(value):
        size = whole_number(value.get("block_size", block_size or HASH_ID_TOKENS), line, "a block_size")
        return _Entry("hash ids", size, _conversation(value, size, name, line))
    if "hash_ids" not in fields:
        if isinstance(fields.get("prompts"), list) and "algorithm" in fields:
            return _hash_report(fields, name, line)
        is_list_of_ids = isinstance(value, list) and (holds_ids(value) or int in map(type, value))
        if is_list_of_ids or any(holds_ids(fields.get(field)) for field in TOKEN_FIELDS):
            size = block_size or TOKEN_BLOCK_SIZE
            prompts = prompts_in(value, line)
            return _Entry("token ids", size, [(_token_blocks(ids, size, fields), turn) for ids in prompts])
        if isinstance(value, list | str) or any(field in fields for field in TEXT_FIELDS):
            raise LineError(line, f"expected a request with token ids, and this one has text. {_HOW_TO_TOKENIZE}")
    size = whole_number(fields.get("block_size") or block_size or HASH_ID_TOKENS, line, "a block_size")
    if session is None or contexts is None:
        return _Entry("hash ids", size, [(_full_blocks(value, size, line), turn)])
    context = contexts.setdefault(turn.session, Context(turn.session, size))
    return _Entry("hash ids", size, [(_next_prompt(context, fields, line), turn)])


def _next_prompt(context: Context, row: dict[str, Any], line: int) -> list[str]:
    """AIPerf and Dynamo list only a turn's new tokens. Its prompt starts with all earlier turns and their answers."""
    ids = _full_blocks(row, context.block_size, line) if "hash_ids" in row or "input_length" not in row else []
    num_tokens = _count(row, "input_length", line) or len(ids) * context.block_size
    if context.num_tokens + num_tokens > MAX_CHAIN_BLOCKS * context.block_size:
        raise LineError(line, f"a session has over {MAX_CHAIN_BLOCKS:,} blocks, which is the limit.")
    prompt = context.extend(ids, num_tokens)
    context.num_tokens += _count(row, "output_length", line)
    return prompt


def _count(row: dict[str, Any], name: str, line: int) -> int:
    return whole_number(row.get(name) or 0, line, f"a length for {name!r}")


def _seconds(row: dict[str, Any], name: str, per_second: int) -> float | None:
    """Return None for a time that is missing or no number. Only --users needs it."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        seconds = float(row.get(name))  # type: ignore[arg-type]
        return seconds / per_second if math.isfinite(seconds) else None
    return None


def _token_blocks(ids: list[int], block_size: int, request: dict[str, Any]) -> list[str]:
    """Name each full block by its tokens. As in an engine, another model or salt makes other blocks."""
    blocks = [str(ids[start : start + block_size]) for start in range(0, len(ids) - block_size + 1, block_size)]
    if blocks:
        blocks[0] += json.dumps([request.get("model"), request.get("cache_salt")])
    return blocks


def _hash_report(report: dict[str, Any], name: str, line: int) -> _Entry:
    """Read the output of `hash --json`."""
    size = whole_number(report.get("block_size"), line, "a block_size")
    chains = [prompt.get("hashes") if isinstance(prompt, dict) else None for prompt in report["prompts"]]
    if not size or not all(isinstance(chain, list) for chain in chains):
        raise LineError(line, "this is not the whole output of `hash --json`. Save it again.")
    kind = f"hashes of {printable(report['algorithm'], 40)}"
    if report.get("reproducible") is False:
        kind += f" with the random seed of run {int(name) + 1}"
    prompts = [[_hash_id(each, line) for each in chain or ()] for chain in chains]
    return _Entry(kind, size, [(ids, Turn(f"{name} {number}")) for number, ids in enumerate(prompts)])


def _holds_requests(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("requests"), list) and "hash_ids" not in value


def _conversation(
    conversation: dict[str, Any], block_size: int, name: str, line: int
) -> Iterator[tuple[list[str], Turn]]:
    """Yield the ids of each request in a trace of kv-cache-tester, marked with the scope that they hold in."""
    scope = conversation.get("hash_id_scope") or "per_context"
    if scope not in SCOPES:
        raise LineError(
            line,
            f"{printable(repr(scope), 40)} is not a hash_id_scope. Use one of {', '.join(SCOPES)}.",
        )
    if not block_size:
        raise LineError(line, "the block_size is 0. Give the tokens of one hash id.")
    for path, request in _nested_requests(conversation, (), line):
        try:
            ids = _full_blocks(request, block_size, line, is_nested=True)
        except LineError as error:  # A whole conversation is often on one line.
            raise LineError(line, f"in request {'.'.join(map(str, path))}, {error.reason}") from None
        owner = {"per_context": f"{name} {path[:-1]} ", "local": f"{name} ", "global": ""}[scope]
        yield [owner + each for each in ids], Turn(name, _seconds(request, "t", 1))


def _nested_requests(agent: dict[str, Any], path: RequestPath, line: int) -> Iterator[tuple[RequestPath, Any]]:
    """Yield each request with its position at each level.

    Those of a subagent come where it was started.
    """
    if len(path) > MAX_NESTING:
        raise LineError(line, f"subagents are nested more than {MAX_NESTING} deep.")
    for position, entry in enumerate(agent["requests"], 1):
        if _holds_requests(entry):
            yield from _nested_requests(entry, (*path, position), line)
        else:
            yield (*path, position), entry


def _hash_id(value: object, line: int) -> str:
    return str(value if type(value) in (int, str) else whole_number(value, line, "a hash id"))


def _full_blocks(request: object, block_size: int, line: int, *, is_nested: bool = False) -> list[str]:
    ids = request.get("hash_ids") if isinstance(request, dict) else None
    if not isinstance(request, dict) or not isinstance(ids, list):
        example = '{"input_length": 1100, "hash_ids": [0, 1, 2]}'
        other = "" if is_nested else ' or {"prompt_token_ids": [791, 4062, 14198]}'
        raise LineError(line, f"expected a request such as {example}{other}.")
    names = list(map(str, ids)) if set(map(type, ids)) == {int} else [_hash_id(each, line) for each in ids]
    field = "in" if is_nested and "in" in request else "input_length"
    if request.get(field) is None:
        return names
    length = whole_number(request[field], line, f"a length for {field!r}")
    num_full = length // block_size
    num_started = (length + block_size - 1) // block_size
    if not num_full <= len(ids) <= num_started:
        cause = f"{len(ids)} hash_ids do not make a length of {length} in blocks of {block_size} tokens"
        fix = "Correct the conversation's block_size." if is_nested else "Give the trace's --block-size."
        raise LineError(line, f"{cause}. {fix}")
    return names[:num_full]  # The pool stores no partial block.
