"""Decode context parallelism: each rank holds other tokens of a block."""

from multiprocessing.pool import ThreadPool

import pytest

from tests.plugins.rig import HASHES_LOOKAHEAD, prompt
from tests.plugins.support import (
    assert_serves_without_the_cache,
    counts,
    faults,
    hit,
    only_warning,
    segments,
    serve,
)
from tests.plugins.test_chaos import run_chaos

PROMPT = prompt(200)
SET_UPS = [
    pytest.param({"shape": "mla", "tp": 2, "dcp": 2}, marks=pytest.mark.every_release),
    {"shape": "mla", "tp": 4, "dcp": 4},
    {"shape": "mla", "tp": 4, "dcp": 2, "interleave": 16},
    pytest.param({"kv_heads": 2, "tp": 4, "dcp": 2}, marks=pytest.mark.every_release),
    {"kv_heads": 2, "tp": 8, "dcp": 4, "interleave": 4},
    {"kv_heads": 2, "tp": 8, "dcp": 2, "kernel_block_size": 8},
    {"kv_heads": 1, "tp": 2, "dcp": 2, "pp": 2},
]
each_set_up = pytest.mark.parametrize("set_up", SET_UPS, ids=str)


def num_parts(set_up):
    return set_up.get("kv_heads", 1) * set_up["dcp"] * set_up.get("pp", 1)


@each_set_up
def test_equal_engines_share_and_store_each_part_once(make_engine, either_copier, pool_name, set_up):
    writer, reader = make_engine(**set_up), make_engine(**set_up)
    assert [hit(engine, PROMPT) for engine in (writer, reader)] == [0, 192]
    assert len(segments(pool_name)) == 192 // (16 * set_up["dcp"]) * num_parts(set_up)
    assert hit(reader, PROMPT[:128]) == 127
    assert hit(reader, PROMPT[:100] + prompt(60, seed=1)) == 100 - 100 % (16 * set_up["dcp"])
    assert not reader.messages("WARNING")


@each_set_up
def test_a_load_that_any_part_fails_is_computed_and_stored_again(make_engine, either_copier, pool_name, set_up):
    engine = make_engine(**set_up)
    serve(engine, PROMPT)
    for number, file in enumerate(segments(pool_name)[:: len(segments(pool_name)) // num_parts(set_up)], 1):
        with file.open("r+b") as stream:
            stream.seek(200)
            stream.write(b"damaged!")
        assert hit(engine, PROMPT) < 192
        assert hit(engine, PROMPT) == 192
        assert sum(faults(engine).values()) == number  # A replica may find the part missing by then.


@each_set_up
def test_every_byte_is_right_under_preemption_and_faults(make_engine, use_staging, pool_name, set_up):
    use_staging(max_delay=0.002)
    options = {"settings": {"capacity": "2MiB"}, "max_batch_tokens": 40, "num_blocks": 28 // set_up["dcp"] + 1} | set_up
    engines = [make_engine(async_scheduling=is_async, **options) for is_async in (False, True)]
    with ThreadPool(1) as evictor:
        results = run_chaos(engines, pool_name, evictor, seed=0)
    assert any(result.num_preemptions for result in results)
    assert sum(counts(engine)["hit_tokens"] for engine in engines) > 0


@pytest.mark.parametrize("shape", [{"shape": "mla"}, {"kv_heads": 1}], ids=str)
def test_tensor_parallel_sizes_may_differ(make_engine, shape):
    assert [hit(make_engine(tp=tp, dcp=2, **shape), PROMPT) for tp in (4, 2, 8)] == [0, 192, 192]


def test_with_a_drafter(make_engine):
    options = {"kv_heads": 1, "tp": 2, "dcp": 2, "speculation": "eagle", "draft_looks_ahead": HASHES_LOOKAHEAD}
    first, second = (hit(make_engine(**options), PROMPT) for _ in range(2))
    assert first == 0 and second >= 160


@pytest.mark.parametrize(
    ("other", "fix"),
    [
        ({"dcp": 4}, "--decode-context-parallel-size"),
        ({"dcp": 1, "block_size": 32}, "--decode-context-parallel-size"),
        ({"dcp": 2, "interleave": 16}, "--cp-kv-cache-interleave-size"),
    ],
    ids=str,
)
def test_other_sizes_and_interleavings_stay_apart_and_are_named(make_engine, other, fix):
    first = make_engine(shape="mla", tp=4, dcp=2)
    second = make_engine(shape="mla", tp=4, **other)
    assert [hit(engine, PROMPT) for engine in (first, second)] == [0, 0]
    assert fix in only_warning(second)


def test_recurrent_layers_are_served_without_the_cache(make_engine, pool_name):
    engine = make_engine(shape="hybrid", kv_heads=1, tp=2, dcp=2)
    assert_serves_without_the_cache(engine, pool_name, "context parallelism")
