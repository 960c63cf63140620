"""What vLLM asks of a connector from 0.36 on."""

import contextlib
import gc
import os
from pathlib import Path

import pytest

from mooncake_conn import Pool
from tests.plugins.rig import RELEASE, Layer, prompt
from tests.plugins.support import counts, hit, serve

pytestmark = pytest.mark.skipif(RELEASE < 36, reason="vLLM has these from 0.36 on")


def test_a_steps_output_does_not_wait_for_the_drafter(make_engine, either_copier):
    engine = make_engine(speculation="eagle", async_scheduling=True)
    assert not engine.workers[0].hooks.requires_step_completion
    assert [hit(engine, prompt(70)) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize(("chunk_alignment", "num_hit_tokens"), [(1, 64), (16, 48)])
def test_a_hit_leaves_two_tokens_where_vllms_own_does(make_engine, chunk_alignment, num_hit_tokens):
    writer = make_engine(shape=(Layer("recurrent"), Layer()))
    for length in (50, 70):
        serve(writer, prompt(length))
    reader = make_engine(shape=(Layer("recurrent", chunk_alignment=chunk_alignment), Layer()))
    request = reader.add(prompt(65)).request
    with reader.active():  # The rig's forward pass cannot keep the states that such a model needs to run.
        assert reader.connector.get_num_new_matched_tokens(request, 0) == (num_hit_tokens, True)


def held_of_the_pool(pool_name):
    gc.collect()
    held = Path("/proc/self/maps").read_text().splitlines()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            held.append(os.readlink(descriptor))
    return [each for each in held if f"mckv.{pool_name}" in each]


def children():
    return {pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()}


@pytest.mark.parametrize("is_on_another_host", [False, True])
def test_a_checkpoint_holds_nothing_of_the_pool_and_shares_once_restored(
    make_engine, either_copier, pool_name, tmp_path, is_on_another_host
):
    from vllm.v1.engine import checkpoint_resources

    others = children()
    engine = make_engine({"tiers": [str(tmp_path)]}, tp=2)
    assert engine.connector.supports_checkpoint(engine.config)
    assert [hit(engine, prompt(70)) for _ in range(2)] == [0, 64]
    assert held_of_the_pool(pool_name) and children() - others
    with engine.active():
        engine.core.pause_scheduler(mode="keep", clear_cache=False)
        checkpoint_resources.prepare(engine.core, release_weights=False)
    assert not held_of_the_pool(pool_name) and not children() - others
    if is_on_another_host:
        Pool(pool_name).destroy()
    with engine.active():
        checkpoint_resources.restore(engine.core, release_weights=False, kv_engine_id="engine")
    assert hit(engine, prompt(70)) == 64
    assert counts(engine)[f"tier_fetched_blocks file://{tmp_path}"] == 4 * 2 * is_on_another_host
    assert not engine.messages("WARNING")
