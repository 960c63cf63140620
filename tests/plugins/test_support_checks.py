"""Where vLLM has decided that hits are wrong, or refuses a connector, an engine serves without the cache."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import vllm
from vllm.config import AuxOutputConfig, ModelConfig, PoolerConfig
from vllm.model_executor.models import config as model_hooks
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from mooncake_conn_plugins.vllm import launch
from tests.plugins.rig import RELEASE, model, multi_connector, prompt, worker
from tests.plugins.support import assert_serves_without_the_cache, hit, only_warning

pytestmark = pytest.mark.every_release

either_flag = pytest.mark.parametrize("prefix_caching", [None, False], ids=["default", "no-enable-prefix-caching"])


def disable_if_enabled(config):
    if config.cache_config.enable_prefix_caching:
        config.cache_config.enable_prefix_caching = False


def refuse_if_enabled(config):
    if config.cache_config.enable_prefix_caching:
        raise ValueError("Pass --no-enable-prefix-caching.")


def hook(function):
    return type("Hook", (model_hooks.VerifyAndUpdateConfig,), {"verify_and_update_config": staticmethod(function)})


def change_in_workers(monkeypatch, change):
    """Calls `change(worker)` when a worker has built its layers."""
    start = worker.Worker.__init__

    def start_and_change(self, *arguments):
        start(self, *arguments)
        change(self)

    monkeypatch.setattr(worker.Worker, "__init__", start_and_change)


def test_an_ordinary_model_shares_with_the_users_own_flag(make_engine):
    first, second = make_engine(prefix_caching=False), make_engine()
    assert [hit(engine, prompt(40)) for engine in (first, second, first)] == [0, 32, 32]
    assert first.messages("WARNING") == []
    assert not first.config.cache_config.enable_prefix_caching


@either_flag
def test_a_model_that_we_have_never_heard_of_turns_prefix_caching_off(
    make_engine, pool_name, monkeypatch, prefix_caching
):
    monkeypatch.setitem(model_hooks.MODELS_CONFIG_MAP, "RigForCausalLM", hook(disable_if_enabled))
    engine = make_engine(prefix_caching=prefix_caching)
    assert_serves_without_the_cache(engine, pool_name, "allows no prefix caching for RigForCausalLM")


@either_flag
def test_a_prefix_language_model(make_engine, pool_name, monkeypatch, prefix_caching):
    if RELEASE >= 35:
        monkeypatch.setitem(model_hooks.MODELS_CONFIG_MAP, "RigForCausalLM", model_hooks.HrmTextForCausalLMConfig)
    else:
        describe = model.versions.attention_cache
        monkeypatch.setattr(model.versions, "attention_cache", lambda *a, **k: describe(*a, **k, non_causal=True))
    engine = make_engine(prefix_caching=prefix_caching, max_batch_tokens=8192)
    assert_serves_without_the_cache(engine, pool_name, "not causal" if RELEASE < 35 and prefix_caching is False else "")


@pytest.mark.parametrize(
    ("platform", "prefix_caching"),
    [(disable_if_enabled, None), (disable_if_enabled, False), (refuse_if_enabled, False)],
)
def test_a_platform_turns_prefix_caching_off(make_engine, pool_name, platform, prefix_caching):
    engine = make_engine(platform=platform, prefix_caching=prefix_caching)
    assert_serves_without_the_cache(engine, pool_name, "allows no prefix caching")


def test_a_layer_turns_prefix_caching_off_in_its_worker_alone(make_engine, pool_name, monkeypatch):
    change_in_workers(monkeypatch, lambda rank: disable_if_enabled(rank.config))
    assert_serves_without_the_cache(make_engine(), pool_name, "allows no prefix caching")


@either_flag
@pytest.mark.parametrize("backend", ["FLASHINFER", "TRITON_MLA"])
def test_a_backend_whose_hits_are_not_batch_invariant(make_engine, pool_name, monkeypatch, backend, prefix_caching):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engine = make_engine(backend=backend, prefix_caching=prefix_caching)
    assert_serves_without_the_cache(engine, pool_name, "batch invariance", backend)


def test_a_batch_invariant_engine_shares_only_with_its_like(make_engine, monkeypatch):
    hit(make_engine(), prompt(40))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engines = [make_engine(), make_engine(), make_engine(tp=2)]
    assert [hit(engine, prompt(40)) for engine in engines] == [0, 32, 0]
    assert "use the same VLLM_BATCH_INVARIANT" in only_warning(engines[0])


def test_a_backend_that_takes_no_connector(make_engine, pool_name, monkeypatch):
    monkeypatch.setattr(model.RigBackend, "supports_kv_connector", lambda: False)
    assert_serves_without_the_cache(make_engine(), pool_name, "FLASH_ATTN does not support KV connectors")


def pool_by(sequence, token):
    def change(config):
        config.model_config.runner_type = "pooling"
        config.model_config.pooler_config = PoolerConfig(seq_pooling_type=sequence, tok_pooling_type=token)

    return change


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda config: setattr(config.parallel_config, "prefill_context_parallel_size", 2), "context parallelism"),
        (lambda config: setattr(config.model_config.hf_config, "is_causal", False), "not causal"),
        (pool_by("MEAN", "ALL"), "this model's pooling"),
        (pool_by("CLS", "ALL"), "this model's pooling"),
        (pool_by("LAST", "STEP"), "this model's pooling"),
        (
            lambda config: setattr(config, "aux_output_config", AuxOutputConfig(enable_return_routed_experts=True)),
            "--enable-return-routed-experts",
        ),
    ],
    ids=["PCP", "bidirectional", "MEAN", "CLS", "STEP", "routed experts"],
)
def test_a_set_up_that_cannot_share(make_engine, pool_name, monkeypatch, change, words, prefix_caching):
    """The stand-in forward pass can only generate, so the connector alone sees the changed configuration."""
    create = worker.KVConnectorFactory.create_connector

    def create_with_change(config, role, kv_cache_config):
        config = copy.copy(config)
        config.model_config = copy.deepcopy(config.model_config)
        config.parallel_config = copy.copy(config.parallel_config)
        change(config)
        if "causal" in words:
            pool_by("LAST", "ALL")(config)
        return create(config, role, kv_cache_config)

    monkeypatch.setattr(worker.KVConnectorFactory, "create_connector", create_with_change)
    assert_serves_without_the_cache(make_engine(prefix_caching=prefix_caching), pool_name, words)


def test_a_configuration_that_we_did_not_see_being_built(make_engine, pool_name, monkeypatch):
    change_in_workers(monkeypatch, lambda rank: delattr(rank.config.model_config, launch.GIVEN_SETTINGS))
    assert_serves_without_the_cache(make_engine(), pool_name, "did not see", "EngineArgs")


def refuse_connectors(config):
    if config.kv_transfer_config:
        raise ValueError("This model does not\nsupport KV transfer.")


def test_a_model_that_refuses_any_connector(make_engine, pool_name, monkeypatch):
    monkeypatch.setitem(model_hooks.MODELS_CONFIG_MAP, "RigForCausalLM", hook(refuse_connectors))
    engine = make_engine()
    assert_serves_without_the_cache(engine, pool_name, "refuses a KV connector here: This model does not support KV")
    assert engine.config.kv_transfer_config is None


def test_an_allocator_that_vllm_refuses_beside_connectors(make_engine, pool_name, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert_serves_without_the_cache(make_engine(), pool_name, "expandable_segments")


def test_a_refusal_that_is_not_about_us_is_vllms_own(make_engine, monkeypatch):
    monkeypatch.setitem(model_hooks.MODELS_CONFIG_MAP, "RigForCausalLM", hook(refuse_connectors))
    beside_another = multi_connector(("MooncakeShmConnector", {}), ("ExampleConnector", {}))
    with pytest.raises(ValueError, match="support KV transfer"):
        make_engine(connector=beside_another)
    with pytest.raises(ValueError, match="must be divisible by tensor parallel size"):
        make_engine(tp=3, connector="MooncakeShmConnector", shape="hybrid")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("is_encoder_decoder", True, "encoder-decoder"),
        ("architecture", "Step5ForCausalLM", "Step5ForCausalLM"),
        ("architecture", "DeepseekV41ForCausalLM", "with pipeline or prefill context parallelism"),
    ],
)
def test_a_refusal_that_would_come_after_the_configuration(make_engine, pool_name, monkeypatch, name, value, words):
    refusal = launch._later_refusal

    def refusal_of_changed_model(config):
        with mock.patch.object(ModelConfig, name, property(lambda _: value)):
            return refusal(config)

    monkeypatch.setattr(launch, "_later_refusal", refusal_of_changed_model)
    engine = make_engine(pp=2)
    assert_serves_without_the_cache(engine, pool_name, words)
    assert engine.connector is None


@pytest.mark.parametrize(
    ("options", "capabilities", "expected"),
    [
        ({"cache_dtype": "fp8"}, [(9, 0), (9, 0)], 32),
        ({"cache_dtype": "fp8"}, [(9, 0), (10, 0)], 0),
        ({}, [(9, 0), (10, 0)], 32),
        ({"shape": "hybrid"}, [(9, 0), (10, 0)], 32),
        ({"shape": "recurrent"}, [(9, 0), (10, 0)], 32),
    ],
    ids=str,
)
def test_only_quantized_kv_needs_one_kind_of_gpu(make_engine, options, capabilities, expected):
    engines = []
    for capability in capabilities:
        with mock.patch.object(
            type(current_platform), "get_device_capability", return_value=DeviceCapability(*capability)
        ):
            engines.append(make_engine(**options))
    assert [hit(engine, prompt(40)) for engine in engines] == [0, expected]
    assert expected or "kind of GPU is cpu 10.0 here and cpu 9.0 there" in only_warning(engines[1])


def test_we_follow_every_place_where_vllm_turns_prefix_caching_off():
    """A release that adds a place outside the configuration needs a rule in support_checks.py."""
    root = Path(vllm.__file__).parent
    assignment = re.compile(r"\.enable_prefix_caching = False")
    found = {str(file.relative_to(root)) for file in root.rglob("*.py") if assignment.search(file.read_text())}
    in_configuration = {"config/vllm.py", "engine/arg_utils.py", "model_executor/models/config.py", "platforms/cpu.py"}
    with_a_rule = {
        "model_executor/layers/attention/attention.py",
        "model_executor/layers/attention/mla_attention.py",
        "v1/engine/core.py",
    }
    assert "platforms/cpu.py" in found
    assert found - {"benchmarks/forward/main.py"} <= in_configuration | with_a_rule
