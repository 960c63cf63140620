"""Every setting of vLLM is classified, and one that is not known to be harmless keeps engines apart."""

import dataclasses
import inspect

import pytest
from vllm import PoolingParams, envs
from vllm.config import ECTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.request import Request

from mooncake_conn_plugins.vllm import settings_table, user_settings
from mooncake_conn_plugins.vllm.settings_table import Effect
from mooncake_conn_plugins.vllm.user_settings import effect_of
from tests.plugins.rig import RELEASE, Media, prompt
from tests.plugins.support import faults, hit, only_warning, serve

pytestmark = pytest.mark.every_release


def test_this_release_has_no_setting_that_the_table_lacks():
    """Read what each name that this lists does in vLLM, and add it to settings_table.py."""
    args = AsyncEngineArgs(ec_transfer_config=ECTransferConfig(), model_loader_extra_config={})
    names = [name for name, _, _ in user_settings.walk_arguments(args)] + list(envs.environment_variables)
    for prefix, kind in {"request": Request, "lora_request": LoRARequest, "pooling_params": PoolingParams}.items():
        names += [f"{prefix}.{name}" for name in inspect.signature(kind).parameters]
    assert len(names) > len(dataclasses.fields(args))
    assert [name for name in names if effect_of(name) is None] == []


def test_defaults_add_nothing_to_an_identity(monkeypatch):
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "highest")
    flags = [
        "--model",
        "m",
        "--max-num-seqs",
        "3",
        "--hf-token",
        "secret",
        "--model-loader-extra-config.concurrency",
        "4",
    ]
    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    for args in (AsyncEngineArgs(), AsyncEngineArgs.from_cli_args(parsed)):
        assert user_settings.of_engine(args) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("worker_cls", "trainer.Worker"),
        ("worker_extension_cls", "trainer.Extension"),
        ("additional_config", {"token": "secret"}),
        ("model_class_overrides", {"Other": "trainer:Model"}),
        ("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random"),
    ],
)
def test_a_setting_that_changes_kv_keeps_engines_apart(make_engine, monkeypatch, name, value):
    plain = make_engine()
    if name.isupper():
        monkeypatch.setenv(name, value)
    first, second = (make_engine(engine_args={} if name.isupper() else {name: value}) for _ in range(2))
    assert [hit(engine, prompt(40)) for engine in (plain, first, second)] == [0, 0, 32]
    assert f"setting {name} is digest " in only_warning(first) and "secret" not in only_warning(first)


@pytest.fixture
def forget(monkeypatch):
    """Takes a name out of the table, as if it were new in this release."""

    def clear_caches():
        effect_of.cache_clear()
        user_settings.fields_that_may_change_kv.cache_clear()

    def remove(name):
        harmless = settings_table.TABLE[Effect.HARMLESS].split()
        harmless.remove(name)
        monkeypatch.setitem(settings_table.TABLE, Effect.HARMLESS, " ".join(harmless))
        clear_caches()

    yield remove
    clear_caches()


def test_an_unknown_setting_keeps_engines_apart_and_is_named_without_its_value(make_engine, forget):
    forget("hf_token")
    engines = [make_engine(engine_args={"hf_token": token}) for token in ("secret-1", "secret-1", "secret-2", None)]
    assert [hit(engine, prompt(40)) for engine in engines] == [0, 32, 0, 0]
    assert "The setting hf_token is unknown" in only_warning(engines[0])
    assert not any("secret" in line for engine in engines for line in engine.messages())


def test_an_unknown_field_keeps_requests_apart(make_engine, forget):
    forget("request.priority")
    engine = make_engine()
    reused = []
    for priority in (1, 1, 2, 0):
        engine.reset_prefix_cache()
        result = engine.add(prompt(40))
        result.request.priority = priority
        engine.run()
        reused.append(result.reused)
    assert reused == [0, 32, 0, 0]
    assert "request.priority is unknown" in only_warning(engine)


@pytest.mark.parametrize("name", ["enable_moe_shared_loras", *["enable_lora_embedding_modules"] * (RELEASE >= 35)])
def test_a_setting_of_adapters_keeps_only_their_requests_apart(make_engine, tmp_path, name):
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    lora = LoRARequest("a", 1, str(tmp_path))
    engines = [make_engine(lora=True, engine_args={name: value}) for value in (False, True, True)]
    assert [hit(engine, prompt(40), lora=lora) for engine in engines] == [0, 0, 32]
    assert [hit(engine, prompt(40)) for engine in engines] == [0, 32, 32]
    assert hit(engines[0], prompt(40), lora=LoRARequest("a", 2, str(tmp_path), is_3d_lora_weight=True)) == 0


def test_a_name_that_a_client_has_used_is_no_longer_trusted(make_engine):
    """vLLM's own caches would give the client's medium to a request that brings the one with that content."""
    engine, neighbour = make_engine(), make_engine()
    serve(engine, prompt(100), media=[Media(40, 20, "dog", identifier="cat")])
    assert hit(engine, prompt(100), media=[Media(40, 20, "cat")]) == 32
    assert hit(neighbour, prompt(100), media=[Media(40, 20, "cat")]) == 32
    assert hit(engine, prompt(100), media=[Media(40, 20, "cat")]) == 32
    assert faults(engine) == {"unshared_requests media": 3}
