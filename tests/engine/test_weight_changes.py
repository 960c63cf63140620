"""Weights and adapters that change under a live engine, of which vLLM tells a connector nothing."""

import dataclasses
import itertools
import os
import random
import shutil

import pytest

from mooncake_conn import block_hashes
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served
from tests.engine.models import LORA_OPTIONS, Lora, make_lora
from tests.engine.segments import stored_hashes

OLD, BY_NEIGHBOUR, BY_CHANGED = (random_prompt(128, seed) for seed in range(3))
WHOLE = 127


DEPTH = 24
BRIEFLY = {"max_tokens": 1}


def _edit(model, kind, seed):
    """Changes a little of one tensor, in a way that another call undoes. The seed chooses which."""
    import torch

    rng = random.Random(seed)
    adapters = model.lora_manager
    if kind == "embedding":
        tensor = next(each for name, each in model.named_parameters() if "embed_tokens" in name)[OLD[5]]
    elif kind == "parameter":
        tensor = rng.choice([each for name, each in model.named_parameters() if ".layers." in name])
    elif kind == "buffer":
        tensor = next(each for name, each in model.named_buffers() if name.endswith(("inv_freq", "cos_sin_cache")))
    else:
        module = rng.choice([each for name, each in adapters.modules.items() if "qkv" in name])
        tensor = module.lora_a_stacked[1][adapters.lora_index_to_id.index(1)]
    with torch.inference_mode():
        tensor.view(-1)[: max(8, tensor.numel() // 8)].neg_()


def _edit_in_worker(worker, *edit):
    _edit(worker.get_model(), *edit)


ROUTES = {
    "directly": lambda llm, *edit: _edit_in_worker(llm.llm_engine.model_executor.driver_worker, *edit),
    "the executor": lambda llm, *edit: llm.llm_engine.model_executor.collective_rpc(_edit_in_worker, args=edit),
    "collective_rpc": lambda llm, *edit: llm.collective_rpc(_edit_in_worker, args=edit),
    "apply_model": lambda llm, *edit: llm.apply_model(lambda model: _edit(model, *edit)),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", "1"))))
def test_random_edits_by_each_route_never_cross_to_an_unedited_engine(
    start_engine, tiny_model, pool_name, tmp_path, seed
):
    """Each engine has a twin with no connector. No reset follows an edit, so each prompt is new to the edited one."""
    rng = random.Random(seed)
    model = tiny_model("llama", num_hidden_layers=DEPTH, initializer_range=0.05)
    adapter = make_lora(tmp_path, num_layers=DEPTH)
    options = {**LORA_OPTIONS, "kv_cache_memory_bytes": 128 << 20}
    settings = {"pool": pool_name, "capacity": "256MiB"}
    edited, edited_twin, steady, steady_twin = (start_engine(model, each, **options) for each in (settings, None) * 2)

    def serve(engine, prompt, hit_tokens, lora):
        twin = edited_twin if engine is edited else steady_twin
        twin.reset_prefix_cache()
        cold = twin.generate(prompt, lora=lora, **BRIEFLY)
        before = engine.counts()
        assert_same_answer(cold, engine.generate(prompt, lora=lora, **BRIEFLY))
        assert (engine.counts() - before)["hit_tokens"] == hit_tokens

    edits = list(itertools.product(ROUTES, ("embedding", "parameter", "buffer", "adapter")))
    for turn, (route, kind) in enumerate(rng.sample(edits, len(edits))):
        lora = adapter if kind == "adapter" else None
        before, theirs, ours = (OLD[:6] + random_prompt(30, 100 + 3 * turn + each) for each in range(3))
        serve(steady, before, 0, lora)
        serve(edited, before, 32, lora)
        serve(steady, theirs, 0, lora)
        for engine in (edited, edited_twin):
            engine.call(ROUTES[route], kind, turn)
        serve(edited, theirs, 0, lora)
        serve(edited, ours, 0, lora)
        serve(steady, ours, 0, lora)
        for engine in (edited, edited_twin):
            engine.call(ROUTES[route], kind, turn)
        if lora:
            edited.call(lambda llm: llm.llm_engine.remove_lora(1))  # It gets its name back by being loaded again.
    assert not steady.messages("WARNING")


def test_a_call_to_an_engine_of_several_processes_gives_it_another_identity(start_engine, llama, tiny_model, pool_name):
    other = tiny_model("llama", seed=1)
    cold = start_engine(other).generate(OLD)
    engine = start_engine(llama, {"pool": pool_name}, multiprocess=True)
    engine.generate(OLD)
    engine.call(lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other.path)}))
    for hit_tokens in (0, WHOLE):
        engine.reset_prefix_cache()
        assert_served(engine, OLD, cold, hit_tokens)
    assert not engine.messages("WARNING")


def _install_tensors(llm, old, lora):
    """As a trainer does, under the id of an adapter that was loaded from other files."""
    from vllm.lora.request import LoRARequest

    manager = llm.llm_engine.model_executor.driver_worker.model_runner.lora_manager
    tensors = manager._load_adapter(LoRARequest("any", 1, str(lora.path)))
    manager._adapter_manager.remove_adapter(1)
    manager._adapter_manager._add_adapter(tensors)
    manager._adapter_manager.activate_adapter(1)


def _patch_the_loader(llm, old, lora):
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

    load = WorkerLoRAManager._load_adapter
    WorkerLoRAManager._load_adapter = lambda manager, _: load(manager, LoRARequest("any", 1, str(lora.path)))
    llm.llm_engine.remove_lora(1)
    assert llm.llm_engine.add_lora(LoRARequest("adapter", 1, str(old.path)))


@pytest.mark.parametrize("replace", [_install_tensors, _patch_the_loader])
def test_an_adapter_with_a_trainers_tensors_gives_its_own_answer(
    start_engine, llama, lora, pool_name, tmp_path, replace
):
    new = make_lora(tmp_path, seed=1)
    plain = start_engine(llama, **LORA_OPTIONS)
    before = plain.generate_batch([OLD, BY_CHANGED], lora=lora)
    after = plain.generate_batch([OLD, BY_CHANGED], lora=Lora(new.path, "new", 2))
    trained, neighbour = (start_engine(llama, {"pool": pool_name}, **LORA_OPTIONS) for _ in range(2))
    assert_served(trained, OLD, before[0], 0, lora=lora)
    trained.call(replace, lora, new)
    trained.reset_prefix_cache()
    assert_served(trained, OLD, after[0], 0, failed_loads=1, lora=lora)
    assert_served(trained, BY_CHANGED, after[1], 0, lora=lora)
    assert_served(neighbour, BY_CHANGED, before[1], 0, lora=lora)
    assert_served(neighbour, OLD, before[0], WHOLE, lora=lora)


def test_a_reset_or_a_look_at_unchanged_weights_keeps_sharing(start_engine, llama, pool_name):
    engine = start_engine(llama, {"pool": pool_name})
    cold = engine.generate(OLD)
    for harmless in (
        lambda llm: None,
        lambda llm: llm.reset_prefix_cache(reset_connector=True),
        lambda llm: llm.apply_model(lambda model: type(model).__name__),
        lambda llm: (llm.sleep(level=0), llm.wake_up()),
        lambda llm: (llm.sleep(level=1), llm.wake_up()),
    ):
        engine.call(harmless)
        engine.reset_prefix_cache()
        assert_served(engine, OLD, cold, WHOLE)
    assert not engine.messages("WARNING")


def test_an_adapter_shares_under_its_own_name_only(start_engine, llama, lora, pool_dir, monkeypatch):
    plain = start_engine(llama, **LORA_OPTIONS)
    adapted, base = plain.generate(OLD, lora=lora), plain.generate(OLD)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_answer(adapted, base)
    first, second = (start_engine(llama, {"directory": pool_dir}, **LORA_OPTIONS) for _ in range(2))
    assert_served(first, OLD, adapted, 0, lora=lora)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert stored_hashes(pool_dir) == set(block_hashes(OLD, 32, lora=(lora.name, lora.path)))
    assert_served(second, OLD, base, 0)
    assert_served(second, OLD, adapted, WHOLE, lora=dataclasses.replace(lora, id=7))
    assert_served(second, OLD, adapted, 0, lora=dataclasses.replace(lora, name="another", id=8))
    without_lora = start_engine(llama, {"directory": pool_dir}, dtype="bfloat16")
    assert_served(without_lora, OLD, base, WHOLE)


@pytest.fixture
def overwritten(start_engine, llama, lora, pool_name, tmp_path):
    """An engine that has loaded an adapter and saved OLD, after which other weights were put at the adapter's path."""
    adapter, new = Lora(shutil.copytree(lora.path, tmp_path / "adapter")), make_lora(tmp_path / "new", seed=1)
    plain, prompts = start_engine(llama, **LORA_OPTIONS), {"old": OLD, "ours": BY_CHANGED, "theirs": BY_NEIGHBOUR}
    before = {name: plain.generate(prompt, lora=lora) for name, prompt in prompts.items()}
    after = {name: plain.generate(prompt, lora=Lora(new.path, "new", 2)) for name, prompt in prompts.items()}
    engine = start_engine(llama, {"pool": pool_name}, **LORA_OPTIONS)
    assert_served(engine, OLD, before["old"], 0, lora=adapter)
    shutil.copytree(new.path, adapter.path, dirs_exist_ok=True)
    return engine, start_engine(llama, {"pool": pool_name}, **LORA_OPTIONS), adapter, before, after


def test_an_overwritten_adapter_that_was_not_reloaded_stays_apart(overwritten):
    stale, newcomer, adapter, before, after = overwritten
    assert_served(newcomer, OLD, after["old"], 0, lora=adapter)
    assert_served(newcomer, BY_NEIGHBOUR, after["theirs"], 0, lora=adapter)
    assert_served(stale, BY_NEIGHBOUR, before["theirs"], 0, failed_loads=1, lora=adapter)
    assert_served(stale, BY_CHANGED, before["ours"], 0, lora=adapter)
    assert_served(newcomer, BY_CHANGED, after["ours"], 0, lora=adapter)
    (warning,) = stale.messages("WARNING")
    assert "LoRA adapter's files are not what this engine has loaded" in warning


def test_a_reloaded_adapter_misses_its_old_blocks_and_shares_its_new_ones(overwritten):
    reloaded, newcomer, adapter, _, after = overwritten
    reloaded.reset_prefix_cache()
    assert_served(reloaded, OLD, after["old"], 0, lora=dataclasses.replace(adapter, load_inplace=True))
    assert_served(reloaded, BY_CHANGED, after["ours"], 0, lora=adapter)
    assert_served(newcomer, BY_CHANGED, after["ours"], WHOLE, lora=adapter)
    assert_served(newcomer, BY_NEIGHBOUR, after["theirs"], 0, lora=adapter)
    assert_served(reloaded, BY_NEIGHBOUR, after["theirs"], WHOLE, lora=adapter)


def test_what_vllm_computes_on_an_adapters_old_kv_is_not_saved(overwritten, start_engine, llama):
    reloaded, newcomer, adapter, _, after = overwritten
    reloaded.generate(BY_CHANGED, lora=dataclasses.replace(adapter, load_inplace=True))
    longer = OLD + BY_NEIGHBOUR
    assert reloaded.generate(longer, lora=adapter).num_cached_tokens == len(OLD)  # vLLM's own stale hit.
    assert_served(newcomer, OLD, after["old"], 0, lora=adapter)
    assert_served(newcomer, longer, start_engine(llama, **LORA_OPTIONS).generate(longer, lora=adapter), 0, lora=adapter)
