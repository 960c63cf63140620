"""The holes in vLLM's hashes: weights and adapters that change under the same name."""

from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest

from mooncake_conn_plugins.common.checksums import Checksums
from mooncake_conn_plugins.vllm.worker import weight_monitor
from tests.plugins.rig import prompt
from tests.plugins.support import faults, gauges, hit, only_warning, segments, serve


def nudge(model):
    with torch.no_grad():
        model.weight.data[2, 3] += 1


def replace_parameter(model):
    model.weight = torch.nn.Parameter(model.weight + 1)


CHANGES = {
    "reload_weights": lambda worker: worker.reload_weights(),
    "apply_model": lambda worker: worker.apply_model(nudge),
    "in place": lambda worker: nudge(worker.model),
    "replaced": lambda worker: replace_parameter(worker.model),
}


@pytest.mark.parametrize("resets", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_an_engine_whose_weights_change_leaves_its_namespace(make_engine, pool_name, change, resets):
    changing, steady = make_engine(tp=2), make_engine(tp=2)
    serve(changing, prompt(20, seed=9))
    serve(steady, prompt(40))
    num_segments = len(segments(pool_name))
    for worker in changing.workers:
        CHANGES[change](worker)
    if resets:
        changing.reset_prefix_cache()
    assert [serve(changing, prompt(40, seed)).reused for seed in range(2)] == [0, 0]
    assert (len(segments(pool_name)), gauges(changing)["sharing"]) == (num_segments, 0)
    (warning,) = changing.messages("WARNING")
    assert "weights have changed" in warning
    assert [hit(steady, prompt(40, seed)) for seed in range(2)] == [32, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(print),
        lambda model: model.register_buffer("cos_sin_cache", torch.ones(4)),
        lambda model: setattr(model, "forward", print),
    ],
    ids=["hook", "buffer", "forward"],
)
def test_a_change_to_more_than_parameters_stops_sharing_too(make_engine, pool_name, change):
    engine = make_engine()
    engine.workers[0].apply_model(change)
    assert (hit(engine, prompt(40)), segments(pool_name), gauges(engine)["sharing"]) == (0, [], 0)


def test_a_reset_finds_a_change_that_sampling_misses(make_engine, monkeypatch):
    monkeypatch.setattr(weight_monitor, "NUM_SAMPLED_BYTES", 1)
    engine = make_engine()
    serve(engine, prompt(40))
    nudge(engine.workers[0].model)
    assert (hit(engine, prompt(40)), gauges(engine)["sharing"]) == (0, 0)


def test_a_reset_pays_for_its_own_check_unless_the_weights_may_be_asleep(make_engine):
    engine = make_engine()
    serve(engine, prompt(40))
    with mock.patch.object(Checksums, "hold", autospec=True, side_effect=Checksums.hold) as spy:
        for expected in ((1, 1), (1, 2)):
            engine.reset_prefix_cache()
            after_reset = spy.call_count
            assert serve(engine, prompt(40)).hit == 32
            assert (after_reset, spy.call_count) == expected
            engine.workers[0].sleep()


def test_a_reset_a_sleep_or_a_look_at_unchanged_weights_keeps_sharing(make_engine):
    engine = make_engine()
    serve(engine, prompt(40))
    engine.workers[0].apply_model(lambda model: model.weight.sum())
    engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)  # What sleep does.
    engine.workers[0].connector.register_kv_caches(engine.workers[0].kv_caches)
    engine.connector.set_xfer_handshake_metadata_pp_aware(engine.workers[0].get_kv_connector_handshake_metadata())
    assert (hit(engine, prompt(40)), engine.messages("WARNING")) == (32, [])


def test_a_reset_of_the_connector_says_once_that_the_pool_stays(make_engine, pool_name):
    engine = make_engine()
    serve(engine, prompt(40))
    for _ in range(2):
        engine.reset_prefix_cache(reset_connector=True)
    _, message = engine.messages()
    assert f"leaves pool '{pool_name}' as it is" in message
    assert f"`mooncake-conn clear --pool {pool_name}`" in message
    assert hit(engine, prompt(40)) == 32


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.copy_(weight[[1, 0, 2, 3]]),
        lambda weight: weight.copy_(weight[:, [2, 3, 0, 1]]),
        lambda weight: weight[:2, 1].neg_(),
    ],
    ids=["rows swapped", "columns swapped", "two signs"],
)
def test_a_change_that_keeps_the_sum_of_the_bytes_is_noticed(make_engine, monkeypatch, change):
    monkeypatch.setattr(weight_monitor, "NUM_SAMPLED_PARAMETERS", 0)
    engine = make_engine()
    serve(engine, prompt(40))
    change(engine.workers[0].model.weight.data)
    assert (hit(engine, prompt(40)), gauges(engine)["sharing"]) == (0, 0)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_check_without_memory_skips_its_steps_jobs_and_runs_again(make_engine, is_changed):
    engine = make_engine()
    serve(engine, prompt(40))
    if is_changed:
        engine.workers[0].model.register_forward_hook(print)  # Only the whole check can see this.
    with mock.patch.object(Checksums, "hold", side_effect=torch.OutOfMemoryError):
        assert hit(engine, prompt(60)) == 0
    assert faults(engine) == {"failed_loads unchecked": 1, "skipped_saves unchecked": 1}
    assert "no memory to check the weights" in only_warning(engine)
    assert (serve(engine, prompt(20, seed=1)).hit, gauges(engine)["sharing"]) == (0, int(not is_changed))
    assert hit(engine, prompt(60)) == (0 if is_changed else 32)


@pytest.fixture
def adapter(tmp_path):
    def write(content=None, folder="a", name="a", number=1, **options):
        if content:
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "adapter_model.safetensors").write_text(content)
        return LoRARequest(name, number, str(tmp_path / folder), **options)

    return write


def test_adapters_share_only_when_name_path_and_content_agree(make_engine, adapter):
    first, second = make_engine(lora=True), make_engine(lora=True)
    assert hit(first, prompt(40), lora=adapter("old")) == 0
    others = [None, adapter(name="b", number=2), adapter("old", folder="b", number=3), adapter(number=4)]
    assert [hit(second, prompt(40), lora=lora) for lora in others] == [0, 0, 0, 32]
    assert hit(make_engine(lora=True), prompt(40), lora=adapter("new")) == 0


def test_an_adapter_that_is_overwritten_and_reloaded_misses_then_shares_anew(make_engine, adapter):
    engine = make_engine(lora=True)
    serve(engine, prompt(40), lora=adapter("old"))
    assert hit(engine, prompt(40), lora=adapter("new", load_inplace=True)) == 0
    assert hit(make_engine(lora=True), prompt(40), lora=adapter()) == 32


def test_an_adapter_that_is_overwritten_and_not_reloaded_neither_loads_nor_saves(make_engine, adapter):
    stale, fresh = make_engine(lora=True), make_engine(lora=True)
    serve(stale, prompt(20, seed=9), lora=adapter("old"))
    serve(fresh, prompt(40), lora=adapter("new"))
    assert [hit(stale, prompt(40, seed), lora=adapter()) for seed in range(2)] == [0, 0]
    assert hit(fresh, prompt(40, seed=1), lora=adapter()) == 0
    assert faults(stale) == {"failed_loads adapter": 1, "skipped_saves adapter": 2}
    assert "Load the adapter again" in stale.messages("WARNING")[0]


def test_kv_that_rests_on_vllms_own_stale_cache_is_not_saved(make_engine, adapter):
    engine = make_engine(lora=True)
    serve(engine, prompt(40), lora=adapter("old"))
    for cache in engine.workers[0].caches:
        cache.check = lambda *_: None  # vLLM's own cache now gives a wrong hit, which must not spread.
    assert engine.generate(prompt(100), lora=adapter("new", load_inplace=True)).reused == 32
    assert hit(make_engine(lora=True), prompt(100), lora=adapter()) == 0
    assert faults(engine) == {"skipped_saves adapter": 6}


def test_stale_kv_of_an_older_id_of_the_same_adapter_is_not_built_upon(make_engine, adapter):
    engine = make_engine(lora=True)
    serve(engine, prompt(20, seed=9), lora=adapter("old"))
    serve(engine, prompt(40), lora=adapter("new", number=2))
    assert hit(engine, prompt(40), lora=adapter()) == 0  # It has nothing to save, and leaves old KV in vLLM's cache.
    for cache in engine.workers[0].caches:
        cache.check = lambda *_: None
    assert engine.generate(prompt(100), lora=adapter(number=2)).reused == 32
    assert hit(make_engine(lora=True), prompt(100), lora=adapter()) == 32


def test_an_adapter_without_files_is_served_without_the_cache(make_engine, pool_name):
    engine = make_engine(lora=True)
    assert [hit(engine, prompt(40), lora=LoRARequest("a", 1, "/no/such\nadapter")) for _ in range(2)] == [0, 0]
    (warning,) = engine.messages("WARNING")
    assert "/no/such\\nadapter" in warning
    assert (segments(pool_name), faults(engine)) == ([], {"unshared_requests adapter": 2})
