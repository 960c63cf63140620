"""KV events: a router that follows them knows which blocks this engine can load."""

import time

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored

from mooncake_conn import Pool
from mooncake_conn.client import watcher
from mooncake_conn_plugins.vllm.scheduler import kv_events
from tests.plugins.rig import prompt
from tests.plugins.support import BLOCK, segments, serve


class Router:
    def __init__(self):
        self.blocks = {"GPU": {}, "CPU": {}}

    def publish(self, batch):
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self.__init__()
                continue
            known = self.blocks[event.medium]
            for index, block_hash in enumerate(event.block_hashes):
                if isinstance(event, BlockStored):
                    assert event.medium == "GPU" or (event.group_idx, block_hash) not in known
                    parent = event.block_hashes[index - 1] if index else event.parent_block_hash
                    tokens = event.token_ids[index * event.block_size :][: event.block_size]
                    known[event.group_idx, block_hash] = (parent, tokens, event.extra_keys[index])
                else:
                    del known[event.group_idx, block_hash]

    def shutdown(self): ...

    def await_count(self, count):
        deadline = time.monotonic() + 30
        while len(self.blocks["CPU"]) != count and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(self.blocks["CPU"]) == count


@pytest.fixture
def make_routed(make_engine, monkeypatch):
    monkeypatch.setattr(kv_events, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(kv_events, "IDLE_SECONDS", 0.2)

    def make(**options):
        config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        engine = make_engine(engine_args={"kv_events_config": config}, **options)
        engine.router = engine.scheduler.kv_event_publisher = Router()
        return engine

    return make


def test_saved_blocks_are_announced_once_as_vllm_announces_its_own(make_routed, either_copier):
    engine = make_routed(tp=2)
    for length in (70, 70, 100):
        serve(engine, prompt(length), salt="a")
    assert engine.router.blocks["CPU"] == engine.router.blocks["GPU"]
    assert len(engine.router.blocks["CPU"]) == 100 // BLOCK


def test_blocks_that_another_engine_saved_are_announced_when_they_hit(make_engine, make_routed):
    serve(make_engine(tp=2), prompt(70))
    engine = make_routed()
    assert serve(engine, prompt(70)).hit == 64
    assert len(engine.router.blocks["CPU"]) == 4


@pytest.mark.parametrize(("shape", "num_blocks"), [("full", 4), ("sliding", 8), ("hybrid", 5)])
def test_an_idle_engine_tells_of_blocks_that_someone_else_evicted(make_routed, pool_name, shape, num_blocks):
    engine = make_routed(shape=shape)
    serve(engine, prompt(70))
    engine.router.await_count(num_blocks)
    with Pool(pool_name) as pool:
        pool.clear()
    engine.router.await_count(0)


def test_blocks_are_announced_again_after_a_reset(make_routed):
    engine = make_routed()
    serve(engine, prompt(70))
    engine.reset_prefix_cache()
    assert serve(engine, prompt(70)).hit == 64
    assert len(engine.router.blocks["CPU"]) == 4


def add_hook(model):
    model.register_forward_hook(lambda *_: None)


def test_an_engine_that_stops_sharing_withdraws_its_blocks(make_routed):
    engine = make_routed()
    serve(engine, prompt(70))
    with engine.active():
        engine.core.collective_rpc("apply_model", args=(add_hook,))
    serve(engine, prompt(40, seed=1))
    engine.router.await_count(0)


@pytest.mark.every_release
@pytest.mark.parametrize(
    "options", [{"shape": "sliding"}, {"shape": "mla"}, {"shape": "chunked"}, {"speculation": "eagle"}], ids=str
)
def test_every_field_of_a_stored_block_equals_that_in_vllms_own_event(make_routed, options):
    engine = make_routed(**options)
    stored = []
    engine.router.publish = lambda batch: stored.extend(e for e in batch.events if isinstance(e, BlockStored))
    serve(engine, prompt(70), salt="a")
    own = {(e.group_idx, name): (e, i) for e in stored if e.medium == "GPU" for i, name in enumerate(e.block_hashes)}
    ours = [event for event in stored if event.medium == "CPU" and (event.group_idx, *event.block_hashes) in own]
    assert {event.group_idx for event in ours} == {group for group, _ in own}
    for event in ours:
        theirs, index = own[event.group_idx, *event.block_hashes]
        for field in set(BlockStored.__struct_fields__) - {"medium", "parent_block_hash", "token_ids"}:
            expected = getattr(theirs, field)
            assert getattr(event, field) == ([expected[index]] if isinstance(expected, list) else expected), field


def test_blocks_whose_slots_went_to_the_engines_own_new_blocks_are_withdrawn(make_routed, pool_name):
    engine = make_routed(settings={"capacity": "256KiB"}, tp=2)
    for seed in range(6):
        serve(engine, prompt(100, seed))
    whole = [len(segments(pool_name, prompt(100, seed), block)) == 2 for seed in range(6) for block in range(6)]
    assert 0 < sum(whole) < len(whole)
    engine.router.await_count(sum(whole))


def test_a_damaged_block_and_a_removed_pool_are_withdrawn(make_routed, make_engine, pool_name, monkeypatch):
    monkeypatch.setattr(watcher, "RESCAN_SECONDS", 0.05)
    engine = make_routed()
    serve(engine, prompt(1100))  # Its table outgrows a new one.
    engine.router.await_count(68)
    segments(pool_name, prompt(1100), 2)[0].unlink()
    assert serve(make_engine(role="kv_consumer"), prompt(70)).hit == 32
    engine.router.await_count(67)
    Pool(pool_name).destroy()
    engine.router.await_count(0)
