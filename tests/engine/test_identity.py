"""Engines share when their KV is interchangeable, whatever their models are called, and only then."""

import shutil

from tests.engine import hub
from tests.engine.answers import random_prompt
from tests.engine.counts import assert_served
from tests.engine.models import Model
from tests.engine.process import Process
from tests.engine.segments import block_files

PROMPT = random_prompt(128)
WHOLE = len(PROMPT) - 1


def copy_of(model, folder):
    return Model(shutil.copytree(model.path, folder), model.options)


def test_the_same_weights_by_copy_symlink_and_trailing_slash_hit(start_engine, llama, pool_name, tmp_path):
    cold = start_engine(llama, {"pool": pool_name}).generate(PROMPT)
    copy = copy_of(llama, tmp_path / "a copy é").path
    (tmp_path / "link").symlink_to(copy)
    unrelated = {"served_model_name": "other", "max_model_len": 512, "kv_cache_memory_bytes": 8 << 20, "seed": 7}
    for path, options in ((copy, unrelated), (tmp_path / "link", {}), (f"{llama.path}/", {"load_format": "hf"})):
        with start_engine(Model(path, llama.options), {"pool": pool_name}, **options) as engine:
            assert_served(engine, PROMPT, cold, WHOLE)
            assert not engine.messages("WARNING")


def test_the_same_weights_by_hub_name_hit_although_loading_downloads_them(start_engine, llama, pool_name, tmp_path):
    cold = start_engine(llama, {"pool": pool_name}).generate(PROMPT)
    with hub.serve_hub(llama.path, tmp_path) as variables:
        engine = start_engine(Model(hub.NAME, llama.options), {"pool": pool_name}, env=variables, fresh=True)
    assert list(tmp_path.glob("hub/models--*/snapshots/*/model.safetensors"))
    assert_served(engine, PROMPT, cold, WHOLE)


def test_other_weights_at_the_same_path_miss(start_engine, llama, tiny_model, pool_name, tmp_path):
    model, other = copy_of(llama, tmp_path / "model"), tiny_model("llama", seed=1)
    start_engine(model, {"pool": pool_name}).generate(PROMPT)
    shutil.copytree(other.path, model.path, dirs_exist_ok=True)
    cold = start_engine(other).generate(PROMPT)
    replaced = start_engine(model, {"pool": pool_name})
    assert_served(replaced, PROMPT, cold, 0)
    assert "serve the same checkpoint" in replaced.messages("WARNING")[0]
    assert_served(start_engine(other, {"pool": pool_name}), PROMPT, cold, WHOLE)


def test_weights_replaced_during_start_up_are_not_shared(
    start_engine, llama, reference, tiny_model, pool_dir, tmp_path
):
    link, other = tmp_path / "current", tiny_model("llama", seed=1)
    link.symlink_to(llama.path)

    def repoint_the_link_after_loading():
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        def load_and_repoint(*arguments, load=DefaultModelLoader.load_weights):
            load(*arguments)
            link.unlink()
            link.symlink_to(other.path)

        DefaultModelLoader.load_weights = load_and_repoint

    start_engine(other, {"directory": pool_dir}).generate(PROMPT)
    engine = start_engine(Model(link, llama.options), {"directory": pool_dir}, prepare=repoint_the_link_after_loading)
    assert_served(engine, PROMPT, reference.generate(PROMPT), 0)
    (warning,) = engine.messages()
    assert f"{link} changed after loading began" in warning


def _change_one_value(file):
    from safetensors.torch import load, save_file

    tensors = load(file.read_bytes())
    tensors["model.layers.0.self_attn.v_proj.weight"][17, 5] += 1
    save_file(tensors, file, {"format": "pt"})


def test_one_changed_value_misses(start_engine, llama, pool_name, tmp_path):
    start_engine(llama, {"pool": pool_name}).generate(PROMPT)
    model = copy_of(llama, tmp_path / "model")
    with Process() as process:
        process.run(_change_one_value, model.path / "model.safetensors")
    engine = start_engine(model, {"pool": pool_name})
    assert_served(engine, PROMPT, start_engine(model).generate(PROMPT), 0)
    assert engine.counts()["saved_blocks"] == 4


def test_float16_never_reads_bfloat16(start_engine, llama, pool_name):
    bfloat16 = start_engine(llama, {"pool": pool_name}, dtype="bfloat16")
    bfloat16.generate(PROMPT)
    cold = start_engine(llama, dtype="float16").generate(PROMPT)
    float16 = start_engine(llama, {"pool": pool_name}, dtype="float16")
    assert_served(float16, PROMPT, cold, 0)
    assert float16.counts()["save_bytes"] == bfloat16.counts()["save_bytes"] > 0
    (warning,) = float16.messages("WARNING")
    assert "dtype is float16 here and bfloat16 there (use the same --dtype)" in warning
    float16.reset_prefix_cache()
    assert_served(float16, PROMPT, cold, WHOLE)


def test_another_rope_factor_misses(start_engine, llama, pool_name):
    def start(factor, settings):
        rope = {"rope_type": "linear", "factor": factor, "rope_theta": 10000.0}
        return start_engine(llama, settings, hf_overrides={"rope_parameters": rope})

    start(2.0, {"pool": pool_name}).generate(PROMPT)
    engine = start(4.0, {"pool": pool_name})
    assert_served(engine, PROMPT, start(4.0, None).generate(PROMPT), 0)
    (warning,) = engine.messages("WARNING")
    assert "factor is 4.0 here and 2.0 there" in warning


def test_another_release_of_transformers_misses_where_it_runs_the_model(start_engine, llama, gemma, pool_name):
    def claim_another_release():
        __import__("transformers").__version__ += ".post1"

    for model, hit in ((gemma, 96), (llama, 0)):
        cold = start_engine(model, {"pool": pool_name}).generate(PROMPT)
        other = start_engine(model, {"pool": pool_name}, prepare=claim_another_release)
        assert_served(other, PROMPT, cold, hit)
    assert "the same versions of transformers" in other.messages("WARNING")[0]


def test_dummy_weights_share_only_under_a_model_id(start_engine, llama, reference, pool_dir):
    def start(**settings):
        return start_engine(llama, {"directory": pool_dir, **settings}, load_format="dummy")

    unnamed = start()
    cold = unnamed.generate(PROMPT)
    (warning,) = unnamed.messages()
    assert "without the cache" in warning and "dummy" in warning and "'model_id'" in warning
    assert not block_files(pool_dir)

    assert_served(start(model_id="v1"), PROMPT, cold, 0)
    assert_served(start(model_id="v1"), PROMPT, cold, WHOLE)
    assert_served(start(model_id="v2"), PROMPT, cold, 0)
    real = start_engine(llama, {"directory": pool_dir, "model_id": "v1"})
    assert_served(real, PROMPT, reference.generate(PROMPT), 0)
