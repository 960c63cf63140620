"""What an operator learns of engines on the real scheduler: each model's benefit, drift, and twins in other pools."""

import os

import pytest

from mooncake_conn import Pool
from mooncake_conn.client import neighbours
from mooncake_conn.pool.admin import hit_counters
from tests.cli.program import Program
from tests.plugins.rig import prompt
from tests.plugins.support import BLOCK, gauges, hit, only_warning, serve

BYTES_PER_TOKEN = 2 * 4 * 16 * 2  # layers, heads, content, float16


def models_in(pool_name):
    (report,) = Program("--pool", pool_name).json("status")["pools"]
    return sorted(report["models"], key=lambda model: model["block_size"])


def test_each_model_has_its_own_benefit_which_outlasts_its_engines(make_engine, pool_name):
    first, second, other = make_engine(tp=2), make_engine(), make_engine(block_size=32, weights=1)
    assert [hit(engine, prompt(70)) for engine in (first, second, other)] == [0, 64, 0]
    first.close()
    second.close()
    assert hit(make_engine(), prompt(70)) == 64

    fields = ("block_size", "bytes_per_token", "asked_tokens", "hit_tokens", "recent_requests", "recent_hit_rate")
    found = [tuple(model[name] for name in fields) for model in models_in(pool_name)]
    assert found == [(BLOCK, BYTES_PER_TOKEN, 210, 128, 3, 128 / 210), (32, BYTES_PER_TOKEN, 70, 0, 1, 0)]
    assert f"block size is {BLOCK} tokens" in first.messages("INFO")[0]
    assert Program("--pool", pool_name).json("check")["problems"] == []


def test_the_recent_hit_rate_forgets_old_requests(make_engine, pool_name, monkeypatch):
    monkeypatch.setattr(hit_counters, "BATCH_REQUESTS", 1)
    engine = make_engine()
    assert [hit(engine, prompt(20, seed), max_tokens=1) for seed in range(5)] == [0] * 5
    for _ in range(hit_counters.NUM_BATCHES):
        assert hit(engine, prompt(20), max_tokens=1) == 16
    (model,) = models_in(pool_name)
    assert (model["recent_requests"], model["recent_hit_rate"]) == (20, 16 / 20)
    assert (model["asked_tokens"], model["hit_tokens"]) == (25 * 20, 20 * 16)


@pytest.mark.parametrize("loss", ["deleted", "emptied", "pool removed"])
def test_an_engine_serves_on_when_its_hit_counters_are_lost(make_engine, pool_dir, pool_name, loss):
    engine = make_engine({"directory": str(pool_dir)})
    (file,) = (each for each in pool_dir.iterdir() if ".slot." in each.name and b"tally" in each.read_bytes()[:64])
    if loss == "deleted":
        file.unlink()
    elif loss == "emptied":
        os.truncate(file, 0)
    else:
        Pool(pool_name, directory=pool_dir).destroy()
    assert [hit(engine, prompt(70)) for _ in range(2)] == [0, 64]
    (report,) = Program("--directory", pool_dir).json("status")["pools"]
    assert report["hit_tokens"] == 64
    assert report["models"][0]["hit_tokens"] == (64 if loss == "pool removed" else None)


def test_drift_shows_on_both_sides_until_the_odd_engine_ends(make_engine, monkeypatch):
    monkeypatch.setattr(neighbours, "RECHECK_SECONDS", 0)

    def mismatched(engine):
        engine.reset_prefix_cache()
        serve(engine, prompt(20))
        return gauges(engine)["mismatched_engines"]

    first, second = make_engine(), make_engine()
    make_engine(weights=1, engine_args={"served_model_name": "another model"})
    assert mismatched(first) == 0
    odd = make_engine(block_size=32)
    assert [mismatched(each) for each in (first, second, odd)] == [1, 1, 2]
    assert "block size is 32 here and 16 there" in only_warning(odd) and "kernel block" not in only_warning(odd)
    odd.close()
    assert mismatched(first) == 0


def test_an_engine_alone_in_its_pool_is_told_of_a_twin_in_another(make_engine, pool_dir):
    def start(pool, **options):
        return make_engine({"pool": pool, "directory": str(pool_dir), "capacity": "1MiB"}, **options)

    (pool_dir / "mckv.broken.table").touch(0o600)
    start("usr-3")
    assert "alone in pool 'usr3', and an equal engine is in pool 'usr-3'" in only_warning(start("usr3"))
    tenant = start("tenant")
    assert not tenant.messages("WARNING") and "'pool' were 'usr-3' or 'usr3'" in tenant.messages("INFO")[0]
    for engine in (start("usr-3"), start("usr_3", weights=1)):
        assert not engine.messages("WARNING") and "'pool' were" not in engine.messages("INFO")[0]


def test_a_pool_for_each_tenant_is_a_quota(make_engine, pool_dir):
    quiet, noisy = (make_engine({"pool": name, "directory": str(pool_dir), "capacity": "256KiB"}) for name in "ab")
    assert [hit(quiet, prompt(70)), hit(noisy, prompt(70))] == [0, 0]
    for seed in range(1, 6):
        serve(noisy, prompt(200, seed))
    assert [hit(quiet, prompt(70)), hit(noisy, prompt(70))] == [64, 0]
