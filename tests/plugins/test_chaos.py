"""Seeded random traffic on two engines and a small pool, beside a process that evicts and damages its blocks."""

import contextlib
import multiprocessing
import os
import random

import pytest

from mooncake_conn import Pool
from mooncake_conn.pool.admin.audit import audit
from tests.plugins.rig import HASHES_LOOKAHEAD, RELEASE, prompt
from tests.plugins.support import assert_nothing_left, counts, segments

NUM_SEEDS = int(os.environ.get("CHAOS_SEEDS", "1"))
EAGLE = {"speculation": "eagle", "draft_looks_ahead": HASHES_LOOKAHEAD}
SET_UPS = [
    {},
    {"prefix_caching": False},
    {"legacy_runner": True},
    {"shape": "mla", "tp": 2},
    {"shape": "sliding", "tp": 2, "pp": 2},
    {"shape": "chunked"},
    {"shape": "hybrid"},
    {"shape": "recurrent", "num_blocks": 10},
    {"shape": "mixed_blocks"},
    {"layout": "LHBNC", "engine_args": {"scheduling_policy": "priority"}},
    *([] if RELEASE < 35 else [{"engine_args": {"max_num_inflight_kv_loads": 2}}]),
    EAGLE,
    EAGLE | {"shape": "hybrid", "num_blocks": 40},
    EAGLE | {"shape": "sliding"},
]


def evict(pool_name):
    with Pool(pool_name) as pool:
        pool.namespace("another model").put([os.urandom(16) for _ in range(6)], [bytes(20_000)] * 6)


@pytest.fixture(scope="module")
def other_process():
    with multiprocessing.get_context("forkserver").Pool(1) as process:
        yield process


def harm(rng, pool_name):
    if files := segments(pool_name):
        file = rng.choice(files)
        with contextlib.suppress(FileNotFoundError):
            if rng.random() < 0.5:
                file.unlink()
            else:
                with file.open("r+b") as stream:
                    stream.seek(200)
                    stream.write(rng.randbytes(8))


def run_chaos(engines, pool_name, other_process, seed):
    rng, results, evictions = random.Random(seed), [], []
    for turn in range(60):
        engine = rng.choice(engines)
        tokens = prompt(rng.choice([16, 48, 64, 70]), rng.randrange(3)) + prompt(rng.choice([0, 0, 9, 16]), 10 + turn)
        results.append((engine, engine.add(tokens, max_tokens=rng.randint(1, 50))))
        for _ in range(rng.randrange(12)):
            rng.choice(engines).step()
            if rng.random() < 0.15:
                harm(rng, pool_name)
        if rng.random() < 0.15:
            engine, result = rng.choice(results[-4:])
            engine.abort(result.id)
        if rng.random() < 0.05:
            rng.choice(engines).reset_prefix_cache(reset_running_requests=True)
        if rng.random() < 0.1:
            evictions.append(other_process.apply_async(evict, [pool_name]))
    for engine in engines:
        # These cannot all finish side by side, so some are preempted whatever the timing has been.
        results += [(engine, engine.add(prompt(20, 100 + each), max_tokens=70)) for each in range(8)]
        engine.run()
        assert_nothing_left(engine)
    for eviction in evictions:
        eviction.get()
    assert all(result.tokens == result.expected or result.finish_reason == "abort" for _, result in results)
    return [result for _, result in results]


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("is_staged", [False, True], ids=["direct", "staged"])
@pytest.mark.parametrize("set_up", SET_UPS, ids=lambda set_up: str(set_up)[:60])
def test_every_byte_is_right_and_nothing_is_left(
    make_engine, use_staging, pool_name, other_process, set_up, is_staged, seed
):
    if is_staged:
        use_staging(max_delay=0.004)
    options = {
        "settings": {"capacity": "1MiB"},
        "max_batch_tokens": 40,
        "num_blocks": 28,
        "splits_storage": True,
    } | set_up
    engines = [make_engine(async_scheduling=is_async, **options) for is_async in (False, True)]
    results = run_chaos(engines, pool_name, other_process, seed)
    assert any(result.num_preemptions for result in results)
    assert sum(counts(engine)["hit_tokens"] for engine in engines) > 0
    assert all(stats["gauges"]["sharing"] for engine in engines for stats in engine.connector_stats)
    with Pool(pool_name) as pool:
        audit(pool._store.attach(), fix=True)  # For the harm that no request came upon.
        assert audit(pool._store.attach()).problems == []
        assert pool.used_bytes <= pool.capacity
