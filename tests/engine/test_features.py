"""Sharing beside vLLM's other features."""

import json
import shutil
import uuid
from pathlib import Path

import pytest

from tests.engine.answers import random_prompt
from tests.engine.counts import assert_served
from tests.engine.models import IMAGE_TOKENS, Model, make_eagle, make_idefics
from tests.engine.process import CPU_BUILD, NEWEST

B = 32
PROMPT = random_prompt(4 * B)
WHOLE = len(PROMPT) - 1


def _metric(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def test_ngram_speculation_stores_no_rejected_draft(start_engine, llama, reference, pool_name):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    # In one process with the engine, numba breaks it.
    drafting = start_engine(llama, {"pool": pool_name}, speculative_config=speculation, multiprocess=True)
    reader = start_engine(llama, {"pool": pool_name})
    prompt = random_prompt(8 * B)
    cold = reference.generate(prompt, max_tokens=2 * B + 4)
    assert_served(drafting, prompt, cold, 0, max_tokens=2 * B + 4)
    num_drafts = drafting.call(_metric, "vllm:spec_decode_num_draft_tokens")
    assert num_drafts > drafting.call(_metric, "vllm:spec_decode_num_accepted_tokens")

    next_turn = prompt + cold.tokens
    next_cold = reference.generate(next_turn)
    assert_served(reader, next_turn, next_cold, 10 * B)
    drafting.reset_prefix_cache()
    assert_served(drafting, next_turn, next_cold, 10 * B)


def test_eagle_shares_only_with_the_same_drafter(start_engine, llama, reference, pool_name, tmp_path):
    drafter, other = make_eagle(tmp_path / "a"), make_eagle(tmp_path / "b", seed=1)
    prompt = [*PROMPT, 1, 2, 3]
    cold = reference.generate(prompt)
    for speculation, hit in ((drafter, 0), (drafter, 4 * B), (other, 0)):
        engine = start_engine(llama, {"pool": pool_name}, speculative_config=speculation)
        assert_served(engine, prompt, cold, hit)
        assert engine.call(_metric, "vllm:spec_decode_num_draft_tokens") > 0
    (warning,) = engine.messages("WARNING")
    assert "drafter.weights" in warning


def test_two_images_share_only_the_text_before_them(start_engine, pool_dir, tmp_path):
    from PIL import Image

    model, text = make_idefics(tmp_path), "a" * (B + 4) + "<image>" + "b" * B
    red, blue = (
        {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)}}
        for colour in ("red", "blue")
    )
    colds = start_engine(model).generate_batch([red, blue])
    assert colds[0].logprobs != pytest.approx(colds[1].logprobs, abs=2 * colds[0].tolerance)
    names_by_counter = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    for pool, options, hit, num_unshared in (("a", {}, B + IMAGE_TOKENS, 0), ("b", names_by_counter, B, 2)):
        first, second = (start_engine(model, {"directory": pool_dir, "pool": pool}, **options) for _ in range(2))
        assert_served(first, red, colds[0], 0)
        assert_served(second, blue, colds[1], B)
        assert_served(second, red, colds[0], hit)
        assert second.counts()["unshared_requests media"] == num_unshared


@pytest.mark.parametrize("release", [NEWEST, CPU_BUILD])
def test_a_clients_name_for_an_image_does_not_outlive_vllms_own_caches(start_engine, pool_name, tmp_path, release):
    from PIL import ExifTags, Image

    def reset(llm):
        llm.reset_mm_cache()
        llm.llm_engine.reset_encoder_cache()
        assert llm.reset_prefix_cache()

    def ask(colour, **fields):
        image = Image.new("RGB", (32, 32), colour)
        return {"prompt": "a" * (B + 4) + "<image>" + "b" * B, "multi_modal_data": {"image": image}, **fields}

    model = make_idefics(tmp_path)
    plain, engine = start_engine(model), start_engine(model, {"pool": pool_name})
    red, blue = plain.generate_batch([ask("red"), ask("blue")])
    assert_served(engine, ask("red"), red, 0)
    named = {"multi_modal_uuids": {"image": "image-0"}}
    for fields in (named, named | {"mm_processor_kwargs": {"do_image_splitting": False}}):
        for colour, cold in (("red", red), ("blue", blue)):
            engine.call(reset)
            assert_served(engine, ask(colour, **fields), cold, B)
    assert_served(engine, ask("red"), red, B + IMAGE_TOKENS)
    assert engine.counts()["unshared_requests media"] == 4

    def generate_under_an_id(llm, prompt):
        from vllm.multimodal.media import MediaWithBytes

        image = prompt["multi_modal_data"]["image"]
        image.getexif()[ExifTags.Base.ImageID] = uuid.UUID(int=1)
        # vLLM copies a bare image before it hashes it, which drops the id.
        prompt["multi_modal_data"]["image"] = MediaWithBytes(image, image.tobytes())
        reset(llm)
        return llm.generate(prompt, use_tqdm=False)[0].num_cached_tokens

    assert [engine.call(generate_under_an_id, ask(colour)) for colour in ("red", "blue")] == [B, B]


def test_another_image_processor_misses_and_another_path_is_told_of(start_engine, pool_name, tmp_path):
    from PIL import Image

    (tmp_path / "model").mkdir()
    model = make_idefics(tmp_path / "model")
    prompt = {"prompt": "a" * (B + 4) + "<image>" + "b" * B, "multi_modal_data": {"image": Image.new("RGB", (32, 32))}}
    old = start_engine(model, {"pool": pool_name}).generate(prompt)
    copy = start_engine(Model(shutil.copytree(model.path, tmp_path / "copy"), model.options), {"pool": pool_name})
    assert_served(copy, prompt, old, B)
    assert "same path or Hub name" in copy.messages("WARNING")[0]
    for file in model.path.glob("*processor_config.json"):
        config = json.loads(file.read_text())
        config.get("image_processor", config)["image_mean"] = [1.5, -0.5, 0.1]
        file.write_text(json.dumps(config))
    cold, edited = start_engine(model).generate(prompt), start_engine(model, {"pool": pool_name})
    assert cold.logprobs != pytest.approx(old.logprobs, abs=2 * old.tolerance)
    assert_served(edited, prompt, cold, 0)
    assert "media processor" in edited.messages("WARNING")[0]


@pytest.mark.cpu_build
@pytest.mark.skipif("avx512f" not in Path("/proc/cpuinfo").read_text(), reason="fp8 KV needs AVX-512")
def test_fp8_kv_shares_only_with_fp8(start_engine, llama, pool_name):
    def start(kv_cache_dtype):
        return start_engine(llama, {"pool": pool_name}, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype)

    start("auto").generate(PROMPT)
    first = start("fp8")
    cold = first.generate(PROMPT)
    assert cold.num_cached_tokens == 0
    assert_served(start("fp8"), PROMPT, cold, WHOLE)


@pytest.mark.parametrize("ours_comes_first", [True, False])
def test_beside_another_connector(start_engine, llama, reference, pool_name, tmp_path, ours_comes_first):
    def start(storage):
        children = [
            ("MooncakeShmConnector", {"pool": pool_name}),
            ("ExampleConnector", {"shared_storage_path": str(tmp_path / storage)}),
        ]
        connectors = [
            {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}
            for name, settings in (children if ours_comes_first else reversed(children))
        ]
        transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        return start_engine(
            llama, kv_transfer_config=transfer | {"kv_connector_extra_config": {"connectors": connectors}}
        )

    prompt = [*PROMPT, 1, 2, 3]
    cold = reference.generate(prompt)
    first = start("a")
    assert_served(first, prompt, cold, 0)
    assert list(tmp_path.glob("a/*/*.safetensors"))
    second = start("b")
    assert_served(second, prompt, cold, 4 * B)
    assert len(second.messages("INFO")) == 1
    assert_served(start_engine(llama, {"pool": pool_name}), prompt, cold, 4 * B)
    # Both have it now, and the first in the list serves it.
    first.reset_prefix_cache()
    assert assert_served(first, prompt, cold, 4 * B * ours_comes_first).num_cached_tokens == 4 * B
