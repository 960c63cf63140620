"""Weights and adapters that change under a live engine, of which vLLM tells a connector nothing."""

import dataclasses
import shutil

import pytest

from mooncake_conn import block_hashes
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served
from tests.engine.models import LORA_OPTIONS, Lora, make_lora
from tests.engine.segments import stored_hashes

OLD, BY_NEIGHBOUR, BY_CHANGED = (random_prompt(128, seed) for seed in range(3))
WHOLE = 127


def _scale_embeddings(model):
    model.model.embed_tokens.weight.data.mul_(-1)


def _change_one_token(model):
    """Too little for a sample of the weights to see."""
    model.model.embed_tokens.weight.data[OLD[5], 1:60] = 3


def _live_model(llm):
    return llm.llm_engine.model_executor.driver_worker.get_model()


CHANGES = {
    "reload_weights": lambda llm, path: llm.collective_rpc("reload_weights", kwargs={"weights_path": path}),
    "apply_model": lambda llm, _: llm.apply_model(_change_one_token),
    "collective_rpc": lambda llm, _: llm.collective_rpc(lambda worker: _change_one_token(worker.model_runner.model)),
    "directly": lambda llm, _: _scale_embeddings(_live_model(llm)),
    "directly, one token": lambda llm, _: _change_one_token(_live_model(llm)),
}


@pytest.mark.cpu_build
@pytest.mark.parametrize(
    ("change", "resets", "multiprocess"),
    [
        ("reload_weights", True, True),
        ("apply_model", False, False),
        ("collective_rpc", False, False),
        ("collective_rpc", False, True),
        ("directly", False, False),
        ("directly, one token", True, False),
    ],
)
def test_a_changed_engine_and_its_neighbour_never_read_each_other(
    start_engine, llama, tiny_model, pool_name, change, resets, multiprocess
):
    new_weights = str(tiny_model("llama", seed=1).path)
    plain = start_engine(llama, enable_prefix_caching=False)
    old_answers = plain.generate_batch([OLD, BY_NEIGHBOUR, BY_CHANGED])
    plain.call(CHANGES[change], new_weights)
    new_answers = plain.generate_batch([OLD, BY_NEIGHBOUR, BY_CHANGED])
    with pytest.raises(AssertionError, match="differ"):
        assert_same_answer(old_answers[0], new_answers[0])

    neighbour = start_engine(llama, {"pool": pool_name})
    changed = start_engine(llama, {"pool": pool_name}, multiprocess=multiprocess)
    neighbour.generate_batch([OLD, BY_NEIGHBOUR])
    assert_served(changed, BY_NEIGHBOUR, old_answers[1], WHOLE)
    changed.call(CHANGES[change], new_weights)
    if resets:
        changed.reset_prefix_cache()

    # A scheduler that saw no call still finds this one in the pool, and the worker refuses to load it.
    assert_served(changed, OLD, new_answers[0], 0, failed_loads=int(change == "directly"))
    assert_served(changed, BY_CHANGED, new_answers[2], 0)
    assert_served(neighbour, BY_CHANGED, old_answers[2], 0)
    if change == "reload_weights":
        changed.reset_prefix_cache()
        assert_served(changed, BY_CHANGED, new_answers[2], WHOLE)
        assert not changed.messages("WARNING")
        return
    (warning,) = changed.messages("WARNING")
    assert "weights have changed" in warning and "Restart" in warning
    assert (changed.counts()["sharing"], neighbour.counts()["sharing"]) == (0, 1)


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
