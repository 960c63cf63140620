"""Engines that take new weights share again, and only with engines whose weights are the same."""

import contextlib
import dataclasses
import os
import random
import re
import threading
from collections import Counter

import pytest
import torch
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)

from mooncake_conn import Pool
from mooncake_conn.pool.admin.records import read_records
from tests.cli.program import Program
from tests.plugins.rig import Media, multi_connector, prompt, training
from tests.plugins.rig.training import NAMES, tensors, write_checkpoint
from tests.plugins.support import assert_nothing_left, counts, faults, gauges, hit, only_warning, segments, serve
from tests.plugins.test_events import make_routed  # noqa: F401
from tests.plugins.test_tiers import folder, make_host, write  # noqa: F401

NUM_SEEDS = int(os.environ.get("CHAOS_SEEDS", "1"))
DUMMY = {"engine_args": {"load_format": "dummy"}}


@pytest.fixture
def make_replica(make_engine, monkeypatch):
    training.install(monkeypatch)

    def make(**options):
        engine = make_engine(**options)
        engine.options = dataclasses.replace(engine.options, weights=0)  # Its KV follows the live model instead.
        for worker in engine.workers:
            worker.ranks = engine.workers
        return engine

    return make


def call(engine, method, *args, **kwargs):
    with engine.active():
        return engine.core.collective_rpc(method, args=args, kwargs=kwargs)


def update(engine, *chunks):
    call(engine, "start_weight_update")
    for chunk in chunks:
        call(engine, "update_weights", chunk)
    call(engine, "finish_weight_update")


def directly(engine, function):
    """As a trainer in the engine's own process does, with no call that the scheduler could see."""
    for worker in engine.workers:
        function(worker.model)


def rebuild_by_hand(engine, weights):
    def rebuild(model):
        reload.initialize_layerwise_reload(model)
        model.load_weights(weights)
        reload.finalize_layerwise_reload(model, engine.config.model_config)

    directly(engine, rebuild)


def set_strict(engine, is_strict):
    for worker in engine.workers:
        worker.is_strict = is_strict


def pause(engine, **options):
    with engine.active():
        engine.core.pause_scheduler(mode="keep", **options)


def sleep_deeply(engine):
    with engine.active():
        engine.core.sleep(level=2)
        engine.core.wake_up()


UPDATES = {
    "in one call": lambda engine, weights: update(engine, weights),
    "one by one, backwards": lambda engine, weights: update(engine, *([each] for each in reversed(weights))),
    "reload_weights": lambda engine, weights: call(engine, "reload_weights", weights_iterator=weights),
    "load_weights": lambda engine, weights: [call(engine, "load_weights", [each]) for each in weights],
    "directly": lambda engine, weights: directly(engine, lambda model: model.load_weights(weights=weights)),
    "rebuilt by hand": rebuild_by_hand,
}


def test_known_files_share_with_an_engine_that_started_on_them_however_they_arrive(make_replica, tmp_path):
    started, reloaded, old = make_replica(weights=1), make_replica(), make_replica()
    assert [hit(each, prompt(40)) for each in (started, reloaded, old)] == [0, 0, 32]
    update(reloaded, tensors(5))
    sleep_deeply(reloaded)
    call(reloaded, "reload_weights", weights_path=write_checkpoint(tmp_path, 1))
    assert [hit(reloaded, prompt(40, seed)) for seed in range(2)] == [32, 0]
    assert [hit(each, prompt(40, seed=1)) for each in (started, make_replica(weights=1, tp=2), old)] == [32, 32, 0]
    update(old, tensors(1))
    assert hit(old, prompt(40)) == 32
    assert not reloaded.messages("WARNING")


def test_a_name_that_a_user_vouched_for_does_not_pass_to_other_engines(make_replica):
    vouching, updated = make_replica(weights=1, settings={"model_id": "v1"}), make_replica()
    update(updated, tensors(1))
    assert [hit(each, prompt(40)) for each in (vouching, updated, updated)] == [0, 0, 32]


@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"shape": "mla"}], ids=str)
def test_a_full_update_shares_whatever_came_before_and_however_it_arrives(make_replica, options):
    first, second = make_replica(**options, weights=7), make_replica(**options, **DUMMY)
    assert (hit(second, prompt(40)), gauges(second)["sharing"]) == (0, 0)
    for version, apply in enumerate(UPDATES.values(), start=1):
        update(first, tensors(version))
        if version % 2:
            sleep_deeply(second)
        apply(second, tensors(version))
        assert [hit(each, prompt(40)) for each in (first, second)] == [0, 32]
        assert [hit(each, prompt(40, seed=1)) for each in (second, first)] == [0, 32]
    assert sum("has new weights" in each for each in first.messages()) == 1
    assert (first.messages("WARNING"), len(second.messages("WARNING")), faults(second)) == ([], 1, {})


def test_a_partial_update_shares_only_on_top_of_the_same_weights(make_replica):
    first, second, stranger = make_replica(), make_replica(), make_replica(weights=9)
    for engine in (first, stranger):
        call(engine, "load_weights", tensors(1, ["q", "norm"]))
    call(second, "load_weights", tensors(2, ["q"]))
    update(second, tensors(1, ["norm"]))
    assert [hit(each, prompt(40)) for each in (first, second, stranger)] == [0, 0, 0]
    call(second, "load_weights", tensors(1, ["q"]))
    assert [hit(each, prompt(40, seed=1)) for each in (first, second, stranger)] == [0, 32, 0]


def fail_halfway(engine):
    call(engine, "start_weight_update")
    with pytest.raises(KeyError):
        call(engine, "update_weights", [*tensors(2, ["norm"]), ("unknown", torch.ones(1))])
    call(engine, "finish_weight_update")


def patch_sparsely(engine):
    patch = CheckpointWeightPatch("norm", (4, 8), torch.float32, torch.ones(1), torch.tensor([3]))
    directly(engine, lambda model: load_checkpoint_weight_patches(model, [patch]))


def edit(model):
    model.fused.weight.data[-1, 3] += 1


ODD_CHANGES = {
    "only a bias": lambda engine: update(engine, tensors(2, ["bias"])),
    "a failure": fail_halfway,
    "a sparse patch": patch_sparsely,
    "kernel format": lambda engine: call(
        engine, "reload_weights", weights_iterator=[("norm.weight", torch.ones(4, 8))], is_checkpoint_format=False
    ),
    "ranks that disagree": lambda engine: update(engine, {0: tensors(1), 1: tensors(2)}),
    "one rank alone": lambda engine: engine.workers[1].load_weights(tensors(2, ["q"])),
    "a level 2 sleep": lambda engine: (sleep_deeply(engine), update(engine, tensors(1, ["norm"]))),
    "an edit": lambda engine: directly(engine, edit),
}


def test_any_odd_change_parts_the_engine_from_its_neighbour_until_a_full_update(make_replica):
    engine, neighbour = make_replica(tp=2), make_replica(tp=2)
    for each in (engine, neighbour):
        update(each, tensors(1))
    serve(neighbour, prompt(40))
    for seed, (name, change) in enumerate(ODD_CHANGES.items(), start=1):
        change(engine)
        assert [hit(engine, prompt(40, each)) for each in (0, seed)] == [0, 0], name
        assert hit(neighbour, prompt(40, seed)) == 0, name
        update(engine, tensors(1))
        assert hit(engine, prompt(40)) == 32, name


def test_status_and_doctor_follow_an_update(make_replica, pool_name):
    program = Program("--pool", pool_name)

    def live_engines_by_model():
        (report,) = program.json("status")["pools"]
        return sorted(Counter(engine["model_id"] for engine in report["engines"]).values())

    def doctor():
        with program.start("doctor") as process:  # Its exit status also depends on the machine.
            return process.communicate()[0]

    first, second = make_replica(), make_replica()
    update(first, tensors(1))
    assert hit(first, prompt(40)) == 0
    assert live_engines_by_model() == [1, 1]
    assert re.findall(r"^ok +(\d) engine", doctor(), re.MULTILINE) == ["1", "1"]
    update(second, tensors(1))
    assert hit(second, prompt(40)) == 32
    assert live_engines_by_model() == [2]
    assert re.findall(r"^ok +(\d) engine", doctor(), re.MULTILINE) == ["2"]


def test_an_engine_with_another_connector_stays_out(make_replica, pool_name, pool_dir):
    pools = [{"pool": pool_name, "directory": str(pool_dir)}, {"pool": pool_name}]
    engine = make_replica(connector=multi_connector(*(("MooncakeShmConnector", each) for each in pools)))
    update(engine, tensors(1))
    assert (engine.generate(prompt(40)).reused, segments(pool_name)) == (0, [])
    assert any("cannot be identified" in each for each in engine.messages("WARNING"))


@pytest.mark.parametrize("how", ["in one call", "directly"])
def test_the_reset_may_come_before_the_update(make_replica, how):
    engine, neighbour = make_replica(), make_replica()
    update(neighbour, tensors(1))
    serve(neighbour, prompt(40))
    serve(engine, prompt(70))
    engine.reset_prefix_cache()
    UPDATES[how](engine, tensors(1))
    assert [serve(engine, prompt(length)).reused for length in (70, 100)] == [32, 64]
    assert (hit(neighbour, prompt(100)), faults(engine)) == (96, {})


def test_without_a_reset_only_requests_that_miss_vllms_own_cache_share(make_replica):
    engine, neighbour = make_replica(), make_replica()
    serve(engine, prompt(40))
    set_strict(engine, False)
    for each in (engine, neighbour):
        update(each, tensors(1))
    serve(neighbour, prompt(70))
    assert [serve(engine, prompt(100, seed)).reused for seed in range(2)] == [32, 0]
    assert [hit(neighbour, prompt(100, seed)) for seed in range(2)] == [64, 96]
    assert faults(engine) == {"unshared_requests weights": 1}
    assert "Reset the prefix cache" in only_warning(engine)


@pytest.mark.parametrize("clears", [True, False])
def test_a_request_that_outlives_an_update_saves_only_what_it_computes_anew(make_replica, either_copier, clears):
    engine, neighbour = make_replica(max_batch_tokens=32), make_replica()
    update(neighbour, tensors(1))
    result = engine.add(prompt(100), 3)
    engine.step()
    pause(engine, clear_cache=clears)
    set_strict(engine, clears)
    update(engine, tensors(1))
    engine.core.resume_scheduler()
    engine.run()
    assert result.tokens == result.expected
    assert hit(neighbour, prompt(100)) == (96 if clears else 0)
    assert hit(make_replica(), prompt(100)) <= 32


def test_a_save_in_flight_keeps_its_old_identity(make_replica, use_staging):
    old, new = make_replica(), make_replica()
    update(new, tensors(1))
    gate = use_staging()
    engine = make_replica()
    gate.clear()
    engine.add(prompt(40), 20)
    engine.step()
    set_strict(engine, False)
    update(engine, tensors(1))
    gate.set()
    engine.run()
    assert [hit(each, prompt(40)) for each in (old, new)] == [32, 0]


def test_a_load_in_flight_is_not_built_upon(make_replica, use_staging):
    old, new = make_replica(), make_replica()
    serve(old, prompt(40))
    update(new, tensors(1))
    gate = use_staging()
    engine = make_replica()
    gate.clear()
    result = engine.add(prompt(100))
    engine.step()
    set_strict(engine, False)
    update(engine, tensors(1))
    gate.set()
    engine.run()
    assert result.reused == 32
    assert [hit(each, prompt(100)) for each in (old, new)] == [32, 0]


def test_a_pause_during_a_load_lets_the_request_load_under_the_new_weights(make_replica, use_staging):
    old, new = make_replica(), make_replica(tp=2)
    serve(old, prompt(40))
    update(new, tensors(1))
    serve(new, prompt(70))
    gate = use_staging()
    engine = make_replica(tp=2)
    gate.clear()
    result = engine.add(prompt(100))
    engine.step()
    threading.Timer(0.05, gate.set).start()
    pause(engine)
    update(engine, tensors(1))
    engine.core.resume_scheduler()
    engine.run()
    assert (result.reused, result.tokens) == (64, result.expected)
    assert [hit(each, prompt(100)) for each in (old, new)] == [32, 96]


def test_routers_hear_that_the_old_blocks_are_gone(make_replica, make_routed):  # noqa: F811
    engine = make_routed()
    serve(engine, prompt(70))
    update(engine, tensors(1))
    serve(engine, prompt(40, seed=1))
    engine.router.await_count(2)


@pytest.mark.tier
def test_a_tier_follows_the_new_weights(make_replica, make_host):  # noqa: F811
    writer, reader = make_host(), make_host()
    update(writer, tensors(1))
    write(writer, prompt(40))
    assert hit(reader, prompt(40)) == 0
    update(reader, tensors(1))
    assert hit(reader, prompt(40)) == 32


def test_media_are_not_shared_until_the_encoder_cache_is_reset(make_replica):
    engine, neighbour = make_replica(), make_replica()
    media = [Media(4, 8, "a cat")]
    serve(engine, prompt(40), media=media)
    for each in (engine, neighbour):
        update(each, tensors(1))
    assert [hit(engine, prompt(40), media=media) for _ in range(2)] == [0, 0]
    assert [hit(engine, prompt(40)) for _ in range(2)] == [0, 32]
    serve(engine, prompt(40), media=media)
    engine.core.reset_encoder_cache()
    assert serve(engine, prompt(70), media=media).reused == 32  # vLLM's own KV of the old encoding.
    assert hit(neighbour, prompt(40), media=media) == 0
    assert hit(engine, prompt(70), media=media) == 32
    assert faults(engine) == {"unshared_requests weights": 4}


def test_many_updates_leave_hits_records_and_a_bystander_as_they_were(make_replica, pool_name):
    settings = {"capacity": "1MiB"}
    first, second, bystander = (make_replica(settings=settings, weights=each) for each in (0, 0, 1))
    serve(bystander, prompt(200))
    for version in range(2, 2 + int(os.environ.get("NUM_UPDATES", "30"))):
        for engine in (first, second):
            call(engine, "load_weights", tensors(version))
        assert [hit(each, prompt(100), max_tokens=1) for each in (first, second)] == [0, 96]
    with Pool(pool_name) as pool:
        assert len(read_records(pool._store.attach())) <= 4
        assert pool.capacity * 0.9 < pool.used_bytes <= pool.capacity
    assert hit(bystander, prompt(200)) == 192


def test_weights_that_another_engine_still_has_keep_their_place(make_replica):
    settings = {"capacity": "1MiB"}
    bystander, moving, staying = (make_replica(settings=settings, weights=each) for each in (1, 0, 0))
    serve(bystander, prompt(1000))
    serve(moving, prompt(100))
    update(moving, tensors(2))
    assert hit(moving, prompt(1000)) == 0
    assert hit(staying, prompt(100)) == 96
    assert hit(bystander, prompt(1000)) < 992


def take_a_random_turn(rng, engine, version, folders):
    """Returns whether the weights may have changed."""
    kind = rng.choice(["update"] * 4 + ["files", "part", "odd", "reset", "reset", "pause", "pause"])
    if kind == "update":
        rng.choice(list(UPDATES.values()))(engine, tensors(version))
    elif kind == "files":
        call(engine, "reload_weights", weights_path=folders[version])
    elif kind == "part":
        rng.choice(list(UPDATES.values()))(engine, tensors(version, rng.sample(NAMES, rng.randint(1, 4))))
    elif kind == "odd":
        rng.choice([change for name, change in ODD_CHANGES.items() if name != "a level 2 sleep"])(engine)
    else:
        with engine.active(), contextlib.suppress(RuntimeError):  # vLLM refuses some resets.
            if kind == "pause":
                engine.core.pause_scheduler(mode="keep")
            if kind == "pause" or engine.core.reset_prefix_cache():
                set_strict(engine, True)
        engine.core.resume_scheduler()
        return False
    if engine.scheduler.requests:
        call(engine, "synchronize_device")  # In the middle of requests, only a call makes a direct edit known.
    return True


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
def test_random_updates_resets_pauses_and_requests_give_no_wrong_byte(make_replica, either_copier, tmp_path, seed):
    rng = random.Random(seed)
    folders = [write_checkpoint(tmp_path / str(each), each) for each in range(3)]
    engines = [make_replica(tp=2, max_batch_tokens=40, async_scheduling=each) for each in (False, True)]
    for turn in range(150):
        engine = rng.choice(engines)
        if rng.random() < 0.5:
            engine.add(prompt(rng.choice([20, 48, 70, 100]), rng.randrange(3)), rng.randint(1, 20))
        elif take_a_random_turn(rng, engine, (turn // 20 + (rng.random() < 0.2)) % 3, folders):
            set_strict(engine, not engine.scheduler.requests and _is_cache_empty(engine))
        for _ in range(rng.randrange(8)):
            rng.choice(engines).step()
        if rng.random() < 0.2:
            engine.run()
    for engine in engines:
        engine.run()
        assert_nothing_left(engine)
    assert sum(counts(engine)["hit_tokens"] for engine in engines) > 0

    # Read all that was stored under the weights that the loop could name.
    reader = make_replica(tp=2)
    for version in range(3):
        for load in (
            lambda version=version: call(reader, "reload_weights", weights_path=folders[version]),
            lambda version=version: update(reader, tensors(version)),
        ):
            load()
            for prompt_seed in range(3):
                hit(reader, prompt(100, prompt_seed))
    assert counts(reader)["hit_tokens"] > 0


def _is_cache_empty(engine):
    return not any(block.block_hash for block in engine.scheduler.kv_cache_manager.block_pool.blocks)
