"""A request's `max_offload_tokens` and `max_load_tokens` mean what they mean to vLLM's own offloading."""

import pytest

from tests.plugins.rig import prompt
from tests.plugins.support import hit, only_warning, segments, serve

pytestmark = pytest.mark.every_release


def limits(**params):
    return {"extra_args": {"kv_transfer_params": params}}


@pytest.mark.parametrize(("limit", "num_blocks"), [(0, 0), (15, 0), (40, 2), (110, 6), (1000, 7)])
def test_a_request_saves_only_its_first_tokens(make_engine, pool_name, limit, num_blocks):
    answer = serve(make_engine(max_batch_tokens=32), prompt(100), 20, **limits(max_offload_tokens=limit))
    assert len(segments(pool_name)) == num_blocks
    assert hit(make_engine(), prompt(100) + answer.tokens) == 16 * num_blocks


@pytest.mark.parametrize("shape", ["sliding", "hybrid", "recurrent"])
def test_a_limit_of_zero_saves_no_window_and_no_state(make_engine, pool_name, shape):
    engine = make_engine(shape=shape)
    assert hit(engine, prompt(100), **limits(max_offload_tokens=0)) == 0
    assert segments(pool_name) == []
    assert [hit(engine, prompt(100)) for _ in range(2)] == [0, 96]


@pytest.mark.parametrize(("limit", "expected"), [(0, 0), (15, 0), (40, 32), (1000, 96)])
def test_a_request_loads_at_most_its_limit(make_engine, limit, expected):
    engine = make_engine()
    serve(engine, prompt(100))
    assert hit(engine, prompt(100), **limits(max_load_tokens=limit)) == expected


def test_the_limit_on_loading_counts_from_the_end_of_vllms_own_hit(make_engine):
    serve(make_engine(), prompt(100))
    engine = make_engine()
    serve(engine, prompt(33))
    result = serve(engine, prompt(100), **limits(max_load_tokens=32))
    assert (result.hit, result.reused) == (32, 64)


@pytest.mark.parametrize("value", [-1, "0", 0.0, False, [0], "a\nb"], ids=repr)
@pytest.mark.parametrize("name", ["max_load_tokens", "max_offload_tokens"])
def test_any_other_value_is_ignored_with_one_warning(make_engine, name, value):
    engine = make_engine()
    assert [hit(engine, prompt(40), **limits(**{name: value})) for _ in range(2)] == [0, 32]
    assert f"{name} of {value!r} is ignored" in only_warning(engine)
