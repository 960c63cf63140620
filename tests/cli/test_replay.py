import json
import random
import subprocess

import numpy as np
import pytest

from mooncake_conn import Pool
from mooncake_conn.cli.output import CommandError
from mooncake_conn.cli.simulation import FACTS
from mooncake_conn.cli.traces import chain_hashes, read_trace
from tests.cli.program import Program

cli = Program()


def as_trace(requests):
    return "\n".join(json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}) for ids in requests)


def conversations():
    """A few conversations that go on, among many requests that never come back."""
    rng, fresh, chats, requests = random.Random(0), iter(range(1, 10**6)), [[0] for _ in range(12)], []
    for _ in range(400):
        ids = rng.choice(chats) if rng.random() < 0.4 else [0, *(next(fresh) for _ in range(rng.randrange(8)))]
        ids[12:] = []
        ids.append(next(fresh))
        requests.append(list(ids))
    return requests


def test_the_simulation_hits_as_a_real_pool_does(pool_dir):
    requests, hits = conversations(), 0
    with Pool(capacity="512KiB", directory=pool_dir) as pool:
        blocks = pool.namespace(FACTS)
        for ids in requests:
            hashes = chain_hashes(list(map(str, ids)))
            hits += blocks.match(hashes)
            blocks.put(hashes, [b"kv"] * len(hashes))
    capacity = len(list(pool_dir.rglob(f"{blocks.digest}.*")))

    report = cli.json("replay", "-", "--blocks", capacity, text=as_trace(requests))
    (point,) = report["capacities"]
    assert point["hit_blocks"] == pytest.approx(hits, rel=0.04)
    assert point["lru_hit_rate"] <= point["hit_rate"] < point["optimal_hit_rate"] <= report["best_hit_rate"]


def test_a_trace_worked_out_by_hand():
    trace = as_trace([[1, 2, 3], [1, 2, 3], [4, 5], [1, 2, 3]])
    report = cli.json("replay", "-", "--bytes-per-token", "2KiB", "--capacity", "2MiB", "1GiB", text=trace)
    assert (report["blocks"], report["distinct_blocks"], report["best_hit_rate"]) == (11, 5, 6 / 11)
    small, large = report["capacities"]
    assert (small["blocks"], small["bytes"], small["hit_blocks"], small["lru_hit_rate"]) == (2, 2 << 20, 2, 2 / 11)
    assert (large["blocks"], large["hit_blocks"]) == (1024, 6)


def test_a_conversation_of_kv_cache_tester_brings_its_block_size():
    trace = '{"block_size": 64, "requests": [{"in": 200, "hash_ids": [1, 2, 3]}]}'
    report = cli.json("replay", "-", "--bytes-per-token", "1KiB", "--capacity", "1MiB", text=trace)
    assert (report["requests"], report["block_size"], report["blocks"]) == (1, 64, 3)
    (point,) = report["capacities"]
    assert (point["blocks"], point["tokens"]) == (16, 1024)


def test_a_block_size_that_the_trace_contradicts_is_ignored_with_a_warning():
    trace = '{"block_size": 64, "requests": [{"in": 200, "hash_ids": [1, 2, 3]}]}'
    out, errors = cli.run("replay", "-", "--block-size", 512, "--json", text=trace)
    assert "--block-size 512 is ignored" in errors and "block_size of 64" in errors
    assert json.loads(out) == cli.json("replay", "-", "--block-size", 64, text=trace)


def test_a_trace_without_a_block_size_takes_the_option_silently():
    report = cli.json("replay", "-", "--block-size", 16, text='{"input_length": 40, "hash_ids": [1, 2, 3]}')
    assert (report["block_size"], report["blocks"]) == (16, 2)


def test_the_table_names_a_size_and_the_plot_shows_both_policies(tmp_path):
    plot = tmp_path / "hit rate.SVG"
    out, _ = cli.run("replay", "-", "--bytes-per-token", "2KiB", "--plot", plot, text=as_trace([[1, 2, 3, 4], [1, 2]]))
    assert "90% of those hits is 2 MiB" in out
    assert all(label in plot.read_text() for label in ("mooncake-conn", "Plain LRU", "2 MiB"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--capacity", "8GiB"], "needs --bytes-per-token"),
        (["--capacity", "1KiB", "--bytes-per-token", "1KiB"], "less than one block"),
        (["--plot", "/no/such/folder/plot.png"], "no folder /no/such/folder"),
    ],
)
def test_wrong_options_are_refused_before_the_replay(options, cause):
    assert cause in cli.error("replay", "-", *options, text=as_trace([[1]]))


PROMPTS = [list(range(40)), [*range(16), *range(100, 140)], list(range(50)), [7]]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, PROMPTS)),
        json.dumps(PROMPTS, indent=1),
        "\r\n".join(json.dumps({"prompt": "Hello", "prompt_token_ids": ids}) for ids in PROMPTS),
        json.dumps([{"model": "a", "prompt": ids} for ids in PROMPTS]),
        "\n".join([json.dumps(PROMPTS[0]), *(json.dumps({"count": 1, "tokens": ids}) for ids in PROMPTS[1:])]),
    ],
)
def test_prompts_of_token_ids_are_cut_into_blocks_of_16(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    block_size, requests, *_ = read_trace(str(tmp_path / "trace"), None)
    assert (block_size, list(map(len, requests))) == (16, [2, 3, 3, 0])
    assert len(set(np.concatenate(requests).tolist())) == 5


def test_the_output_of_hash_replays_like_its_prompts(pool_dir):
    prompts = "\n".join(map(json.dumps, PROMPTS))
    hashes = cli("hash", "--json", "--block-size", 8, "--directory", pool_dir, text=prompts)
    report = cli.json("replay", "-", "--blocks", 5, 100, text=hashes)
    assert report == cli.json("replay", "-", "--blocks", 5, 100, "--block-size", 8, text=prompts)
    assert (report["blocks"], report["capacities"][1]["hit_blocks"]) == (18, 7)


def test_another_salt_or_model_has_other_blocks(tmp_path):
    requests = [{"prompt": PROMPTS[0]} | other for other in ({}, {"cache_salt": "a"}, {"model": "a"}, {})]
    (tmp_path / "trace").write_text(json.dumps(requests))
    assert len(set(np.concatenate(read_trace(str(tmp_path / "trace"), None).requests).tolist())) == 6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": "Hello"}', "line 1: .*has text.*curl -sS localhost:8000/tokenize"),
        ('[1]\n{"messages": [{"role": "user", "content": "Hello"}]}', "line 2: .*has text.*/tokenize"),
        ('["Hello", "Goodbye"]', "has text.*/tokenize"),
        ("\nWhat is a cache?", "line 2: this is not JSON.*/tokenize"),
        ('[1, 2]\n{"hash_ids": [1]}', "line 2: token ids and hash ids are mixed"),
        ("[[1, 2], [3, 4]", "never closed"),
        ("[null, 2]", "None is not a token id"),
        ('["n/a", 2]', "'n/a' is not a token id"),
        ("[1, -2]", "-2 is not a token id"),
        ('{"algorithm": "sha256", "block_size": 16, "prompts": [{}]}', "not the whole output"),
        ('{"algorithm": "xxhash", "reproducible": false, "block_size": 1, "prompts": []}' * 2, "random seed"),
    ],
)
def test_what_has_no_token_ids_is_refused_with_the_way_to_get_them(tmp_path, text, cause):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(CommandError, match=cause):
        read_trace(str(tmp_path / "trace"), None)


def test_the_command_that_an_error_offers_sends_every_request_of_a_log(tmp_path):
    """The log has a blank line, no last newline and text that a shell could expand. `cat` stands in for the engine."""
    requests = [json.dumps({"prompt": text}) for text in ("100%s \\n", "$(exit) `exit` 'a'  *")]
    (tmp_path / "log.jsonl").write_text("\n\n".join(requests))
    command = Program().error("replay", tmp_path / "log.jsonl").partition("run: ")[2]
    subprocess.run(["sh", "-c", f"curl() {{ cat; }}; {command}"], cwd=tmp_path, check=True)
    assert (tmp_path / "tokens.jsonl").read_text().splitlines() == requests


def rows(*each):
    return "\n".join(map(json.dumps, each))


def test_the_best_possible_hit_rate_knows_the_future():
    (point,) = cli.json("replay", "-", "--blocks", 4, text=as_trace([[1, 2], [3, 4], [5, 6]] * 3))["capacities"]
    assert (point["lru_hit_rate"], point["optimal_hit_rate"]) == (0, 8 / 18)


@pytest.mark.parametrize("turns", [[[0, 1], [2], [3]], [[0, 1], [0, 1, 2], [0, 1, 2, 3]]], ids=["new", "whole"])
def test_the_turns_of_a_session_follow_each_other(turns):
    trace = rows(*({"session_id": "a", "input_length": 512 * len(ids), "hash_ids": ids} for ids in turns))
    assert cli.json("replay", "-", text=trace)["best_hit_rate"] == 5 / 9


def test_a_session_of_whole_prompts_may_start_anew():
    turns = [[1, 2, 3, 4], [1, 2, 3, 4, 5], [8, 9], [8, 9, 10], [8, 9, 10, 11]]
    report = cli.json("replay", "-", text=rows(*({"session_id": "a", "hash_ids": ids} for ids in turns)))
    assert (report["blocks"], report["best_hit_rate"], report["deltas"]) == (18, 0.5, False)


def test_answers_and_parts_of_blocks_add_up_in_a_sessions_prompt():
    first = {"input_length": 1100, "output_length": 300, "hash_ids": [0, 1, 2]}
    trace = rows(*(row | {"session_id": name} for name in (1, 2) for row in (first, {"input_length": 700})))
    report = cli.json("replay", "-", text=trace)
    assert (report["blocks"], report["distinct_blocks"]) == (2 * (2 + 4), 2 + 2 * 2)


def conversation(pause):
    return {"block_size": 64, "requests": [{"t": pause * turn, "hash_ids": [1, 2, 3, 4]} for turn in range(30)]}


SESSIONS = {
    "conversations": rows(*(conversation(100) for _ in range(20))),
    "delays": rows(
        *(
            {"session_id": number, "delay": 100_000, "hash_ids": [] if turn else [number, 1, 2, 3]}
            for number in range(20)
            for turn in range(30)
        )
    ),
}


@pytest.mark.parametrize("kind", SESSIONS)
def test_sessions_overlap_for_a_given_number_of_users(kind):
    def replay(*options):
        (point,) = cli.json("replay", "-", "--blocks", 40, *options, text=SESSIONS[kind])["capacities"]
        return point

    assert "Give --users" in cli("replay", "-", "--blocks", 40, text=SESSIONS[kind])
    assert replay()["hit_rate"] == replay("--users", 5)["hit_rate"] == 29 / 30
    overloaded = replay("--users", 20)
    assert overloaded["lru_hit_rate"] == 0 and 0.35 < overloaded["hit_rate"] < overloaded["optimal_hit_rate"] < 0.5


def test_users_need_sessions():
    assert "--users needs sessions" in cli.error("replay", "-", "--users", 2, text=as_trace([[1], [1]]))
    assert "only 20 sessions" in cli.run("replay", "-", "--blocks", 99, "--users", 21, text=SESSIONS["delays"])[1]
