"""What an engine says at start-up, and that it serves rightly when it cannot share."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.utils import _apply_dp_identity_suffix

from mooncake_conn import Pool, SettingError
from mooncake_conn.cli.main import main
from mooncake_conn.client import CacheClient, ModelCache
from mooncake_conn.hashing import ALGORITHMS, CRYPTOGRAPHIC
from mooncake_conn.pool.admin.records import read_records
from mooncake_conn.pool.segments import kernel
from mooncake_conn_plugins import vllm as plugin
from mooncake_conn_plugins.common import layout, staging
from mooncake_conn_plugins.vllm import compat
from mooncake_conn_plugins.vllm.worker import fingerprint, worker
from tests.plugins.rig import Layer, multi_connector, prompt
from tests.plugins.rig import engine as rig_engine
from tests.plugins.support import assert_serves_without_the_cache, gauges, hit, only_warning, segments


def test_one_line_says_what_is_already_there(make_engine, pool_name):
    hit(make_engine({"capacity": "4 MiB"}), prompt(50))
    engine = make_engine(tp=2)
    assert hit(engine, prompt(50)) == 48
    assert engine.messages() == engine.messages("INFO")
    (line,) = engine.messages()
    assert f"pool '{pool_name}' (capacity 4 MiB, sha256 hashes) with 1 other engine and 3 blocks" in line
    assert "kv_load_failure_policy is now 'recompute'" in line


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("seeds", [(None, None), ("4711", "4711"), ("4711", "4712"), ("0", None)], ids=str)
def test_every_block_hits_or_start_up_says_why_not(make_engine, algorithm, seeds):
    first, second = (make_engine(hash_algorithm=algorithm, hash_seed=seed) for seed in seeds)
    shares = seeds[0] == seeds[1] and (algorithm in CRYPTOGRAPHIC or seeds[0])
    warnings = second.messages("WARNING")
    assert (hit(first, prompt(70)), hit(second, prompt(70))) == (0, 64 if shares else 0)
    assert second.messages("WARNING") == warnings
    assert not warnings if shares else "PYTHONHASHSEED" in only_warning(second)
    assert not any("4711" in line.split("pid")[0] or "is 471" in line for line in second.messages())


def test_unreproducible_hashes_get_a_warning_with_both_fixes_and_write_nothing(make_engine, pool_name):
    engine = make_engine(hash_algorithm="xxhash")
    words = ("xxhash", "will not share KV", "--prefix-caching-hash-algo sha256", "same PYTHONHASHSEED")
    assert_serves_without_the_cache(engine, pool_name, *words)
    assert (engine.messages("INFO"), gauges(engine)["unreproducible"]) == ([], 1)
    with Pool(pool_name) as pool:
        (record,) = read_records(pool._store.attach())
    assert record.is_live and record.engine["reproducible"] is False


def test_an_unknown_algorithm_counts_as_non_cryptographic(make_engine, pool_name, monkeypatch):
    monkeypatch.setattr("mooncake_conn.hashing.CRYPTOGRAPHIC", {"sha256"})
    monkeypatch.delitem(ALGORITHMS, "sha256_cbor")
    engine = make_engine(hash_algorithm="sha256_cbor")
    assert_serves_without_the_cache(engine, pool_name, "sha256_cbor is not known to be collision resistant")


def test_unreproducible_hashes_can_stop_start_up(make_engine):
    with pytest.raises(SettingError, match="xxhash is not collision resistant.*does not start"):
        make_engine({"on_unreproducible": "error"}, hash_algorithm="xxhash")
    assert make_engine({"on_unreproducible": "error"}, hash_algorithm="xxhash", hash_seed="1").messages("INFO")


def test_the_effective_seed_is_read_after_vllm_has_resolved_it(make_engine, monkeypatch):
    seen = []
    real = compat.effective_seed
    monkeypatch.setattr(compat, "effective_seed", lambda: seen.append(real()) or seen[-1])
    with mock.patch.object(kv_cache_utils, "resolve_none_hash_seed", return_value="chosen late"):
        late = make_engine()
    assert seen == []  # Until now vLLM would have reported its default.
    told = make_engine(hash_seed="chosen late")
    assert [hit(engine, prompt(40)) for engine in (late, told, late, make_engine())] == [0, 32, 32, 0]
    assert seen == ["chosen late", "chosen late", "vllm-none-hash"]
    assert not any("chosen late" in line for line in late.messages() + told.messages())


def test_a_seed_that_turns_out_random_stops_sharing(make_engine, pool_name):
    with mock.patch.object(kv_cache_utils, "resolve_none_hash_seed", return_value="ab" * 32):
        engine = make_engine()
    assert (hit(engine, prompt(40)), segments(pool_name), gauges(engine)["unreproducible"]) == (0, [], 1)
    assert "will not share KV" in engine.messages("WARNING")[-1]


@pytest.mark.parametrize(
    ("theirs", "ours", "named"),
    [
        ({}, {"hash_algorithm": "sha256_cbor"}, "hash algorithm is sha256_cbor here and sha256 there"),
        ({}, {"dtype": "bfloat16"}, "dtype is bfloat16 here and float16 there (use the same --dtype)"),
        ({}, {"block_size": 32}, "block size is 32 here and 16 there"),
        ({}, {"layout": "LBNHC"}, "layout is LBNHC here and LBHNC there"),
        ({}, {"backend": "TRITON_ATTN"}, "is TRITON_ATTN here and FLASH_ATTN there"),
        ({}, {"kernel_block_size": 4}, "kernel block"),
        ({}, {"cache_dtype": "fp8"}, "KV cache dtype is fp8 here and auto there"),
        ({"cache_dtype": "fp8"}, {"cache_dtype": "fp8", "kv_scale": 2.0}, "scales"),
        ({}, {"engine_args": {"hf_overrides": {"rms_norm_eps": 0.5}}}, "model config.rms_norm_eps is 0.5 here"),
        ({"speculation": "eagle"}, {"speculation": "eagle", "draft_weights": 1}, "drafter.weights"),
        ({}, {"speculation": "eagle"}, "drafter"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_neighbour_with_the_same_weights_and_another_fact_misses_and_is_named(make_engine, theirs, ours, named):
    first, second = make_engine(**theirs), make_engine(**ours)
    assert [hit(engine, prompt(100)) > 0 for engine in (first, second, second)] == [False, False, True]
    assert named in only_warning(second)


def test_long_rope_follows_the_longest_sequence(make_engine):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 512}
    rope = {"hf_overrides": {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors}}}
    engines = [make_engine(engine_args=rope | {"max_model_len": length}) for length in (256, 512, 1024)]
    assert [hit(engine, prompt(40)) for engine in engines] == [0, 32, 0]
    assert "--max-model-len" in only_warning(engines[2])


def test_long_rope_is_followed_for_each_kind_of_layer():
    def switches(max_model_len):
        ropes = {
            kind: {"rope_type": "longrope", "original_max_position_embeddings": length}
            for kind, length in (("sliding_attention", 256), ("full_attention", 512))
        }
        config = SimpleNamespace(hf_text_config=SimpleNamespace(rope_parameters=ropes), max_model_len=max_model_len)
        return fingerprint._long_rope(config, None)

    assert [switches(length) for length in (256, 512, 1024)] == [False, [True, False], True]


def test_other_weights_miss_without_a_warning(make_engine):
    first, second = make_engine(), make_engine(weights=1)
    assert (hit(first, prompt(40)), hit(second, prompt(40)), second.messages("WARNING")) == (0, 0, [])


def test_a_model_id_on_only_one_engine_of_a_name_is_told_of(make_engine):
    named = {"engine_args": {"served_model_name": "chat"}}
    first, second = make_engine(**named), make_engine({"model_id": "mine"}, **named)
    assert (hit(first, prompt(40)), hit(second, prompt(40))) == (0, 0)
    assert "give every engine the same 'model_id', or none" in only_warning(second)


def test_limits_and_names_are_no_part_of_the_identity(make_engine):
    hit(make_engine(), prompt(40))
    options = {"num_blocks": 50, "max_batch_tokens": 32, "max_seqs": 2, "async_scheduling": True, "lora": True}
    assert hit(make_engine(**options, engine_args={"served_model_name": "other"}), prompt(40)) == 32


def test_a_data_parallel_rank_under_ray_shares(make_engine, monkeypatch):
    make_config = rig_engine.make_config

    def make_ray_config(*arguments):
        config = make_config(*arguments)
        _apply_dp_identity_suffix(config, 1)
        return config

    hit(make_engine(), prompt(40))
    monkeypatch.setattr(rig_engine, "make_config", make_ray_config)
    assert hit(make_engine(), prompt(40)) == 32


def test_an_unknown_kind_of_cache_is_told_of(make_engine, pool_name, monkeypatch):
    monkeypatch.setattr(compat, "_KINDS", {name: each for name, each in compat._KINDS.items() if each == compat.FULL})
    assert_serves_without_the_cache(make_engine(shape="sliding"), pool_name, "SlidingWindow", "not supported")


def test_after_a_rollout_the_line_names_what_differs_from_the_stored_blocks(make_engine):
    first = make_engine()
    hit(first, prompt(40))
    first.close()
    second = make_engine(engine_args={"hf_overrides": {"eos_token_id": 7}})
    (line,) = second.messages()
    assert "0 blocks already there" in line and second.messages("WARNING") == []
    assert "cannot use 2 blocks of an earlier engine" in line and "eos_token_id is 7 here and 2 there" in line


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_misspelt_setting_stops_start_up_before_any_worker_exists(make_engine, monkeypatch, is_nested):
    executor = mock.Mock()
    monkeypatch.setattr(rig_engine.RigExecutor, "__init__", executor)
    options = {"connector": multi_connector(("MooncakeShmConnector", {"capcity": "1GiB"}))} if is_nested else {}
    with pytest.raises(SettingError, match="'capcity'.*'1GiB'.*nearest valid choice is 'capacity'"):
        make_engine({"capcity": "1GiB"}, **options)
    executor.assert_not_called()


def test_a_pool_too_small_for_one_block_is_told_of_and_shares_once_resized(make_engine, pool_name, capsys):
    engine = make_engine({"capacity": "100KiB"}, shape=(Layer(head_size=1024),))
    assert "its capacity is 100 KiB, and the shortest hit takes 260 KiB" in only_warning(engine)
    assert engine.messages("INFO") == []
    assert main(["doctor", "--pool", pool_name]) == 1
    assert "resize" in capsys.readouterr().out
    with Pool(pool_name) as pool:
        pool.resize("4MiB")
    assert [hit(engine, prompt(40)) for _ in range(2)] == [0, 32]


def test_a_capacity_is_the_hosts_total_whatever_the_ranks(make_engine, pool_name):
    engine = make_engine({"capacity": "256KiB"}, tp=4)
    assert hit(engine, prompt(1000)) == 0 < hit(engine, prompt(1000))
    files = [file for file in Path("/dev/shm").glob(f"mckv.{pool_name}.*") if file.is_file()]
    assert 200 << 10 < sum(file.stat().st_size for file in files) <= gauges(engine)["pool_capacity_bytes"] == 256 << 10


def test_weights_from_no_files_need_a_model_id(make_engine, pool_name):
    dummy = {"engine_args": {"load_format": "dummy"}}
    assert_serves_without_the_cache(make_engine(**dummy), pool_name, "--load-format dummy", "'model_id'")
    engines = [make_engine({"model_id": name}, **dummy) for name in ("a", "a", "b")] + [make_engine({"model_id": "a"})]
    assert [hit(engine, prompt(40)) for engine in engines] == [0, 32, 0, 0]


def test_a_scheduler_on_a_host_without_workers_is_told_of(make_engine, pool_name, monkeypatch):
    shm_ids = iter(["there", "there", "here"])
    monkeypatch.setattr(CacheClient, "shm_id", lambda client: next(shm_ids))
    assert_serves_without_the_cache(make_engine(tp=2), pool_name, "on the host of the first rank")


def test_a_recurrent_model_without_prefix_caching_is_told_of(make_engine, pool_name):
    engine = make_engine(shape="hybrid", prefix_caching=False)
    assert_serves_without_the_cache(engine, pool_name, "--enable-prefix-caching")


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.unflatten(3, (2, -1)).permute(3, 0, 1, 2, 4),
        lambda tensor: tensor.transpose(0, 1),
        lambda tensor: tensor.transpose(1, 2),
        lambda tensor: tensor[..., :6],
        lambda tensor: [tensor, tensor],
    ],
    ids=["K and V first", "heads first", "tokens first", "part of a page", "a list"],
)
def test_an_unknown_layout_is_refused(make_engine, pool_name, monkeypatch, change):
    describe = worker.describe_layer
    monkeypatch.setattr(worker, "describe_layer", lambda tensor, spec: describe(change(tensor), spec))
    assert_serves_without_the_cache(make_engine(), pool_name, "unknown layout", "Upgrade mooncake-conn")


def test_a_view_that_loses_bytes_fails_the_round_trip(make_engine, pool_name, monkeypatch):
    bundled = layout._bundled
    monkeypatch.setattr(layout, "_bundled", lambda views: bundled(views[:-1]))
    assert_serves_without_the_cache(make_engine(), pool_name, "did not survive a round trip")


def test_an_untested_release_gets_a_warning_and_shares(make_engine, monkeypatch):
    assert compat.RELEASE in plugin.TESTED_RELEASES
    monkeypatch.setattr(compat, "RELEASE", "0.99")
    engine = make_engine()
    assert [hit(engine, prompt(40)) for _ in range(2)] == [0, 32]
    assert "untested" in only_warning(engine)


def test_an_incompatible_release_breaks_only_an_engine_that_selects_us(make_engine, monkeypatch):
    monkeypatch.delattr("vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorTransferResults")
    monkeypatch.delitem(sys.modules, f"{plugin.__name__}.connector", raising=False)
    plugin.register()
    assert make_engine(connector=None).generate(prompt(20)).finish_reason == "length"
    with pytest.raises(ImportError, match="does not work with this release of vLLM.*Use vLLM 0.32 to"):
        importlib.import_module(f"{plugin.__name__}.connector")


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (CacheClient, "register"),
        (compat, "effective_seed"),
        (ModelCache, "plan_save"),
        (fingerprint, "layer_facts"),
        (staging, "make_copier"),
    ],
)
def test_an_error_of_ours_turns_the_cache_off_and_the_engine_goes_on(
    make_engine, pool_name, monkeypatch, owner, method
):
    monkeypatch.setattr(owner, method, mock.Mock(side_effect=KeyError("a bug")))
    assert_serves_without_the_cache(make_engine(), pool_name, "unexpected error", "a bug")


def test_the_line_says_when_blocks_are_copied_in_python(make_engine, monkeypatch):
    monkeypatch.setattr(kernel, "is_native", False)
    first, second = make_engine(), make_engine()
    assert (hit(first, prompt(50)), hit(second, prompt(50))) == (0, 48)
    (line,) = second.messages()
    assert "copied in Python" in line and "C compiler" in line
