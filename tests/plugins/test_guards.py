"""Every name that a guard uses exists in vLLM's real classes, and an engine that lacks one does not share."""

import ast
import importlib.util
from pathlib import Path

import pytest
import vllm
from vllm.config import KVEventsConfig, LoRAConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_manager import KVCacheManager

from mooncake_conn_plugins.vllm import compat, patches
from mooncake_conn_plugins.vllm.connector import MooncakeShmConnector
from tests.plugins.rig import RELEASE, worker
from tests.plugins.support import assert_serves_without_the_cache, only_warning, segments

pytestmark = pytest.mark.every_release

TABLE = {name: entry for name, entry in vars(patches).items() if name.isupper() and hasattr(entry, "owner")}
if not compat.RESERVES_FOR_PARKED:
    del TABLE["PARKED_RESERVATIONS"]
if RELEASE < 35:
    del TABLE["LORA_EMBEDDINGS"]
ROOT = Path(vllm.__file__).parent.parent


def parse_module(name):
    path = ROOT / name.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())


def attributes_of(module_name, class_name):
    """What a class and its bases define. It reads their source, since most of vLLM's workers need a GPU to import."""
    module = parse_module(module_name)
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom) and class_name in [alias.name for alias in node.names]:
            package = module_name.rpartition(".")[0]
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return attributes_of(source, class_name) if source.startswith("vllm") else set()
    names = set()
    for definition in module.body:
        if isinstance(definition, ast.ClassDef) and definition.name == class_name:
            names |= {each.name for each in definition.body if isinstance(each, ast.FunctionDef)}
            names |= {each.target.id for each in definition.body if isinstance(each, ast.AnnAssign)}
            for node in ast.walk(definition):
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                    names.add(node.attr)
            for base in definition.bases:
                names |= attributes_of(module_name, base.id) if isinstance(base, ast.Name) else set()
    return names


@pytest.mark.parametrize("name", sorted(TABLE.keys() - {"KV_SCALES", "ACCEPTS_TOKEN_IDS"}))
def test_vllms_own_class_has_each_name(name):
    entry = TABLE[name]
    wanted = {each.partition(".")[0] for each in entry.names}
    assert wanted - attributes_of(*entry.owner.split(":")) == set()


def test_vllms_own_objects_have_each_field():
    import torch
    from vllm.model_executor.layers.attention.attention import set_default_quant_scales

    layer = torch.nn.Module()
    set_default_quant_scales(layer, register_buffer=True)
    for fields, target in (
        (patches.KV_SCALES, layer),
        (patches.LORA_SETTINGS, LoRAConfig()),
        (patches.MULTIMODAL_SETTINGS, MultiModalConfig()),
    ):
        assert tuple(fields.read(target)) == fields.names


WRAPPED = [
    (worker.Worker, "get_model"),
    (worker.Worker, "get_draft_model"),
    (worker.LoraManager, "add_adapter"),
    (worker.AdapterManager, "list_adapters"),
]


@pytest.mark.parametrize(("owner", "name"), WRAPPED, ids=lambda each: getattr(each, "__name__", each))
def test_a_worker_that_lacks_a_method_does_not_share(make_engine, pool_name, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    engine = make_engine({"model_id": "vouched for"}, lora=True)
    assert_serves_without_the_cache(engine, pool_name, "this vLLM has no", name)


def test_a_cache_manager_that_lacks_its_reset_does_not_share(make_engine, pool_name, monkeypatch):
    monkeypatch.delattr(KVCacheManager, "reset_prefix_cache")
    engine = make_engine()
    assert engine.generate(list(range(40))).finish_reason == "length"
    assert "has no KVCacheManager.reset_prefix_cache" in only_warning(engine)
    assert segments(pool_name) == []


def test_a_scheduler_that_keeps_its_cache_manager_to_itself_does_not_share(make_engine, pool_name, monkeypatch):
    monkeypatch.setattr(MooncakeShmConnector, "bind_kv_cache_manager", lambda *arguments: None)
    assert_serves_without_the_cache(make_engine(), pool_name, "KV cache manager")


def test_a_wrapped_method_does_not_hide_a_later_patch_of_its_class(make_engine, monkeypatch):
    engine = make_engine(lora=True)
    monkeypatch.setattr(worker.LoraManager, "add_adapter", lambda manager, request: "the user's")
    monkeypatch.setattr(KVCacheManager, "allocate_slots", lambda manager, request: "the user's")
    assert engine.workers[0].model_runner.lora_manager.add_adapter(LoRARequest("a", 1, "a")) == "the user's"
    assert engine.scheduler.kv_cache_manager.allocate_slots(None) == "the user's"


@pytest.mark.parametrize(
    "name",
    [
        "ENGINE_CORE",
        "SCHEDULER",
        "EVENT_METADATA",
        "LORA_MANAGER",
        "CHECKED_SETTINGS",
        "CALL_WORKERS",
        "WAITING_BLOCKS",
        *(name for name in TABLE if name.endswith("RESERVATIONS")),
    ],
)
def test_an_engine_that_lacks_a_field_does_not_share(make_engine, pool_name, monkeypatch, name):
    monkeypatch.setattr(patches, name, TABLE[name]._replace(names=("renamed",)))
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine = make_engine(lora=True, engine_args={"kv_events_config": events})
    assert_serves_without_the_cache(engine, pool_name, "this vLLM has no", "renamed")
