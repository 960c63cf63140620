import json
import random

import pytest

from mooncake_conn import Pool
from mooncake_conn.cli.inputs import chain_hashes
from mooncake_conn.cli.simulation import FACTS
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


def test_the_simulation_hits_exactly_as_a_real_pool_does(pool_dir):
    requests, hits = conversations(), 0
    with Pool(capacity="512KiB", directory=pool_dir) as pool:
        blocks = pool.namespace(FACTS)
        for ids in requests:
            hashes = chain_hashes(list(map(str, ids)))
            hits += blocks.match(hashes)
            blocks.put(hashes, [b"kv"] * len(hashes))
    capacity = len(list(pool_dir.glob(f"*.{blocks.digest}.*")))

    report = cli.json("replay", "-", "--blocks", capacity, text=as_trace(requests))
    (point,) = report["capacities"]
    assert point["hit_blocks"] == hits
    assert point["lru_hit_rate"] < point["hit_rate"] < report["best_hit_rate"]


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


@pytest.mark.parametrize(
    "options", ["--capacity 1 GiB 2 GiB", "--capacity 1GiB,2GiB", "--capacity 1 GiB, 2 GiB", "--blocks 16 32"]
)
def test_lists_are_read_as_people_type_them_also_before_the_trace(tmp_path, options):
    trace = tmp_path / "trace.jsonl"
    trace.write_text(as_trace(conversations()))
    report = Program().json("replay", "--bytes-per-token", "128", "KiB", *options.split(), trace)
    assert [point["blocks"] for point in report["capacities"]] == [16, 32]
