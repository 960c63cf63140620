"""Beside a prefill/decode connector, under vLLM's MultiConnector."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from tests.plugins.rig import multi_connector, prompt
from tests.plugins.support import counts, faults, hit, segments, serve
from tests.plugins.test_rig import STORE, DictConnector


class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class PrefillConnector(DictConnector):
    """Like vLLM's own prefill/decode connectors, it needs its own handshake and takes no other."""

    greetings = None

    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata(self, metadata):
        assert all(isinstance(each, Greeting) for each in metadata.values())
        self.greetings = metadata


class SynchronousConnector(DictConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return super().get_num_new_matched_tokens(request, num_computed_tokens)[0], False

    def get_finished(self, finished_req_ids):
        return None, None


class EndlessConnector(DictConnector):
    def get_finished(self, finished_req_ids):
        return None, None


class FailingConnector(SynchronousConnector):
    def start_load_kv(self, forward_context, **kwargs):
        self.bad_blocks = {block for pairs in self._get_connector_metadata().loads.values() for _, block in pairs}

    def get_block_ids_with_load_errors(self):
        return self.bad_blocks


@pytest.fixture(autouse=True)
def empty_store():
    STORE.clear()


@pytest.fixture
def make_multi(make_engine, pool_name):
    def make(other=PrefillConnector, ours_first=False, fields=None, **options):
        children = [(other, {}), ("MooncakeShmConnector", {"pool": pool_name})]
        return make_engine(connector=multi_connector(*children[:: -1 if ours_first else 1], **fields or {}), **options)

    return make


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.every_release
def test_each_connector_gets_its_own_handshake_and_we_share(make_engine, make_multi, ours_first):
    serve(make_engine(), prompt(70))
    engine = make_multi(ours_first=ours_first, tp=2)
    assert hit(engine, prompt(70)) == 64
    assert len(engine.connector._connectors[ours_first].greetings) == 2
    assert "with 1 other engine and 4 blocks" in engine.messages("INFO")[0]


def test_kv_that_the_other_connector_brought_is_saved_too(make_engine, make_multi):
    make_engine(connector=DictConnector).generate(prompt(70))
    engine = make_multi()
    result = serve(engine, prompt(70))
    assert (result.reused, result.hit, counts(engine)["saved_blocks"]) == (64, 0, 4)
    assert hit(make_engine(), prompt(70)) == 64


def test_nothing_is_saved_on_top_of_another_connectors_synchronous_load(make_engine, make_multi, pool_name):
    make_engine(connector=DictConnector).generate(prompt(40))
    assert serve(make_multi(SynchronousConnector), prompt(70)).reused == 32
    assert segments(pool_name) == []


@pytest.mark.parametrize("num_steps_between", [0, 4])
def test_nothing_is_saved_on_a_siblings_failed_synchronous_load(make_engine, make_multi, pool_name, num_steps_between):
    make_engine(connector=DictConnector).generate(prompt(40))
    engine = make_multi(FailingConnector, async_scheduling=True)
    engine.run()
    for cache in engine.workers[0].caches:
        cache.check = lambda *_: None  # This engine does compute on garbage, which must not spread.
    failing = engine.add(prompt(40))
    engine.step()
    engine.abort(failing.id)
    for _ in range(num_steps_between):
        engine.step()
    sibling = engine.add(prompt(100))
    engine.step()
    engine.step()
    assert (sibling.reused, segments(pool_name)) == (32, [])


def test_an_evicted_block_cannot_fail_a_request(make_engine, make_multi, pool_name):
    serve(make_engine(), prompt(70))
    segments(pool_name, prompt(70), 2)[0].unlink()
    engine = make_multi()
    assert hit(engine, prompt(70)) == 32
    assert "kv_load_failure_policy is now 'recompute'" in engine.messages("WARNING")[0]
    assert make_multi(fields={"kv_load_failure_policy": "recompute"}).messages("WARNING") == []


@pytest.mark.every_release
def test_a_reset_leaves_blocks_that_another_connector_fills_after_our_load_failed(make_engine, make_multi, pool_name):
    make_engine(connector=DictConnector).generate(prompt(70))
    serve(make_engine(), prompt(70))
    segments(pool_name, prompt(70), 0)[0].unlink()
    engine = make_multi(EndlessConnector, ours_first=True)
    result = engine.add(prompt(70))
    for _ in range(6):
        engine.step()
    assert (sum(faults(engine).values()), result.request.status.name) == (1, "WAITING_FOR_REMOTE_KVS")
    with engine.active():
        assert not engine.core.reset_prefix_cache()


def test_our_counts_survive_the_multi_connectors_wrapping(make_multi):
    engine = make_multi()
    serve(engine, prompt(70))
    rebuilt = KVConnectorFactory.get_connector_class_by_name("MultiConnector").build_kv_connector_stats
    total, *others = map(rebuilt, engine.connector_stats)
    for each in others:
        total = total.aggregate(each)
    assert total.reduce()["MooncakeShmConnector"]["asked_tokens"] == 70
