"""Engines with ranks on several hosts, each of which is a folder here. tests/engine has real ones."""

import shutil
from multiprocessing.pool import ThreadPool

import pytest
from vllm.lora.request import LoRARequest

from mooncake_conn import Pool
from mooncake_conn.pool import store
from mooncake_conn.pool.index.table import Field
from mooncake_conn_plugins.vllm.worker import fingerprint
from tests.cli.program import Program
from tests.plugins.rig import multi_connector, prompt
from tests.plugins.support import assert_nothing_left, counts, faults, hit, only_warning, serve
from tests.plugins.test_chaos import run_chaos
from tests.plugins.test_waiting import edit_weights

PROMPT = prompt(200)
SET_UPS = [
    pytest.param({"tp": 2}, marks=pytest.mark.every_release),
    {"tp": 4, "async_scheduling": True},
    {"pp": 2},
    {"tp": 2, "pp": 2, "shape": "sliding"},
    {"tp": 2, "shape": "hybrid"},
    pytest.param({"tp": 4, "shape": "mla"}, marks=pytest.mark.every_release),
    {"tp": 4, "dcp": 2, "shape": "mla"},
]
each_set_up = pytest.mark.parametrize("set_up", SET_UPS, ids=str)


@pytest.fixture
def hosts(pool_dir):
    """Two folders of one tmpfs, as two pods of one node can have."""
    return pool_dir / "a", pool_dir / "b"


@pytest.fixture
def spread(make_engine, hosts):
    def make(settings=None, on=hosts, **options):
        half = options.get("tp", 1) * options.get("pp", 1) // 2
        engine = make_engine({"capacity": "4MiB", **(settings or {})}, hosts=on[:1] * half + on[1:] * half, **options)
        engine.run()
        return engine

    return make


def num_blocks(folder):
    return len(list(folder.glob("*.blocks/*")))


@each_set_up
def test_two_engines_share_and_a_replacement_is_warm(spread, either_copier, hosts, set_up):
    first, second = spread(**set_up), spread(**set_up)
    assert [hit(engine, PROMPT) for engine in (first, second)] == [0, 192]
    assert num_blocks(hosts[0]) == num_blocks(hosts[1]) > 0
    first.close()
    second.close()
    replacement = spread(**set_up)
    assert hit(replacement, PROMPT) == 192
    assert not faults(replacement) and not replacement.messages("WARNING")
    assert "Its ranks keep their parts on" in replacement.messages("INFO")[0]


def test_each_host_stores_equal_bytes_once(spread, hosts):
    serve(spread(tp=4, shape="mla"), PROMPT)
    assert [num_blocks(host) for host in hosts] == [12, 12]


@each_set_up
@pytest.mark.parametrize("loss", ["clear", "destroy"])
@pytest.mark.parametrize("host", [0, 1], ids=["the scheduler's", "the other"])
def test_a_prompt_that_one_host_has_lost_hits_after_one_recomputation(spread, hosts, pool_name, set_up, loss, host):
    first, second = spread(**set_up), spread(**set_up)
    serve(first, PROMPT)
    with Pool(pool_name, directory=hosts[host]) as pool:
        getattr(pool, loss)()
    assert [hit(engine, PROMPT) for engine in (first, first, second)] == [0, 192, 192]
    assert (faults(first), faults(second)) == ({"failed_loads missing": 1} if host else {}, {})


def test_a_lost_tail_is_stored_again_in_many_steps(spread, either_copier, hosts, pool_name):
    engine = spread(tp=2, max_batch_tokens=48)
    serve(engine, PROMPT)
    with Pool(pool_name, directory=hosts[1]) as pool:
        pool.resize("64KiB")
        pool.resize("4MiB")
    num_left = num_blocks(hosts[1])
    assert 0 < num_left < 12
    assert [hit(engine, PROMPT) for _ in range(2)] == [num_left * 16, 192]


def test_a_full_host_limits_the_hit_fails_no_load_and_is_named_on_both(spread, either_copier, hosts, pool_name):
    Pool(pool_name, "64KiB", directory=hosts[1]).close()
    engine = spread(tp=2)
    first, *later = (hit(engine, PROMPT) for _ in range(4))
    assert first == 0 < later[0] < 192 and len(set(later)) == 1
    assert not any(key.startswith("failed_loads") for key in faults(engine))
    assert any("(rank 1) had no room" in warning for warning in engine.messages("WARNING"))
    assert [hit(engine, prompt(40, seed=1)) for _ in range(2)] == [0, 32]
    for rank, host in enumerate(hosts):
        cli = Program("--directory", host)
        for text in (cli("status"), cli("doctor", status=1)):
            assert f"Its ranks here: {rank}." in text and "(rank 1) keeps the engine" in text
    with Pool(pool_name, directory=hosts[1]) as pool:
        pool.resize("4MiB")
    assert [hit(engine, PROMPT) for _ in range(2)][1] == 192
    assert all("No problems" in Program("--directory", host)("doctor") for host in hosts)


def test_a_host_without_a_pool_fails_no_load_and_joins_when_it_has_one(spread, hosts, monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0)
    engine = spread(tp=2)
    shutil.rmtree(hosts[1])
    hosts[1].touch()
    assert [hit(engine, PROMPT) for _ in range(3)] == [0, 0, 0]
    assert set(faults(engine)) == {"skipped_saves error", "unshared_requests hosts"}
    assert "could not use its pool" in Program("--directory", hosts[0])("doctor", status=1)
    hosts[1].unlink()
    assert [hit(engine, PROMPT) for _ in range(2)] == [0, 192]


def test_hits_protect_blocks_on_the_other_host_whatever_its_clock(spread, hosts, pool_name):
    with Pool(pool_name, "512KiB", directory=hosts[1]) as pool:
        pool._store.attach().table.header[Field.CLOCK] = 10**6
        pool.namespace("a neighbour").put([bytes([number]) * 16 for number in range(100)], [bytes(5000)] * 100)
    engine = spread({"capacity": "512KiB"}, tp=2)
    serve(engine, PROMPT)
    for seed in range(1, 25):
        assert (hit(engine, prompt(200, seed)), hit(engine, PROMPT)) == (0, 192)
    assert not faults(engine)


def test_an_engine_on_one_host_neither_hits_half_a_block_nor_is_harmed(spread, make_engine, hosts):
    engine = spread(tp=2)
    single = make_engine({"directory": str(hosts[0])}, tp=2)
    assert [hit(each, PROMPT) for each in (engine, single, single, engine)] == [0, 0, 192, 192]
    other = prompt(200, seed=1)
    assert [hit(each, other) for each in (single, engine, engine, single)] == [0, 0, 192, 192]


@pytest.mark.parametrize(("finder", "fact"), [("starting_weights", "weights"), ("model_facts", "model config")])
def test_other_files_on_another_host_keep_the_engine_out(spread, hosts, monkeypatch, finder, fact):
    find = getattr(fingerprint, finder)
    copies = iter(["the new checkpoint", "a stale copy"])
    stand_in = lambda *found: next(copies) if fact == "weights" else find(*found) | {fact: next(copies)}  # noqa: E731
    monkeypatch.setattr(fingerprint, finder, stand_in)
    engine = spread(pp=2)
    assert [hit(engine, PROMPT) for _ in range(2)] == [0, 0]
    assert f"(rank 1) differs from the first rank's in its {fact}" in only_warning(engine)
    assert [num_blocks(host) for host in hosts] == [0, 0]
    assert all("(rank 1) differs" in Program("--directory", host)("doctor", status=1) for host in hosts)


def test_an_adapters_requests_are_not_shared(spread, hosts, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"tensors")
    engine = spread(tp=2, lora=True)
    assert [hit(engine, PROMPT, lora=LoRARequest("a", 1, str(tmp_path))) for _ in range(2)] == [0, 0]
    assert (faults(engine), num_blocks(hosts[0])) == ({"unshared_requests adapter": 2}, 0)
    assert [hit(engine, PROMPT) for _ in range(2)] == [0, 192]


@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
def test_a_producer_and_a_consumer_recover_from_a_cleared_host(spread, hosts, pool_name, shape):
    producer, consumer = (spread(tp=2, role=role, shape=shape) for role in ("kv_producer", "kv_consumer"))

    def hand_over(seed):
        tokens = prompt(64) + prompt(70, seed)
        hit(producer, tokens)
        return hit(consumer, tokens)

    assert hand_over(1) == 128
    with Pool(pool_name, directory=hosts[1]) as pool:
        pool.clear()
    assert [hand_over(seed) for seed in range(2, 7)][-2:] == [128, 128]


def test_a_handoff_is_reserved_on_every_host(spread):
    producer, consumer, other = (spread({"capacity": "512KiB"}, tp=2) for _ in range(3))
    reply = serve(producer, prompt(500), 1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    for seed in range(1, 12):
        serve(other, prompt(300, seed))
    assert hit(consumer, prompt(500), extra_args={"kv_transfer_params": reply.kv_transfer_params}) == 496


@pytest.mark.parametrize("shape", ["sliding", "hybrid"])
def test_a_long_prompt_that_a_host_cannot_hold_costs_a_short_one_nothing(spread, hosts, pool_name, shape):
    Pool(pool_name, "192KiB", directory=hosts[1]).close()
    engine = spread(tp=2, shape=shape)
    for _ in range(3):
        hit(engine, prompt(900))
        assert [hit(engine, prompt(70)) for _ in range(2)][1] == 64
    assert sum(count for key, count in faults(engine).items() if key.startswith("failed_loads")) <= 3


def test_equal_pools_evict_alike_under_overload_with_several_ranks_on_each(spread, make_engine, pool_dir):
    options = {"tp": 8, "kv_heads": 8}
    single = make_engine({"capacity": "4MiB", "directory": str(pool_dir / "c")}, **options)
    engine = spread({"capacity": "2MiB"}, **options)
    alone, together = (sum(hit(each, prompt(130, turn % 28)) for turn in range(170)) for each in (single, engine))
    assert together >= 0.85 * alone > 0
    assert faults(engine).get("failed_loads missing", 0) <= 5


def test_new_weights_share_under_their_own_name(spread):
    first, second = spread(tp=2), spread(tp=2)
    serve(first, PROMPT)
    for engine, num_hit in ((first, 0), (second, 192)):
        with engine.active():
            engine.core.collective_rpc("apply_model", args=(edit_weights,))
        assert hit(engine, PROMPT) == num_hit


def test_tiers_are_left_alone(spread, tmp_path):
    engine = spread({"tiers": [str(tmp_path / "tier")]}, tp=2)
    assert [hit(engine, PROMPT) for _ in range(2)] == [0, 192]
    assert "does not use its 'tiers'" in only_warning(engine)
    engine.close()
    assert not list(tmp_path.glob("tier/*/*/*"))


def test_under_a_multi_connector(spread, pool_name):
    engine = spread(tp=2, shape="mla", connector=multi_connector(("MooncakeShmConnector", {"pool": pool_name})))
    assert [hit(engine, PROMPT) for _ in range(2)] == [0, 192]


def test_a_prompt_that_two_engines_get_at_once_is_computed_once(spread):
    engines = [spread(tp=2, max_batch_tokens=300) for _ in range(2)]
    led, waiting = (engine.add(prompt(1100)) for engine in engines)
    while any(engine.has_work for engine in engines):
        for engine in filter(lambda engine: engine.has_work, engines):
            engine.step()
    assert (led.tokens, waiting.tokens) == (led.expected, waiting.expected)
    assert waiting.reused >= 288 and counts(engines[1])["waits"] == 1
    for engine in engines:
        assert_nothing_left(engine)


@each_set_up
def test_every_byte_is_right_where_the_hosts_evict_differently(spread, use_staging, hosts, pool_name, set_up):
    use_staging(max_delay=0.002)
    Pool(pool_name, "256KiB", directory=hosts[1]).close()
    options = set_up | {"max_batch_tokens": 40, "num_blocks": 28 // set_up.get("dcp", 1)}
    engines = [spread(on=on, **options) for on in (hosts, hosts, hosts[::-1])]
    with ThreadPool(1) as evictor:
        run_chaos(engines, pool_name, evictor, seed=0)
    assert sum(counts(engine)["hit_tokens"] for engine in engines) > 0
    assert all(stats["gauges"]["sharing"] for engine in engines for stats in engine.connector_stats)
