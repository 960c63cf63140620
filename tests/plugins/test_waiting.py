"""A request waits for another engine that is computing its prefix, and never for long in vain."""

import fcntl
import queue
import threading
import time
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest

from mooncake_conn import Pool
from mooncake_conn.client import prefill_board, prefill_lock, prefill_rate
from mooncake_conn.pool.admin.audit import audit
from mooncake_conn_plugins.vllm.scheduler import prefill_locks
from mooncake_conn_plugins.vllm.scheduler.admission import Admission
from tests.plugins.rig import HASHES_LOOKAHEAD, multi_connector, prompt
from tests.plugins.support import assert_nothing_left, counts, faults, serve
from tests.plugins.test_chaos import run_chaos

PROMPT = prompt(1100)
WHOLE_BLOCKS = 1088


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    """One thread steps all the engines, so the time that passes here says nothing of them."""
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 600)
    monkeypatch.setattr(prefill_lock, "MAX_SECONDS_WITHOUT_BLOCKS", 600)
    monkeypatch.setattr(prefill_board, "STOPPED_AFTER_SECONDS", 600)


@pytest.fixture
def pair(make_engine):
    """A leader that has computed 300 tokens of PROMPT, and an engine with a request that waits for the rest."""

    def make(waiter_tokens=PROMPT, **options):
        leader = make_engine(max_batch_tokens=300, **options)
        waiter = make_engine(**options)
        led = leader.add(PROMPT, 3)
        leader.step()
        waiting = waiter.add(waiter_tokens, 3)
        assert not waiter.step()
        assert counts(waiter)["waits"] == 1
        return leader, led, waiter, waiting

    return make


def run_together(*engines):
    deadline = time.monotonic() + 60
    while any(engine.has_work for engine in engines):
        assert time.monotonic() < deadline
        for engine in engines:
            if engine.has_work:
                engine.step()
    for engine in engines:
        assert_nothing_left(engine)


def assert_answered(*results):
    assert all(result.tokens == result.expected for result in results)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param({}, {}, marks=pytest.mark.every_release),
        ({"async_scheduling": True}, {"async_scheduling": True}),
        ({"tp": 2}, {"tp": 4}),
        ({"shape": "sliding"}, {"shape": "sliding"}),
        ({"shape": "mixed_blocks"}, {"shape": "mixed_blocks"}),
        ({"shape": "hybrid"}, {"shape": "hybrid"}),
        ({"prefix_caching": False}, {"role": "kv_consumer"}),
        ({"role": "kv_producer"}, {}),
    ],
    ids=str,
)
def test_one_prompt_on_two_engines_is_computed_once(make_engine, either_copier, first, second):
    engines = [make_engine(max_batch_tokens=300, **options) for options in (first, second)]
    led, waiting = (engine.add(PROMPT) for engine in engines)
    run_together(*engines)
    assert_answered(led, waiting)
    assert (led.computed, waiting.reused) == (len(PROMPT), WHOLE_BLOCKS)
    waiter = counts(engines[1])
    assert (waiter["waits"], waiter["hit_tokens"]) == (1, WHOLE_BLOCKS)
    assert WHOLE_BLOCKS - 300 <= waiter["wait_saved_tokens"] <= WHOLE_BLOCKS
    assert waiter["wait_seconds"] > 0
    assert faults(engines[1]) == {}


@pytest.mark.parametrize("shape", ["full", "hybrid"])
def test_with_a_drafter(pair, shape):
    leader, led, waiter, waiting = pair(shape=shape, speculation="eagle", draft_looks_ahead=HASHES_LOOKAHEAD)
    run_together(leader, waiter)
    assert_answered(led, waiting)
    assert waiting.reused >= WHOLE_BLOCKS - 16


def test_of_lookups_at_one_instant_only_the_first_may_compute(make_engine):
    engines = [make_engine() for _ in range(3)]
    results = [engine.add(PROMPT) for engine in engines]
    answers = []
    for engine, result in zip(engines, results, strict=True):
        with engine.active():
            answers.append(engine.connector.get_num_new_matched_tokens(result.request, 0)[0])
    assert answers == [0, None, None]
    run_together(*engines)
    assert [result.reused for result in results] == [0, WHOLE_BLOCKS, WHOLE_BLOCKS]


def test_other_requests_pass_a_waiter(pair):
    leader, led, waiter, waiting = pair()
    other = waiter.add(prompt(700, seed=1), 5)
    while other.finish_reason is None:
        waiter.step()
    assert waiting.tokens == []
    run_together(leader, waiter)
    assert_answered(led, waiting, other)
    assert waiting.reused == WHOLE_BLOCKS


def test_a_waiter_goes_on_where_the_prompts_part(make_engine):
    leader, waiter = make_engine(max_batch_tokens=200), make_engine()
    led = leader.add(prompt(2000))
    leader.step()
    waiting = waiter.add(prompt(800) + prompt(900, seed=1))
    for _ in range(3):
        waiter.step()
        leader.step()
    waiter.run()
    assert (waiting.reused, led.computed, faults(waiter)) == (800, 800, {})
    run_together(leader, waiter)
    assert_answered(led, waiting)


def test_prompts_that_each_engine_leads_for_the_other_make_no_cycle(make_engine):
    engines = [make_engine(max_batch_tokens=300) for _ in range(2)]
    prompts = [PROMPT, prompt(1100, seed=1)]
    results = [engines[0].add(each) for each in prompts] + [engines[1].add(each) for each in reversed(prompts)]
    run_together(*engines)
    assert_answered(*results)
    assert [result.reused > 800 for result in results] == [False, True, False, True]


def test_siblings_wait_together_and_then_load_once(pair):
    leader, _, waiter, waiting = pair()
    siblings = [waiter.add(PROMPT, 3) for _ in range(4)]
    waiter.step()
    run_together(leader, waiter)
    assert_answered(waiting, *siblings)
    assert counts(waiter)["hit_tokens"] == WHOLE_BLOCKS
    assert (counts(waiter)["waits"], counts(waiter)["wait_saved_tokens"]) == (5, WHOLE_BLOCKS - 288)


@pytest.mark.every_release
def test_one_waiter_polls_for_all_that_share_its_wait(pair, monkeypatch):
    monkeypatch.setattr(prefill_lock, "MAX_POLL_SECONDS", 0)
    leader, _, waiter, waiting = pair(max_seqs=32)

    def cost_of_a_step():
        calls = []
        with monkeypatch.context() as patch:
            for owner, name in ((fcntl, "fcntl"), (waiter.scheduler.kv_cache_manager.block_pool, "get_cached_block")):
                patch.setattr(owner, name, mock.Mock(wraps=getattr(owner, name)))
                calls.append(getattr(owner, name))
            assert not waiter.step()
        polls, local_lookups = calls
        return sum(call.args[1] == fcntl.F_OFD_GETLK for call in polls.call_args_list), local_lookups.call_count

    monkeypatch.setattr(prefill_locks, "NUM_STEPS_BEFORE_SLEEP", 100)
    alone = cost_of_a_step()
    others = [waiter.add(PROMPT + prompt(40, seed), 3) for seed in range(20)]
    waiter.step()
    assert (0, 0) < cost_of_a_step() <= (2 * alone[0], 2 * alone[1])
    run_together(leader, waiter)
    assert_answered(waiting, *others)
    assert all(result.reused >= WHOLE_BLOCKS for result in others)


@pytest.mark.parametrize("aborted", [0, 1], ids=["the one that polls", "one that sleeps"])
def test_a_shared_wait_goes_on_without_an_aborted_request(pair, aborted):
    leader, _, waiter, waiting = pair()
    results = [waiting, *(waiter.add(PROMPT, 3) for _ in range(2))]
    waiter.step()
    waiter.abort(results.pop(aborted).id)
    run_together(leader, waiter)
    assert_answered(*results)
    assert [result.reused for result in results] == [WHOLE_BLOCKS] * 2


def test_a_request_does_not_sleep_through_a_longer_wait_than_its_own(make_engine):
    leader, waiter = make_engine(max_batch_tokens=200), make_engine()
    leader.add(prompt(2000))
    leader.step()
    longer, shorter = waiter.add(prompt(2000)), waiter.add(prompt(800) + prompt(100, seed=1))
    for _ in range(3):
        waiter.step()
        leader.step()
    while shorter.finish_reason is None:
        waiter.step()
    assert (shorter.reused, longer.tokens) == (800, [])
    run_together(leader, waiter)
    assert_answered(longer, shorter)


def test_those_that_sleep_give_up_with_the_one_that_polls(pair, monkeypatch):
    _, _, waiter, waiting = pair()
    sleeping = waiter.add(PROMPT, 3)
    waiter.step()
    monkeypatch.setattr(prefill_board, "STOPPED_AFTER_SECONDS", 10**6)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    waiter.run()
    assert_answered(waiting, sleeping)
    assert faults(waiter)["abandoned_waits slow"] >= 1


def test_an_error_of_ours_wakes_those_that_sleep(pair, monkeypatch):
    _, _, waiter, waiting = pair()
    sleeping = waiter.add(PROMPT, 3)
    waiter.step()
    monkeypatch.setattr(Admission, "inspect", lambda *_: 1 / 0)
    waiter.step()
    assert waiter.connector.get_num_new_matched_tokens(sleeping.request, 0) == (0, False)
    waiter.run()
    assert_answered(waiting, sleeping)


def test_a_lock_outlives_its_request_until_the_delayed_save_ends(make_engine, use_staging):
    waiter = make_engine()
    gate = use_staging()
    leader = make_engine(max_batch_tokens=2048)
    gate.clear()
    led = leader.add(PROMPT)
    while led.finish_reason is None:
        leader.step()
    waiting = waiter.add(PROMPT)
    assert not waiter.step()
    gate.set()
    waiter.run()  # The leader takes no step, and so never hears that its save has ended.
    assert_answered(waiting)
    assert waiting.reused == WHOLE_BLOCKS
    run_together(leader, waiter)


@pytest.mark.parametrize(
    ("leader_options", "led", "waiter_options", "waiting"),
    [
        ({}, {}, {}, {"tokens": PROMPT[:600] + prompt(500, seed=1)}),
        ({}, {}, {}, {"salt": "another tenant"}),
        ({}, {}, {"weights": 1}, {}),
        ({}, {}, {"role": "kv_producer"}, {}),
        ({}, {}, {"settings": {"wait_for_prefill": "off"}}, {}),
        ({}, {}, {}, {"extra_args": {"kv_transfer_params": {"max_load_tokens": 0}}}),
        ({"settings": {"wait_for_prefill": False}}, {}, {}, {}),
        ({"role": "kv_consumer"}, {}, {}, {}),
        ({}, {"extra_args": {"kv_transfer_params": {"max_offload_tokens": 400}}}, {}, {}),
        ({"shape": "hybrid"}, {}, {"shape": "hybrid"}, {"tokens": PROMPT[:1000] + prompt(200, seed=1)}),
    ],
    ids=[
        "short overlap",
        "another salt",
        "other weights",
        "the waiter cannot load",
        "the waiter's setting",
        "the waiter's limit",
        "the leader's setting",
        "the leader cannot save",
        "the leader's limit",
        "the state lies beyond the shared prefix",
    ],
)
def test_nobody_waits_for_what_will_not_help(make_engine, leader_options, led, waiter_options, waiting):
    leader, waiter = make_engine(max_batch_tokens=300, **leader_options), make_engine(**waiter_options)
    leader.add(PROMPT, **led)
    leader.step()
    result = serve(waiter, **{"tokens": PROMPT, **waiting})
    assert result.reused <= 300
    assert counts(waiter)["waits"] == 0


def test_a_longer_prompt_waits_for_a_state_inside_it(pair):
    leader, led, waiter, waiting = pair(PROMPT + prompt(200, seed=1), shape="hybrid")
    run_together(leader, waiter)
    assert_answered(led, waiting)
    assert waiting.reused == WHOLE_BLOCKS


def test_a_request_that_is_not_admitted_locks_nothing(make_engine):
    full, other = make_engine(num_blocks=100), make_engine()
    full.add(prompt(800, seed=1), max_tokens=100)
    stuck = full.add(PROMPT)
    for _ in range(4):
        full.step()
    assert stuck.request.status.name == "WAITING"
    serve(other, PROMPT)
    assert counts(other)["waits"] == 0


def edit_weights(model):
    model.weight.data.add_(1)


@pytest.mark.parametrize("fate", ["aborted", "preempted", "closed", "new weights", "pool removed"])
def test_a_leader_that_will_not_store_releases_its_waiter(pair, pool_name, fate):
    leader, led, waiter, waiting = pair()
    if fate == "aborted":
        leader.abort(led.id)
    elif fate == "preempted":
        leader.reset_prefix_cache(reset_running_requests=True)
    elif fate == "closed":
        leader.close()
    elif fate == "new weights":
        with leader.active():
            leader.core.collective_rpc("apply_model", args=(edit_weights,))
        leader.step()
    else:
        Pool(pool_name).destroy()
    waiter.run()
    assert_answered(waiting)
    assert waiting.reused == (0 if fate == "pool removed" else 288)
    assert faults(waiter) == {"abandoned_waits unstored": 1}


def test_a_pool_that_is_too_small_releases_the_waiter_while_the_leader_computes(make_engine):
    options = {"settings": {"capacity": "384KiB"}, "max_batch_tokens": 300}
    leader, waiter = make_engine(**options), make_engine(**options)
    led, waiting = leader.add(prompt(3000)), waiter.add(prompt(3000))
    while not faults(leader):
        leader.step()
        waiter.step()
    waiter.run()
    assert_answered(waiting)
    assert 0 < waiting.reused < led.computed < 3000
    assert faults(waiter)["abandoned_waits unstored"] == 1


def test_one_waiter_takes_over_and_the_others_wait_for_it(pair, make_engine):
    leader, led, first, first_result = pair()
    second = make_engine()
    second_result = second.add(PROMPT, 3)
    second.step()
    leader.abort(led.id)
    run_together(first, second)
    assert_answered(first_result, second_result)
    assert sorted([first_result.reused, second_result.reused]) == [288, WHOLE_BLOCKS]


def test_an_aborted_waiter_leaves_nothing(pair):
    leader, led, waiter, waiting = pair()
    waiter.abort(waiting.id)
    run_together(leader, waiter)
    assert_answered(led)
    assert counts(waiter)["wait_seconds"] > 0


def test_a_leader_that_hangs_is_awaited_about_as_long_as_computing_takes(make_engine, monkeypatch):
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(prefill_rate, "UNMEASURED_SECONDS_PER_TOKEN", 600)  # Only its own pace can end the wait.
    leader, waiter = make_engine(max_batch_tokens=300), make_engine()
    serve(waiter, prompt(1100, seed=1))
    leader.add(PROMPT)
    leader.step()
    assert serve(waiter, PROMPT).hit == 288
    assert faults(waiter) == {"abandoned_waits slow": 1}


def test_a_pause_does_not_count_as_time_spent_computing(make_engine, monkeypatch):
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 0.01)
    leader, waiter = make_engine(max_batch_tokens=300), make_engine(max_batch_tokens=300)
    waiter.add(prompt(1100, seed=1))
    waiter.step()
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
    waiter.run()
    leader.add(PROMPT)
    leader.step()
    waiting = waiter.add(PROMPT)
    run_together(waiter)
    assert_answered(waiting)
    assert faults(waiter) == {"abandoned_waits slow": 1}


def test_warm_up_and_stalls_do_not_count_in_the_pace():
    rate = prefill_rate.PrefillRate(hash_block_size=16, hidden_size=10**9, step_tokens=1000, is_on_cpu=False)
    rate.record(200, seconds=20)
    assert rate.seconds(0, 250) == pytest.approx(4000 * prefill_rate.UNMEASURED_GPU_SECONDS_PER_TOKEN, rel=0.01)
    assert rate.step_seconds(0) == 0
    for work, seconds in ((1000, 1.5), (500, 300), (1000, 1.5), (64, 0.5), (64, 0.0001)):
        rate.record(work, seconds)
        assert (rate.seconds(0, 250), rate.step_seconds(0)) == pytest.approx((6, 1.5), rel=0.01)


@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
def test_a_wait_has_a_fixed_end_once_no_more_blocks_arrive(make_engine, monkeypatch, shape):
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 10**6)
    monkeypatch.setattr(prefill_board, "STOPPED_AFTER_SECONDS", 10**6)
    leader, waiter = make_engine(max_batch_tokens=300, shape=shape), make_engine(shape=shape)
    leader.add(prompt(2000))
    leader.step()
    waiting = waiter.add(prompt(2000))
    assert not waiter.step()

    def let_pass(seconds):
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + seconds)

    for _ in range(3):
        leader.step()
        let_pass(prefill_lock.MAX_SECONDS_WITHOUT_BLOCKS + 1)
        assert not waiter.step() and not faults(waiter)
    let_pass(prefill_lock.MAX_SECONDS_WITHOUT_BLOCKS + 1)
    waiter.run()
    assert_answered(waiting)
    assert faults(waiter) == {"abandoned_waits slow": 1}


def test_a_leader_that_proves_slow_is_left_before_the_deadline(pair, monkeypatch):
    monkeypatch.setattr(prefill_lock, "PATIENCE", 1e9)
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 0)
    monkeypatch.setattr(prefill_rate, "UNMEASURED_SECONDS_PER_TOKEN", 1e-6)
    leader, _, waiter, waiting = pair()
    time.sleep(0.05)
    leader.step()
    waiter.run()
    assert_answered(waiting)
    assert (waiting.reused, faults(waiter)) == (592, {"abandoned_waits slow": 1})


def test_an_engine_that_only_waits_takes_no_steps_until_a_request_comes(pair):
    leader, led, waiter, waiting = pair()
    waiter.core.input_queue = inputs = queue.Queue()
    threading.Timer(0.3, inputs.put, ["a request"]).start()
    num_steps = 0
    while inputs.empty():
        waiter.step()
        num_steps += 1
    assert num_steps <= 3
    run_together(leader, waiter)
    assert_answered(led, waiting)


def test_another_connector_gets_its_steps_during_a_wait(make_engine, pool_name):
    leader = make_engine(max_batch_tokens=300)
    waiter = make_engine(connector=multi_connector(("MooncakeShmConnector", {"pool": pool_name})))
    led = leader.add(PROMPT, 3)
    leader.step()
    waiting = waiter.add(PROMPT, 3)
    waiter.core.input_queue = queue.Queue()
    assert not any(waiter.step() for _ in range(6))
    assert counts(waiter)["waits"] == 1
    run_together(leader, waiter)
    assert_answered(led, waiting)
    assert waiting.reused == WHOLE_BLOCKS


def test_locks_take_no_memory_and_survive_check_and_clear(pair, pool_name):
    leader, led, waiter, waiting = pair()
    with Pool(pool_name) as pool:
        assert audit(pool._store.attach(), fix=True).problems == []
        assert not waiter.step()
        pool.clear()
    run_together(leader, waiter)
    assert_answered(led, waiting)


@pytest.mark.parametrize(
    "set_up",
    [
        {},
        {"shape": "sliding"},
        {"shape": "hybrid", "engine_args": {"prefix_match_unit": 4}},
    ],
    ids=str,
)
def test_random_traffic_in_which_every_block_is_locked(make_engine, use_staging, monkeypatch, pool_name, set_up):
    use_staging()
    monkeypatch.setattr(prefill_lock, "MIN_OVERLAP_TOKENS", 16)
    monkeypatch.setattr(prefill_lock, "MARK_SPACING_TOKENS", 16)
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 0.02)
    monkeypatch.setattr(prefill_rate, "MAX_UNMEASURED_SECONDS", 0.02)
    options = {"settings": {"capacity": "1MiB"}, "max_batch_tokens": 24, "num_blocks": 28} | set_up
    engines = [make_engine(async_scheduling=is_async, **options) for is_async in (False, True)]
    with ThreadPool(1) as evictor:
        run_chaos(engines, pool_name, evictor, seed=0)
    assert sum(counts(engine)["hit_tokens"] for engine in engines) > 0
    assert all(stats["gauges"]["sharing"] for engine in engines for stats in engine.connector_stats)
    monkeypatch.setattr(prefill_lock, "GRACE_SECONDS", 600)  # A lock that was left over would now stall this.
    for engine in engines:
        with Pool(pool_name) as pool:
            pool.clear()
        engine.reset_prefix_cache()
        assert_answered(*[engine.generate(prompt(70, seed)) for seed in range(3)])
