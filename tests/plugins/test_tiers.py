"""Engines on different pools with one folder tier, on vLLM's own scheduler and tensors."""

import contextlib
import itertools
import signal
from pathlib import Path

import pytest
from vllm.lora.request import LoRARequest

from mooncake_conn import block_hashes
from mooncake_conn.tiers import mover
from tests.plugins.rig import HASHES_LOOKAHEAD, prompt
from tests.plugins.rig import engine as rig_engine
from tests.plugins.support import BLOCK, assert_nothing_left, counts, hit, serve
from tests.tiers.fixtures import PATIENT
from tests.tiers.hosts import wait_until

pytestmark = pytest.mark.tier


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def make_host(pool_dir, make_engine, folder, monkeypatch):
    """`make_engine`, each with a pool of its own and the one tier."""
    for limit in ("START_SECONDS", "QUIET_SECONDS", "STUCK_SECONDS"):
        monkeypatch.setattr(mover.supervisor, limit, PATIENT)
    monkeypatch.setattr(rig_engine, "STALL_SECONDS", PATIENT)
    numbers = itertools.count()

    def make(settings=None, timeout=PATIENT, **options):
        own = {"directory": str(pool_dir), "pool": f"host-{next(numbers)}", "tiers": [f"{folder}?timeout={timeout}"]}
        engine = make_engine(own | (settings or {}), **options)
        wait_until(lambda: mover_of(engine).live_tiers, "the tier")
        return engine

    return make


def mover_of(engine):
    return engine.connector._scheduler._client._prefetcher._mover


def tier_count(engine, name):
    """An engine reports only in its steps, so this serves a request that is too short to cache."""
    serve(engine, [1], max_tokens=1)
    return sum(count for key, count in counts(engine).items() if key.startswith(f"tier_{name} "))


def published(engine):
    pool = engine.options.settings
    return list(Path(pool["directory"]).glob(f"mckv.{pool['pool']}.blocks/*"))


def write(engine, tokens, **options):
    """Serves a request, and waits until every part that it saved is in the tier."""
    result = serve(engine, tokens, **options)
    names = published(engine)
    wait_until(lambda: tier_count(engine, "written_blocks") == len(names), f"{len(names)} blocks")
    return result


@contextlib.contextmanager
def frozen_mover(engine):
    process = mover_of(engine).process
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("written", "read", "num_parts"),
    [({"tp": 2}, {}, 2), ({}, {"tp": 2}, 1), ({"tp": 2, "pp": 2}, {"pp": 2}, 4)],
    ids=str,
)
def test_every_ranks_part_travels_and_hits_under_another_split(make_host, written, read, num_parts):
    write(make_host(**written), prompt(70))
    reader = make_host(**read)
    assert [hit(reader, prompt(70)) for _ in range(2)] == [64, 64]
    assert (tier_count(reader, "fetched_blocks"), tier_count(reader, "written_blocks")) == (4 * num_parts, 0)
    assert not reader.messages("WARNING")


def test_a_block_that_lacks_one_ranks_part_ends_the_hit(make_host, folder):
    write(make_host(tp=2), prompt(70))
    next(folder.glob(f"*/??/*.{block_hashes(prompt(70), BLOCK)[2].hex()}")).unlink()
    assert hit(make_host(tp=2), prompt(70)) == 32


@pytest.mark.parametrize(("shape", "num_fetched"), [("sliding", 8 + 2), ("hybrid", 8 + 1), ("recurrent", 1)])
def test_a_window_and_a_state_fetch_only_what_the_hit_needs(make_host, shape, num_fetched):
    write(make_host(shape=shape), prompt(135))
    reader = make_host(shape=shape)
    assert hit(reader, prompt(135)) == 128
    assert tier_count(reader, "fetched_blocks") == num_fetched


@pytest.mark.parametrize(
    ("role", "limit", "num_stored"), [("kv_both", 99, 2), ("kv_consumer", 99, 0), ("kv_both", 0, 0)]
)
def test_only_a_request_that_saves_gives_the_tier_what_it_lacks(
    make_host, make_engine, folder, role, limit, num_stored
):
    options = {"extra_args": {"kv_transfer_params": {"max_offload_tokens": limit}}}
    reader = make_host(role=role)
    serve(make_engine(reader.options.settings | {"tiers": None}), prompt(40))
    assert hit(reader, prompt(40) + prompt(7, seed=1), **options) == 32
    serve(reader, prompt(32) + prompt(20, seed=2), max_tokens=1, **options)
    mover_of(reader).close()  # It writes what is queued.
    first_blocks = [each.hex() for each in block_hashes(prompt(32), BLOCK)]
    assert sum(file.suffix[1:] in first_blocks for file in folder.glob("*/??/*")) == num_stored


def test_staged_copies_reach_the_tier_and_come_back(make_host, use_staging):
    use_staging()
    options = {"shape": "sliding", "tp": 2, "async_scheduling": True}
    reply = write(make_host(**options), prompt(40), max_tokens=40).tokens
    assert hit(make_host(**options), prompt(40) + reply[:30]) == 64


def test_a_drafters_blocks_hit_only_if_the_next_token_agrees(make_host):
    write(make_host(speculation="eagle"), prompt(100))
    reader = make_host(speculation="eagle")
    assert hit(reader, prompt(64) + prompt(40, seed=1)) == 48
    assert hit(reader, prompt(100)) == (96 if HASHES_LOOKAHEAD else 80)


def test_an_adapters_blocks_hit_for_the_same_weights_only(make_host, tmp_path):
    (path := tmp_path / "adapter").mkdir()
    (path / "adapter_config.json").write_text("{}")

    def adapter(weights):
        (path / "adapter_model.safetensors").write_text(weights)
        return LoRARequest("adapter", 1, str(path))

    write(make_host(lora=True), prompt(40), lora=(lora := adapter("old")))
    reader = make_host(lora=True)
    assert [hit(reader, prompt(40), lora=each) for each in (None, lora)] == [0, 32]
    assert hit(make_host(lora=True), prompt(40), lora=adapter("newer")) == 0


def test_others_run_while_requests_wait_and_one_of_those_can_be_aborted(make_host):
    writer, reader = make_host(), make_host()
    for seed in range(2):
        write(writer, prompt(70, seed))
    serve(reader, prompt(40, seed=2))
    with frozen_mover(reader):
        aborted, waiting = (reader.add(prompt(70, seed), 3) for seed in range(2))
        local = reader.add(prompt(40, seed=2), 20)
        for _ in range(50):
            reader.step()
        assert (local.tokens, waiting.tokens, aborted.tokens) == (local.expected, [], [])
        reader.abort(aborted.id)
        assert mover_of(reader).num_pending_fetches == 1
    reader.run()
    assert (waiting.tokens, waiting.reused) == (waiting.expected, 64)
    assert_nothing_left(reader)
    assert hit(reader, prompt(70, seed=0)) == 64


def test_a_request_stops_waiting_at_the_deadline(make_host):
    write(make_host(), prompt(70))
    reader = make_host(timeout=0.1)
    with frozen_mover(reader):
        assert hit(reader, prompt(70)) == 0


def test_a_damaged_block_is_a_miss_even_without_verify_and_is_written_again(make_host, folder):
    write(make_host(), prompt(70))
    (file,) = folder.glob(f"*/??/*.{block_hashes(prompt(70), BLOCK)[2].hex()}")
    damaged = bytearray(file.read_bytes())
    damaged[500] ^= 1
    file.write_bytes(damaged)

    reader = make_host({"verify": False})
    assert hit(reader, prompt(70)) == 32
    (warning,) = reader.messages("WARNING")
    assert "damaged block" in warning and tier_count(reader, "damaged_blocks") == 1
    wait_until(lambda: tier_count(reader, "written_blocks") == 1)
    assert hit(make_host(), prompt(70)) == 64


def test_saves_that_no_step_has_reported_are_written_when_the_engine_ends(make_host, use_staging):
    gate = use_staging()
    writer = make_host()
    gate.clear()
    result = writer.add(prompt(70))
    while not result.finish_reason:
        writer.step()
    gate.set()
    wait_until(lambda: len(published(writer)) == 4, "the saves")
    writer.close()
    assert hit(make_host(), prompt(70)) == 64
