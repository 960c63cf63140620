"""The plugin on SGLang's own cache classes. test_servers.py runs these tests in SGLang's environment."""

import functools
import itertools
import json
import logging
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.runtime_context import get_context

from mooncake_conn import Pool
from mooncake_conn.client import CacheClient, ModelCache
from mooncake_conn.errors import SettingError, logger
from mooncake_conn_plugins.common import staging
from mooncake_conn_plugins.sglang import attachment, backend, launch, tree_link
from tests.engine.answers import random_prompt
from tests.engine.counts import wait_until
from tests.engine.segments import block_files, damage
from tests.plugins.streams import Gate, GatedCopier
from tests.sglang.rig import PAGE, Engine, Options, Rank

PROMPT = random_prompt(100)
HIT = 96
SEEDS = itertools.count(100)


@pytest.fixture(scope="module", autouse=True)
def published_arguments():
    with get_context().override_server_args(page_size=PAGE, device="cpu"):
        yield


@pytest.fixture(autouse=True)
def patient_requests(monkeypatch):
    monkeypatch.setattr(tree_link, "WAIT_SECONDS", 120)


def checkpoint(folder, content=b"weights"):
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(content)
    return folder


@pytest.fixture
def make_engine(pool_dir, tmp_path, caplog):
    """Builds engines from the fields of `rig.Options`. They share one new pool."""
    caplog.set_level(logging.INFO, logger.name)
    default_checkpoint = checkpoint(tmp_path / "model")
    with ExitStack() as engines:

        def make(checkpoint=default_checkpoint, settings=None, **options):
            settings = {"directory": str(pool_dir), "capacity": "16MiB", **(settings or {})}
            return engines.enter_context(closing(Engine(Options(checkpoint, settings, **options))))

        yield make


@pytest.fixture
def use_staging(make_engine, monkeypatch):
    """After a call, new engines copy as on a GPU. It returns the gate that holds their side streams while clear."""
    gate = Gate()

    def use():
        monkeypatch.setattr(staging, "make_copier", functools.partial(GatedCopier, gate=gate))
        return gate

    yield use
    gate.set()


@pytest.fixture(params=["direct", "staged"])
def either_copier(request, use_staging):
    if request.param == "staged":
        use_staging()


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.name == logger.name and each.levelno > logging.INFO]


# What is shared.


@pytest.mark.parametrize("kind", ["plain", "window", "mla"])
@pytest.mark.parametrize(("writer_tp", "reader_tp"), [(1, 1), (2, 2), (1, 4), (4, 2), (8, 1), (2, 8)])
def test_a_second_engine_hits_at_any_parallel_size(make_engine, either_copier, caplog, kind, writer_tp, reader_tp):
    assert make_engine(kind=kind, tp=writer_tp).hit(PROMPT) == 0
    assert make_engine(kind=kind, tp=reader_tp).hit(PROMPT) == HIT
    assert not warnings(caplog)


@pytest.mark.parametrize(("kind", "tp", "num_parts"), [("plain", 2, 2), ("plain", 8, 4), ("mla", 4, 1)])
def test_ranks_that_hold_the_same_heads_store_them_once(make_engine, pool_dir, kind, tp, num_parts):
    make_engine(kind=kind, tp=tp).hit(PROMPT)
    assert len(block_files(pool_dir)) == num_parts * HIT // PAGE


@pytest.mark.parametrize("kind", ["plain", "window"])
@pytest.mark.parametrize("tree", ["rust", "python"])
def test_chunks_and_output_are_shared_and_extend_a_local_hit(make_engine, either_copier, monkeypatch, kind, tree):
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", tree)
    conversation = random_prompt(300)
    make_engine(kind=kind).hit(conversation[:200], output=conversation[200:260], chunk=64)
    reader = make_engine(kind=kind)
    assert reader.hit(conversation[:70]) == 64
    assert reader.serve(conversation) == 256 - 64


def test_a_window_needs_only_its_last_pages(make_engine, pool_dir):
    engine = make_engine(kind="window")
    engine.hit(PROMPT)
    full_bytes, window_bytes = 2 * 4 * 8 * 4 * PAGE, 4 * 4 * 8 * 4 * PAGE
    assert len(block_files(pool_dir)) == 6 + 3
    assert engine.hit(PROMPT) == HIT
    assert engine.count("load_bytes") == 6 * full_bytes + 3 * window_bytes


def test_eviction_takes_the_tail_first(make_engine):
    engine = make_engine(settings={"capacity": "1MiB"})
    document = random_prompt(50 * PAGE + 1)
    engine.hit(document, chunk=10 * PAGE)
    assert engine.hit(document) == 50 * PAGE
    for seed in (1, 2):
        engine.hit(random_prompt(20 * PAGE + 1, seed))
    assert 0 < engine.hit(document) < 50 * PAGE


def test_a_head_that_the_pool_has_lost_is_saved_with_the_next_turn(make_engine, pool_dir):
    writer = make_engine()
    writer.hit(PROMPT)
    with Pool(directory=pool_dir) as pool:
        pool.clear()
    longer = random_prompt(150)
    assert writer.serve(longer) == 0
    assert make_engine().hit(longer) == 144


def test_another_pool_hits_through_a_tier(make_engine, pool_name, tmp_path):
    tiers = [f"file://{tmp_path}/tier?timeout=60"]
    writer = make_engine(tp=2, settings={"tiers": tiers})
    writer.hit(PROMPT)
    wait_until(lambda: writer.count(f"tier_written_blocks file://{tmp_path}/tier") == 12, "the tier")
    assert make_engine(tp=2, settings={"tiers": tiers, "pool": pool_name}).hit(PROMPT) == HIT


# What is not.


def test_salts_and_extra_keys_never_cross(make_engine):
    engine = make_engine()
    variants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    assert [engine.hit(PROMPT, **fields) for fields in variants] == [0] * 4
    assert [engine.hit(PROMPT, **fields) for fields in variants] == [HIT] * 4


def flood(engine, **fields):
    for _ in range(30):
        assert engine.hit(random_prompt(100, next(SEEDS)), **fields) == 0


def retain(seconds):
    return lambda request: setattr(request.sampling_params, "custom_params", {"retain_seconds": seconds})


@pytest.mark.parametrize("salt", ["quiet", "sglang-mm-v1:which SGLang rewrites"])
def test_a_tenant_keeps_its_share_and_can_be_erased(make_engine, pool_dir, salt):
    engine = make_engine(settings={"capacity": "1MiB"})
    assert [engine.hit(PROMPT, cache_salt=salt) for _ in range(2)] == [0, HIT]
    flood(engine, cache_salt="loud")
    assert engine.hit(PROMPT, cache_salt=salt) == HIT

    def report(*words):
        line = [sys.executable, "-m", "mooncake_conn", *words, "--directory", pool_dir, "--salt", salt, "--json"]
        return json.loads(subprocess.check_output(line))

    assert report("status")["pools"][0]["tenants"][0]["hit_tokens"] == 2 * HIT
    assert report("clear", "--yes")["blocks"] == HIT // PAGE
    assert engine.hit(PROMPT, cache_salt=salt) == 0


@pytest.mark.parametrize("is_in_sglangs_cache", [False, True])
def test_a_retained_session_outlasts_a_flood_until_its_time_is_up(make_engine, skip_time, is_in_sglangs_cache):
    engine = make_engine(settings={"capacity": "1MiB"})
    if is_in_sglangs_cache:
        engine.serve(PROMPT)
    engine.serve(PROMPT, edit=retain(60))
    flood(engine)
    assert engine.hit(PROMPT) == HIT
    skip_time(60)
    flood(engine)
    assert engine.hit(PROMPT) == 0


def test_a_hit_in_sglangs_own_cache_counts_as_a_use(make_engine, skip_time):
    engine = make_engine(settings={"ttl": "1h"})
    for _ in range(2):
        engine.serve(PROMPT)
        skip_time(3000)
    assert engine.hit(PROMPT) == HIT
    skip_time(3600)
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, HIT]


@pytest.mark.parametrize(
    ("reason", "request_options"),
    [
        ("adapter", {"lora_id": "id"}),
        ("adapter", {"extra_key": "id"}),
        ("media", {"token_type_ids": [1] * len(PROMPT)}),
        ("media", {"edit": lambda request: setattr(request, "multimodal_inputs", SimpleNamespace())}),
    ],
)
def test_requests_that_their_tokens_do_not_describe_are_counted(make_engine, pool_dir, caplog, reason, request_options):
    engine = make_engine(tp=2, arguments={"enable_lora": True})
    assert [engine.hit(PROMPT, **request_options) for _ in range(2)] == [0, 0]
    assert not block_files(pool_dir)
    assert engine.count(f"unshared_requests {reason}") == 2
    assert len(warnings(caplog)) == 1
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, HIT]


def test_weights_count_by_content(make_engine, tmp_path, caplog):
    make_engine().hit(PROMPT)
    assert make_engine(checkpoint(tmp_path / "copy")).hit(PROMPT) == HIT
    assert make_engine(checkpoint(tmp_path / "other", b"others!")).hit(PROMPT) == 0
    assert "serve the same checkpoint" in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"config": {"dtype": torch.bfloat16}}, "--dtype"),
        ({"config": {"quantization": "fp8"}}, "--quantization"),
        ({"config": {"hf_config": SimpleNamespace(to_dict=lambda: {"rope_theta": 1})}}, "--json-model-override-args"),
        ({"arguments": {"enable_deterministic_inference": True}}, "--enable-deterministic-inference"),
        ({"arguments": {"deepep_dispatcher_output_dtype": "nvfp4"}}, "--deepep-dispatcher-output-dtype"),
        ({"kind": "window"}, "--disable-hybrid-swa-memory"),
    ],
)
def test_a_neighbour_that_differs_is_named_with_sglangs_flag(make_engine, caplog, options, fix):
    make_engine().hit(PROMPT)
    assert make_engine(**options).hit(PROMPT) == 0
    (warning,) = warnings(caplog)
    assert fix in warning


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": "hnd"}, "layout hnd"),
        ({"kind": "subclass"}, "OtherPool"),
        ({"arguments": {"speculative_algorithm": "EAGLE"}}, "--speculative-algorithm"),
        ({"arguments": {"pp_size": 2}}, "--pp-size"),
        ({"arguments": {"forward_hooks": [{"hook_factory": "steering:make"}]}}, "--forward-hooks"),
        ({"arguments": {"enable_unified_cache_external_linker": True}}, "--enable-unified-cache-external-linker"),
        ({"config": {"hf_text_config": SimpleNamespace(rope_parameters={"rope_type": "longrope"})}}, "LongRoPE"),
        ({"config": {"is_generation": False}}, "not a decoder"),
        ({"config": {"loader": object()}}, "model_id"),
        ({"load_start_ns": 1}, "changed after loading began"),
        ({"config": {"missing_method": "begin_weight_update"}}, "begin_weight_update"),
    ],
)
def test_an_engine_in_doubt_serves_without_us_and_warns_once(make_engine, pool_dir, caplog, options, cause):
    engine = make_engine(tp=2, **options)
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, 0]
    assert not block_files(pool_dir)
    (warning,) = warnings(caplog)
    assert "serves without the cache" in warning and cause in warning


def test_a_missing_hook_for_requests_keeps_the_engine_out(make_engine, monkeypatch, caplog):
    monkeypatch.delattr(UnifiedCacheLinkerWrapper, "offload_nodes")
    engine = make_engine()
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, 0]
    assert "offload_nodes" in warnings(caplog)[0]


def test_another_release_gets_sglangs_own_tree(monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    monkeypatch.setattr(logger, "filters", [])
    monkeypatch.setattr(backend, "default_radix_cache_factory", lambda context: "its tree")
    assert backend.build_tree(SimpleNamespace(tp_rank=0), time.time_ns()) == "its tree"
    assert "SGLang 1.1.0" in warnings(caplog)[0]


def test_model_id_vouches_for_any_loader(make_engine):
    options = {"config": {"loader": object()}, "settings": {"model_id": "v1"}}
    assert [make_engine(**options).hit(PROMPT) for _ in range(2)] == [0, HIT]


# Weights that change.


def test_engines_that_load_the_same_update_share_again(make_engine, tmp_path):
    update = {"model_path": str(checkpoint(tmp_path / "new", b"updated")), "flush_cache": True}
    first, second, unchanged = make_engine(tp=2), make_engine(), make_engine()
    first.hit(PROMPT)
    first.update("update_weights_from_disk", **update)
    second.update("update_weights_from_disk", **update)
    assert [first.hit(PROMPT), second.hit(PROMPT)] == [0, HIT]
    other_prompt = random_prompt(100, seed=1)
    assert [first.hit(other_prompt), unchanged.hit(other_prompt)] == [0, 0]


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("update_weights_from_disk", {"flush_cache": False}),
        ("update_weights_from_disk", {"flush_cache": True, "failing_rank": 1}),
        ("update_weights_from_disk", {"flush_cache": True, "model_path": "/"}),
        ("update_weights_from_tensor", {}),
        ("update_weights_from_distributed", {}),
        ("update_weights_from_ipc", {}),
        ("begin_weight_update", {}),
        ("plugin_weight_update", {}),
        ("release_memory_occupation", {"tags": None}),
        ("release_memory_occupation", {"tags": ["weights"]}),
        ("check_weights", {"action": "reset_tensors"}),
    ],
)
def test_any_other_change_ends_the_sharing_for_good(make_engine, pool_dir, caplog, method, fields):
    engine = make_engine(tp=2)
    engine.hit(PROMPT)
    files = block_files(pool_dir)
    engine.update(method, **fields)
    assert engine.hit(PROMPT) == 0
    engine.update("update_weights_from_disk", flush_cache=True)
    assert engine.hit(random_prompt(200)) == 0
    assert block_files(pool_dir) == files
    (warning,) = warnings(caplog)
    assert "Restart it" in warning


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_write_in_one_ranks_process_ends_the_sharing(make_engine, pool_dir, caplog, is_updated):
    engine = make_engine(tp=2, arguments={"enable_custom_logit_processor": True})
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, HIT]
    files = block_files(pool_dir)
    engine.ranks[1].runner.model.weight[200, 3] += 1
    if is_updated:
        engine.update("update_weights_from_disk", flush_cache=True)
    assert [engine.hit(random_prompt(100, seed)) for seed in (0, 1)] == [0, 0]
    assert block_files(pool_dir) == files
    (warning,) = warnings(caplog)
    assert "changed in place, in weight" in warning


def test_an_update_finds_no_save_under_way(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(tp=2)
    gate.clear()
    engine.serve(PROMPT, settle=False)
    assert engine.on_all(lambda rank: len(rank.tree.linker.pending_offloads)) == [1, 1]
    engine.update("release_memory_occupation", tags=["kv_cache"])
    assert engine.on_all(lambda rank: len(rank.tree.linker.pending_offloads)) == [0, 0]


def test_an_update_that_other_attention_groups_may_have_failed_ends_the_sharing(make_engine, caplog):
    engine = make_engine(tp=2, arguments={"tp_size": 4, "attn_dp_size": 2})
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, HIT]
    engine.update("update_weights_from_disk", flush_cache=True)
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, 0]
    assert "Restart it" in warnings(caplog)[0]


def queue_without_waiting(rank):
    """As SGLang does with the requests that it retracts for a pause."""
    rank.tree.linker.prefetch(rank.new_request("retracted", PROMPT))
    return len(rank.tree.linker.prefetches)


def what_blocks_a_flush(rank):
    return len(rank.tree.linker.prefetches), rank.tree.full_protected_size()


@pytest.mark.parametrize("is_in_pool", [False, True])
def test_an_update_finds_no_lookup_under_way(make_engine, tmp_path, is_in_pool):
    engine = make_engine(tp=2, settings={"tiers": [f"file://{tmp_path}/tier?timeout=60"]})
    if is_in_pool:
        engine.hit(PROMPT)
        engine.on_all(Rank.flush)
    assert engine.on_all(queue_without_waiting) == [1, 1]
    engine.update("release_memory_occupation", tags=["kv_cache"])
    assert engine.on_all(what_blocks_a_flush) == [(0, 0)] * 2


def test_a_load_ends_while_the_scheduler_is_paused(make_engine):
    make_engine().hit(PROMPT)
    engine = make_engine(tp=2)
    assert engine.on_all(queue_without_waiting) == [1, 1]

    def step_while_paused(rank):
        scheduler = Scheduler.__new__(Scheduler)
        scheduler.tree_cache = rank.tree
        attachment.connect(scheduler)
        scheduler.process_paused_linker_io()
        return what_blocks_a_flush(rank)

    assert engine.on_all(step_while_paused) == [(0, 0)] * 2
    assert engine.count("hit_tokens") == HIT


def test_calls_that_keep_the_weights_keep_the_sharing(make_engine):
    engine = make_engine()
    engine.hit(PROMPT)
    engine.update("release_memory_occupation", tags=["kv_cache"])
    engine.update("check_weights", action="checksum")
    engine.update("get_weights_by_name")
    assert engine.hit(PROMPT) == HIT


# Faults.


@pytest.mark.parametrize("part", [0, -1])
def test_damage_on_one_rank_recomputes_on_all_and_heals(make_engine, either_copier, pool_dir, part):
    engine = make_engine(tp=2)
    engine.hit(PROMPT)
    damage(block_files(pool_dir)[part])
    assert engine.hit(PROMPT) == 0
    assert engine.count("failed_loads damaged") == 1
    assert engine.hit(PROMPT) == HIT


def test_a_slow_load_is_computed_instead(make_engine, use_staging, monkeypatch):
    make_engine(tp=2).hit(PROMPT)
    gate = use_staging()
    monkeypatch.setattr(tree_link, "WAIT_SECONDS", 0)
    engine = make_engine(tp=2)
    gate.clear()
    assert engine.serve(PROMPT, settle=False) == 0
    gate.set()
    engine.on_all(Rank.settle)
    assert (engine.count("failed_loads cancelled"), engine.count("hit_tokens")) == (1, 0)
    assert engine.serve(PROMPT) == 0  # The late copy has not touched what was computed.


def test_the_scheduler_never_waits_for_the_device_to_tell_a_copys_slots(make_engine, monkeypatch):
    device = SimpleNamespace(is_done=False, num_waits=0)

    def wait(_):
        device.is_done = True
        device.num_waits += 1

    monkeypatch.setattr(torch.cpu.Event, "query", lambda _: device.is_done)
    monkeypatch.setattr(torch.cpu.Event, "synchronize", wait)
    engine = make_engine(tp=2)
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    engine.serve(PROMPT, settle=False)
    assert (engine.on_all(lambda rank: len(rank.tree.linker.pending_offloads)), device.num_waits) == ([1, 1], 0)
    engine.on_all(lambda rank: rank.tree.reset())  # A flush does wait.
    assert engine.hit(PROMPT) == HIT


def test_a_hit_that_finds_no_slots_is_counted(make_engine):
    make_engine().hit(PROMPT)
    engine = make_engine()

    def queue_on_a_full_device(rank):
        allocator = rank.tree.token_to_kv_pool_allocator
        allocator.alloc(allocator.available_size())
        return rank.queue(rank.new_request("0", PROMPT))

    assert engine.on_all(queue_on_a_full_device) == [0]
    assert engine.count("failed_loads cancelled") == 1


def test_a_flush_waits_for_the_saves_under_way(make_engine, use_staging):
    gate = use_staging()
    engine = make_engine(tp=2)
    gate.clear()
    engine.serve(PROMPT, settle=False)
    engine.on_all(lambda rank: rank.tree.reset())
    gate.set()
    assert engine.hit(PROMPT) == HIT


@pytest.mark.parametrize("method", ["match", "plan_save", "end_save"])
def test_an_error_on_the_leader_leaves_the_ranks_in_step(make_engine, monkeypatch, caplog, method):
    engine = make_engine(tp=2)
    monkeypatch.setattr(ModelCache, method, lambda *_, **__: 1 / 0)
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, 0]
    assert "ZeroDivisionError" in warnings(caplog)[-1]


def test_an_error_in_joining_leaves_the_engine_serving(make_engine, monkeypatch, pool_dir, caplog):
    monkeypatch.setattr(CacheClient, "register", lambda *_, **__: 1 / 0)
    engine = make_engine(tp=2)
    assert [engine.hit(PROMPT) for _ in range(2)] == [0, 0]
    assert not block_files(pool_dir)
    assert "ZeroDivisionError" in warnings(caplog)[-1]


# Arguments.


@pytest.mark.parametrize("config", [{"linker_extra_config": {"capacity": "1 GiB"}}, {"capacity": "1 GiB"}])
def test_settings_are_read_nested_or_bare(config):
    assert launch.read_settings(config).capacity == 1 << 30


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"linker_extra_config": {"capacty": "1GiB"}}, "'capacity'"),
        ({"linker_extra_config": {}, "load_mode": "layer_wise"}, "nothing else"),
        ({"linker_extra_config": "8GiB"}, "as in"),
    ],
)
def test_wrong_settings_name_the_fix(config, message):
    with pytest.raises(SettingError, match=message):
        launch.read_settings(config)


@pytest.mark.parametrize(
    ("arguments", "page_size"),
    [({}, 16), ({"page_size": 64}, 64), ({"pp_size": 2}, None), ({"uses_mamba_radix_cache": True}, None)],
)
def test_the_page_size_is_chosen_only_where_it_helps(arguments, page_size):
    server_args = sglang.ServerArgs(model_path="dummy")
    launch.declare_resolution(server_args, "test", **arguments)
    launch.prepare(server_args)
    assert launch.resolving_view(server_args).page_size == page_size
