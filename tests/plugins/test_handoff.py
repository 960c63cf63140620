"""A prefill engine and a decoder on one pool, with the parameters that a router passes between them."""

import pytest

from mooncake_conn import Pool
from mooncake_conn.client import prefill_board, prefill_lock
from mooncake_conn_plugins.vllm.scheduler import save_planner
from tests.plugins.rig import multi_connector, prompt
from tests.plugins.support import counts, faults, hit, only_warning, segments, serve

SMALL_POOL = {"capacity": "1MiB"}  # About 100 blocks.
FOR_DECODER = {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    monkeypatch.setattr(prefill_lock, "HANDOFF_GRACE_SECONDS", 600)
    monkeypatch.setattr(prefill_lock, "MAX_SECONDS_WITHOUT_BLOCKS", 600)
    monkeypatch.setattr(prefill_board, "STOPPED_AFTER_SECONDS", 600)


def prefill(engine, tokens):
    """Steps until the reply leaves, and returns the options of the decoder's request."""
    result = engine.add(tokens, **FOR_DECODER)
    while result.finish_reason is None:
        engine.step()
    return {"extra_args": {"kv_transfer_params": result.kv_transfer_params}}


def handoffs(engine):
    return counts(engine)["handoffs"], counts(engine)["handoff_recomputed_tokens"]


@pytest.mark.parametrize("length", [40, 1003])
@pytest.mark.parametrize("shape", [pytest.param("full", marks=pytest.mark.every_release), "sliding", "hybrid"])
def test_the_decoder_waits_for_delayed_saves(make_engine, use_staging, shape, length):
    decoder = make_engine(role="kv_consumer", shape=shape)
    gate = use_staging()
    producer = make_engine(role="kv_producer", shape=shape, max_batch_tokens=1024)
    gate.clear()
    result = decoder.add(prompt(length), 3, **prefill(producer, prompt(length)))
    assert not decoder.step()
    gate.set()
    producer.run()
    decoder.run()
    assert (result.tokens, result.reused) == (result.expected, length // 16 * 16)
    assert (handoffs(decoder), faults(decoder)) == ((1, 0), {})


@pytest.mark.parametrize("was_stored", [False, True])
def test_other_traffic_evicts_a_prompt_only_after_its_decoder_has_it(make_engine, was_stored):
    producer, decoder, other = (make_engine(SMALL_POOL, role=role) for role in ("kv_both", "kv_consumer", "kv_both"))
    if was_stored:
        serve(other, prompt(500))
    options = prefill(producer, prompt(500))
    for seed in range(1, 13):
        serve(other, prompt(400, seed))
    assert hit(decoder, prompt(500), **options) == 496
    assert handoffs(decoder) == (1, 0)
    for seed in range(13, 25):
        serve(other, prompt(400, seed))
    assert hit(decoder, prompt(500)) == 0


def test_an_aborted_prefill_reserves_nothing(make_engine):
    producer = make_engine(SMALL_POOL, max_batch_tokens=256)
    result = producer.add(prompt(500), extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    producer.step()
    producer.abort(result.id)
    for seed in range(1, 13):
        serve(producer, prompt(400, seed))
    assert hit(producer, prompt(500)) == 0


@pytest.mark.parametrize("loss", ["cleared", "damaged"])
def test_a_decoder_that_must_recompute_says_so(make_engine, pool_name, loss):
    producer, decoder = make_engine(role="kv_producer"), make_engine(role="kv_consumer")
    options = prefill(producer, prompt(100))
    if loss == "cleared":
        with Pool(pool_name) as pool:
            pool.clear()
    else:
        segments(pool_name, prompt(100), 2)[0].unlink()
    num_loaded = 0 if loss == "cleared" else 32
    assert hit(decoder, prompt(100), **options) == num_loaded
    assert handoffs(decoder) == (1, 96 - num_loaded)
    if loss == "cleared":
        assert "96 of its tokens are computed again" in only_warning(decoder)


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_clients_shift_of_positions_never_reaches_the_pool(make_engine, pool_name, is_alone):
    options = {} if is_alone else {"connector": multi_connector(("MooncakeShmConnector", {"pool": pool_name}))}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    engine = make_engine(engine_args={"hf_overrides": rope}, **options)
    result = engine.add(prompt(40), extra_args={"kv_transfer_params": {"mrope_position_delta": -5}})
    sent_to_workers = result.request.sampling_params.extra_args["kv_transfer_params"]
    engine.run()
    assert result.tokens == result.expected
    assert (bool(sent_to_workers), len(segments(pool_name))) == ((False, 2) if is_alone else (True, 0))


def test_beside_another_connector_the_reply_is_left_to_that_one(make_engine, pool_name):
    engine = make_engine(connector=multi_connector(("MooncakeShmConnector", {"pool": pool_name})))
    assert prefill(engine, prompt(100)) == {"extra_args": {"kv_transfer_params": None}}


@pytest.mark.parametrize("shape", ["full", "sliding"])
def test_the_decoder_waits_for_what_the_prefill_had_in_its_own_cache(make_engine, use_staging, pool_name, shape):
    decoder = make_engine(role="kv_consumer", shape=shape)
    gate = use_staging()
    producer = make_engine(role="kv_producer", shape=shape, max_batch_tokens=1024)
    serve(producer, prompt(1003))
    with Pool(pool_name) as pool:
        pool.clear()
    gate.clear()
    result = decoder.add(prompt(1003), 3, **prefill(producer, prompt(1003)))
    has_computed = decoder.step()
    gate.set()
    producer.run()
    decoder.run()
    assert not has_computed
    assert (result.tokens, result.reused, handoffs(decoder)) == (result.expected, 992, (1, 0))


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_a_shared_prefix_is_kept_until_its_last_decoder_has_it(make_engine, order, at_once):
    roles = ("kv_both", "kv_consumer", "kv_both")
    producer, decoder, other = (make_engine(SMALL_POOL, role=role, max_batch_tokens=1024) for role in roles)
    prompts = [prompt(320) + prompt(100, seed) for seed in (101, 102)]
    results = []
    for each in prompts:
        results.append(producer.add(each, **FOR_DECODER))
        if not at_once:
            producer.run()
    producer.run()
    options = [{"extra_args": {"kv_transfer_params": result.kv_transfer_params}} for result in results]
    for index in order:
        assert hit(decoder, prompts[index], **options[index]) == 416
        for seed in range(1, 13):
            serve(other, prompt(400, seed + 20 * index))
    assert handoffs(decoder) == (2, 0)
    assert [hit(decoder, each) for each in prompts] == [0, 0]


def assert_decoder_awaits_the_rest(decoder, producer, prefilled, gate):
    """Ends a prefill of 1,003 tokens while its further saves are held back."""
    gate.clear()
    while prefilled.finish_reason is None:
        producer.step()
    result = decoder.add(prompt(1003), 3, extra_args={"kv_transfer_params": prefilled.kv_transfer_params})
    has_computed = decoder.step()
    gate.set()
    producer.run()
    decoder.run()
    assert not has_computed
    assert (result.tokens, result.reused) == (result.expected, 992)


def test_the_decoder_waits_for_a_prefill_whose_own_load_failed(make_engine, use_staging, pool_name):
    decoder = make_engine(role="kv_consumer")
    serve(make_engine(), prompt(100))
    segments(pool_name, prompt(100), 0)[0].unlink()
    gate = use_staging()
    producer = make_engine(max_batch_tokens=1024)
    prefilled = producer.add(prompt(1003), **FOR_DECODER)
    while not faults(producer):
        producer.step()
    assert_decoder_awaits_the_rest(decoder, producer, prefilled, gate)


def test_the_decoder_waits_for_the_last_window_when_earlier_ones_were_lost(make_engine, use_staging):
    decoder = make_engine(role="kv_consumer", shape="sliding")
    gate = use_staging()
    producer = make_engine(role="kv_producer", shape="sliding", max_batch_tokens=600)
    prefilled = producer.add(prompt(1003), **FOR_DECODER)
    with pytest.MonkeyPatch.context() as patch:
        split = save_planner._split_spare
        patch.setattr(save_planner, "_split_spare", lambda *given: (split(*given)[0], {}))
        producer.step()
    gate.copiers[0].drain()
    assert_decoder_awaits_the_rest(decoder, producer, prefilled, gate)
