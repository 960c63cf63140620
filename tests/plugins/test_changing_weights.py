"""The holes in vLLM's hashes: weights and adapters that change under the same name."""

import queue
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from mooncake_conn_plugins.common.weights import live_digest
from mooncake_conn_plugins.vllm.scheduler import weight_gate
from tests.plugins.rig import prompt
from tests.plugins.rig import worker as rig_worker
from tests.plugins.support import faults, gauges, hit, only_warning, segments, serve


def nudge(model):
    model.weight.data[200, 3] += 1


@pytest.fixture
def make_server(make_engine, monkeypatch):
    """An engine whose core has a process of its own, as under `vllm serve`."""

    def make(**options):
        with monkeypatch.context() as patch:
            patch.setattr(EngineCore, "input_queue", queue.Queue(), raising=False)
            return make_engine(**options)

    return make


@pytest.fixture
def digests():
    with mock.patch.object(live_digest, "digest_tensors", side_effect=live_digest.digest_tensors) as spy:
        yield spy


def call(engine, method, *args):
    with engine.active():
        return engine.core.model_executor.collective_rpc(method, args=args)


@pytest.mark.parametrize("resets", [True, False])
def test_an_edit_of_one_rank_while_idle_gets_a_name_of_its_own(make_engine, resets):
    changing, steady, twin = (make_engine(tp=2) for _ in range(3))
    serve(changing, prompt(20, seed=9))
    serve(steady, prompt(40))
    for engine in (changing, twin):
        nudge(engine.workers[1].model)
    if resets:
        changing.reset_prefix_cache()
    assert [serve(changing, prompt(40, seed)).reused for seed in range(2)] == [0, 0]
    assert [hit(steady, prompt(40, seed)) for seed in range(2)] == [32, 0]
    assert [hit(twin, prompt(40, seed)) for seed in range(2)] == [32, 32]
    assert "first of all in weight" in changing.messages("INFO")[-1] and not changing.messages("WARNING")


@pytest.mark.every_release
def test_an_edit_during_a_pause_is_seen_before_the_request_goes_on(make_engine):
    engine = make_engine(max_batch_tokens=32)
    engine.add(prompt(100))
    engine.step()
    with engine.active():
        engine.core.pause_scheduler(mode="keep", clear_cache=False)
        nudge(engine.workers[0].model)
        engine.core.resume_scheduler()
    engine.run()
    assert hit(make_engine(), prompt(100)) == 32


@pytest.mark.every_release
def test_a_plain_server_reads_its_weights_only_after_an_unknown_call(make_server, adapter, digests):
    engine = make_server(lora=True)
    digests.reset_mock()
    for expected in (0, 32):
        assert [hit(engine, prompt(40), lora=each) for each in (None, adapter(None if expected else "a"))] == [
            expected
        ] * 2
        with engine.active():
            engine.core.sleep(level=1)
            engine.core.wake_up()
    assert digests.call_count == 0
    call(engine, "get_model")
    assert [hit(engine, prompt(40)) for _ in range(2)] == [32, 32]
    assert digests.call_count == 2  # The adapter's slot, and the model.


@pytest.mark.parametrize("cause", ["function", "worker_extension_cls"])
def test_a_server_that_can_run_a_users_code_checks_after_each_idle_spell(make_server, cause):
    options = {"engine_args": {} if cause == "function" else {cause: "trainer.Extension"}}
    engine = make_server(**options)
    if cause == "function":
        call(engine, "apply_model", callable)
    assert [hit(engine, prompt(40)) for _ in range(2)] == [0, 32]
    serve(make_server(**options), prompt(40, seed=1))
    nudge(engine.workers[0].model)
    assert serve(engine, prompt(40, seed=1)).reused == 0


@pytest.mark.parametrize("options", [{"offload_group_size": 2}, {}], ids=["prefetching", "experts across ranks"])
def test_weights_that_one_engine_cannot_digest_share_until_an_unknown_call(make_server, options):
    engine = make_server(engine_args=options)
    engine.config.parallel_config.data_parallel_size = 1 if options else 2
    assert [hit(engine, prompt(40)) for _ in range(2)] == [0, 32]
    call(engine, "get_model")
    assert (hit(engine, prompt(40)), gauges(engine)["sharing"]) == (0, 0)
    assert "cannot be identified" in only_warning(engine)


def test_a_hook_keeps_the_engine_out_for_as_long_as_it_is_there(make_engine, pool_name):
    engine = make_engine()
    hook = engine.workers[0].model.register_forward_hook(print)
    assert (hit(engine, prompt(40)), segments(pool_name), gauges(engine)["sharing"]) == (0, [], 0)
    assert "the hooks of" in only_warning(engine)
    hook.remove()
    assert [hit(engine, prompt(40)) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyError])
def test_a_check_that_fails_costs_one_warning_and_no_request(make_engine, digests, monkeypatch, error):
    monkeypatch.setattr(weight_gate, "RETRY_SECONDS", 0)
    engine = make_engine()
    serve(engine, prompt(40))
    with monkeypatch.context() as patch:
        patch.setattr(digests, "side_effect", error)
        assert [hit(engine, prompt(60)) for _ in range(2)] == [0, 0]
    assert "cannot be identified" in only_warning(engine)
    assert hit(engine, prompt(60)) == 32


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


def test_kv_computed_on_vllms_own_stale_cache_is_not_saved(make_engine, adapter):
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


def swap_the_object(manager):
    manager._adapter_manager.adapters[1] = rig_worker.LoraModel()


ADAPTER_EDITS = {
    "another object": swap_the_object,
    "a tensor": lambda manager: manager._adapter_manager.adapters[1].loras["layer"].add_(1),
    "its slot": lambda manager: manager._adapter_manager.modules["layer"].lora_a_stacked[0][1].add_(1),
}


@pytest.mark.parametrize("edit", ADAPTER_EDITS)
def test_an_edited_adapter_loses_its_name_until_it_is_loaded_again(make_engine, adapter, edit):
    engine = make_engine(lora=True)
    other = adapter("other", folder="b", name="b", number=2)
    for each in (adapter("old"), other):
        serve(engine, prompt(40), lora=each)
    ADAPTER_EDITS[edit](engine.workers[0].model_runner.lora_manager)
    assert [hit(engine, prompt(40, seed), lora=adapter()) for seed in range(2)] == [0, 0]
    assert hit(engine, prompt(40), lora=other) == 32
    assert [hit(engine, prompt(40, seed), lora=adapter(load_inplace=True)) for seed in range(2)] == [32, 0]


def test_an_adapter_from_a_users_loader_has_no_name(make_engine, adapter, monkeypatch):
    serve(make_engine(lora=True), prompt(40), lora=adapter("old"))
    engine = make_engine(lora=True)
    monkeypatch.setattr(rig_worker.LoraManager, "_load_adapter", lambda *_: rig_worker.LoraModel())
    assert hit(engine, prompt(40), lora=adapter()) == 0
    assert faults(engine) == {"failed_loads adapter": 1}
