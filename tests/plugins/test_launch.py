"""Selecting the connector does not widen what clients may send."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig
from vllm.config import KVTransferConfig
from vllm.config.utils import replace
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from mooncake_conn import SettingError
from tests.plugins.rig import RELEASE, multi_connector
from tests.plugins.rig.model import transfer_fields

pytestmark = pytest.mark.every_release

OURS = "MooncakeShmConnector"


@pytest.fixture
def make_config(tmp_path, monkeypatch):
    """Returns the configuration of an engine for a model that takes images."""
    monkeypatch.setattr(type(current_platform), "check_and_update_config", id)  # On 0.35 it wants Triton.
    config = LlavaConfig(vision_config=CLIPVisionConfig(), text_config=LlamaConfig(num_hidden_layers=1))
    config.architectures = ["RigMediaForCausalLM"]
    config.save_pretrained(tmp_path)

    def make(transfer, form=KVTransferConfig, **arguments):
        arguments |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 256}
        engine_args = EngineArgs(str(tmp_path), kv_transfer_config=form(**transfer), **arguments)
        return engine_args.create_engine_config()

    return make


def media_doors(config):
    multimodal = config.model_config.multimodal_config
    return multimodal.enable_mm_embeds, multimodal.allow_missing_mm_embeddings


def beside(role):
    transfer = multi_connector((OURS, {}), ("ExampleConnector", {}))
    transfer["kv_connector_extra_config"]["connectors"][1]["kv_role"] = role
    return transfer


@pytest.mark.parametrize(
    ("transfer", "arguments", "expected"),
    [
        (transfer_fields(OURS, {}, "kv_both"), {}, (False, False)),
        (transfer_fields(OURS, {}, "kv_consumer"), {}, (False, False)),
        (transfer_fields(OURS, {}, "kv_producer"), {}, (False, False)),
        (transfer_fields(OURS, {}), {"enable_mm_embeds": True}, (True, False)),
        (multi_connector((OURS, {})), {}, (False, False)),
        (multi_connector((multi_connector((OURS, {})), {})), {}, (False, False)),
        (beside("kv_producer"), {}, (False, False)),
        (beside("kv_consumer"), {}, (True, True)),
        (transfer_fields("ExampleConnector", {}), {}, (True, True)),
    ],
    ids=[
        "both",
        "consumer",
        "producer",
        "own flag",
        "nested",
        "deep",
        "beside a producer",
        "beside a consumer",
        "not us",
    ],
)
def test_only_the_user_or_another_connector_allows_media_embeddings(make_config, transfer, arguments, expected):
    config = make_config(transfer, **arguments)
    assert media_doors(config) == expected
    assert media_doors(replace(config)) == expected  # The core and the workers build it again.
    assert config.kv_transfer_config.kv_role == transfer["kv_role"]


@pytest.mark.skipif(RELEASE < 36, reason="earlier releases take them with or without a connector")
@pytest.mark.parametrize(
    ("transfer", "expected"),
    [
        (transfer_fields(OURS, {}), None),
        (multi_connector((multi_connector((OURS, {})), {})), None),
        (beside("kv_consumer"), [7, 8, 9]),
        (transfer_fields("ExampleConnector", {}), [7, 8, 9]),
    ],
    ids=["alone", "deep", "beside another", "not us"],
)
def test_only_another_connector_lets_token_ids_replace_a_chat(make_config, transfer, expected):
    from vllm.renderers.online_renderer import _reused_prompt_token_ids

    renderer = SimpleNamespace(config=make_config(transfer), validate_token_ids=lambda *_, **__: None)
    request = SimpleNamespace(kv_transfer_params={"prompt_token_ids": [7, 8, 9]})
    assert _reused_prompt_token_ids(request, renderer) == expected


def test_a_dictionary_selects_us_as_vllms_own_class_does(make_config, monkeypatch):
    config = make_config(transfer_fields(OURS, {}), dict, enable_prefix_caching=False)
    assert media_doors(config) == (False, False)
    assert config.model_config.mooncake_conn_user_disabled_caching
    with pytest.raises(SettingError, match="capcity"):
        make_config(transfer_fields(OURS, {"capcity": "1GiB"}), dict)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert make_config(transfer_fields(OURS, {}), dict).kv_transfer_config is None


def test_the_same_holds_when_vllm_does_not_load_our_entry_point(make_config, tmp_path):
    transfer = transfer_fields(OURS, {}) | {"kv_connector_module_path": "mooncake_conn_plugins.vllm.connector"}
    script = """if True:
        import json, sys
        import tests.plugins.rig
        from vllm.config import KVTransferConfig
        from vllm.engine.arg_utils import EngineArgs
        from vllm.platforms import current_platform
        type(current_platform).check_and_update_config = id
        transfer = KVTransferConfig(**json.loads(sys.argv[2]))
        options = {"skip_tokenizer_init": True, "max_model_len": 256, "enable_prefix_caching": False}
        assert "mooncake_conn_plugins.vllm.launch" not in sys.modules
        model = EngineArgs(sys.argv[1], kv_transfer_config=transfer, **options).create_engine_config().model_config
        multimodal = model.multimodal_config
        print(multimodal.enable_mm_embeds, multimodal.allow_missing_mm_embeddings, end=" ")
        print(model.mooncake_conn_user_disabled_caching)
    """
    command = [sys.executable, "-c", script, tmp_path, json.dumps(transfer)]
    output = subprocess.check_output(command, env=os.environ | {"VLLM_PLUGINS": ""}, text=True)
    assert output.splitlines()[-1] == "False False True"
