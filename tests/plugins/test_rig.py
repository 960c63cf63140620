"""The rig itself: it passes what is right, and goes red on what is wrong."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_tp_group
from vllm.lora.request import LoRARequest

from tests.plugins.rig import HASHES_LOOKAHEAD, LAYOUTS, SHAPES, Media, WrongKVError, multi_connector, prompt

pytestmark = pytest.mark.scheduler

STORE = {}  # block hash -> (layer, head) -> bytes
both_schedulers = pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])


@dataclass
class Jobs(base.KVConnectorMetadata):
    loads: dict = field(default_factory=dict)
    saves: list = field(default_factory=list)


class DictConnector(base.KVConnectorBase_V1):
    """The least that shares the prompts of one full-attention group, head by head."""

    def __init__(self, config, role, kv_cache_config):
        super().__init__(config, role, kv_cache_config)
        self.size, self.num_blocks = config.cache_config.block_size, kv_cache_config.num_blocks
        self.jobs, self.requests, self.loaded = Jobs(), {}, set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        hashes = request.block_hashes[num_computed_tokens // self.size :]
        count = next((i for i, block_hash in enumerate(hashes) if block_hash not in STORE), len(hashes))
        self.first = num_computed_tokens // self.size
        return count * self.size, count > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.requests[request.request_id] = request
        if num_external_tokens:
            pairs = list(zip(request.block_hashes, blocks.get_block_ids()[0], strict=False))
            self.jobs.loads[request.request_id] = pairs[self.first :][: num_external_tokens // self.size]

    def build_connector_meta(self, step):
        for request_id, count in step.num_scheduled_tokens.items():
            request = self.requests[request_id]
            num_full = min(request.num_computed_tokens + count, request.num_prompt_tokens) // self.size
            block_ids = step.kv_connector_block_state.get_block_ids(request_id)[0]
            self.jobs.saves += zip(request.block_hashes[:num_full], block_ids, strict=False)
        jobs, self.jobs = self.jobs, Jobs()
        return jobs

    def register_kv_caches(self, kv_caches):
        self.heads = {
            (name, get_tp_group().rank_in_group * cache.shape[1] + head): cache[:, head]
            .view(torch.uint8)
            .unflatten(0, (self.num_blocks, -1))
            for name, cache in kv_caches.items()
            for head in range(cache.shape[1])
        }

    def start_load_kv(self, forward_context, **kwargs):
        for request_id, pairs in self._get_connector_metadata().loads.items():
            self.loaded.add(request_id)
            for block_hash, block in pairs:
                for part, pages in self.heads.items():
                    pages[block] = STORE[block_hash][part].view_as(pages[block])

    def wait_for_save(self):
        for block_hash, block in self._get_connector_metadata().saves:
            STORE.setdefault(block_hash, {}).update({part: pages[block].clone() for part, pages in self.heads.items()})

    def get_finished(self, finished_req_ids):
        loaded, self.loaded = self.loaded, set()
        return None, loaded

    def wait_for_layer_load(self, layer_name): ...

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs): ...


@pytest.fixture(autouse=True)
def empty_store():
    STORE.clear()


def churn(engine, seed=0):
    """Random arrivals with shared prefixes, and some aborts."""
    rng, results = random.Random(seed), []
    for i in range(30):
        tokens = prompt(rng.choice([16, 48, 64, 70]), seed=rng.randrange(3)) + prompt(rng.choice([0, 9, 16]), 10 + i)
        results.append(engine.add(tokens, max_tokens=rng.randint(1, 50)))
        for _ in range(rng.randrange(4)):
            engine.step()
        if rng.random() < 0.15:
            engine.abort(rng.choice(results).id)
    engine.run()
    engine.assert_idle()
    assert all(result.tokens == result.expected or result.finish_reason == "abort" for result in results)
    assert any(result.num_preemptions for result in results)
    return [result for result in results if result.finish_reason == "length"]


def tight(shape):
    """Limits under which `churn` is chunked and preempted."""
    return {"shape": shape, "max_batch_tokens": 40, "num_blocks": 10 if shape == "recurrent" else 28}


@both_schedulers
@pytest.mark.parametrize("shape", SHAPES)
def test_vllms_own_prefix_cache_and_preemption_read_only_right_bytes(make_engine, shape, async_scheduling):
    engine = make_engine(connector=None, async_scheduling=async_scheduling, **tight(shape))
    assert type(engine.scheduler).__name__ == ("AsyncScheduler" if async_scheduling else "Scheduler")
    assert any(result.reused for result in churn(engine))


@both_schedulers
@pytest.mark.parametrize("shape", ["full", "sliding", "hybrid"])
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "pp": 2},
        {"speculation": "eagle", "draft_looks_ahead": HASHES_LOOKAHEAD},
        {"prefix_caching": False},
        {"legacy_runner": True},
    ],
    ids=str,
)
def test_other_set_ups_read_only_right_bytes(make_engine, shape, options, async_scheduling):
    engine = make_engine(connector=None, async_scheduling=async_scheduling, **tight(shape), **options)
    assert any(result.reused for result in churn(engine)) == engine.options.prefix_caching


@pytest.mark.parametrize("speculation", ["ngram", "eagle", "mtp"])
def test_some_drafts_are_accepted_and_some_rejected(make_engine, speculation):
    result = make_engine(connector=None, speculation=speculation).generate(prompt(20), max_tokens=100)
    assert result.tokens == result.expected
    assert {len(span) for span in result.sequence.forward_passes[1:]} == {1, 2, 3, 4}


@both_schedulers
@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"legacy_runner": True}], ids=str)
def test_a_connector_under_churn_loads_only_right_bytes(make_engine, options, async_scheduling):
    options = options | tight("full") | {"prefix_caching": False, "async_scheduling": async_scheduling}
    assert any(result.reused for result in churn(make_engine(connector=DictConnector, **options)))


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2},
        {"pp": 2},
        {"kernel_block_size": 4},
        {"shape": "padded"},
        {"connector": multi_connector((DictConnector, {}))},
        *({"layout": layout} for layout in LAYOUTS),
    ],
    ids=lambda options: str(options)[:30],
)
def test_a_head_holds_the_same_bytes_however_it_is_placed(make_engine, options):
    cold = make_engine(connector=DictConnector).generate(prompt(64), max_tokens=4)
    warm = make_engine(**{"connector": DictConnector} | options).generate(prompt(64), max_tokens=4)
    assert (cold.computed, warm.computed, warm.reused) == (64, 1, 63)
    assert warm.tokens == cold.tokens == cold.expected


@pytest.mark.parametrize("options", [{"shape": "mla"}, {"kv_heads": 2}], ids=str)
def test_ranks_that_replicate_a_head_hold_equal_bytes(make_engine, options):
    engine = make_engine(connector=None, tp=4, **options)
    engine.generate(prompt(40))
    first, *others = (worker.caches[0].words for worker in engine.workers)
    assert [(words == first).all() for words in others] == [True, "shape" in options, "shape" in options]


def test_a_hit_inside_a_block_gets_a_copy_of_it(make_engine):
    engine = make_engine(connector=None, shape="hybrid", engine_args={"prefix_match_unit": 8})
    assert [engine.generate(prompt(44)).reused for _ in range(2)] == [0, 40]


@pytest.mark.parametrize("tp", [1, 2])
def test_one_wrong_loaded_bit_is_caught(make_engine, tp):
    make_engine(connector=DictConnector).generate(prompt(64))
    list(STORE.values())[2]["model.layers.1.self_attn.attn", 3].numpy()[0, 5, -1] ^= 1
    with pytest.raises(WrongKVError, match=r"position 37 of model\.layers\.1"):
        make_engine(connector=DictConnector, tp=tp).generate(prompt(64))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_wrong_bit_in_any_layer_is_caught(make_engine, shape):
    for index in range(len(make_engine(connector=None, shape=shape).workers[0].caches)):
        engine = make_engine(connector=None, shape=shape)
        result = engine.add(prompt(10), max_tokens=2)
        engine.step()
        cache = engine.workers[0].caches[index]
        cache.words[engine.workers[0].requests[result.id].block_ids[cache.group][0], -1, 0, -1] ^= 1
        with pytest.raises(WrongKVError, match=cache.name):
            engine.run()


def test_a_skipped_load_is_caught_even_in_blocks_that_held_the_same_prompt(make_engine):
    engine = make_engine(connector=DictConnector, prefix_caching=False, num_blocks=3)
    engine.generate(prompt(20))
    engine.workers[0].connector.heads = {}
    with pytest.raises(WrongKVError, match="read junk"):
        engine.generate(prompt(20))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"weights": 1}),
        ({}, {"dtype": "bfloat16"}),
        ({"cache_dtype": "fp8"}, {"cache_dtype": "fp8", "kv_scale": 2.0}),
        ({"speculation": "eagle"}, {"speculation": "eagle", "draft_weights": 1}),
    ],
    ids=str,
)
def test_kv_of_another_model_is_caught(make_engine, ours, theirs):
    make_engine(connector=DictConnector, **theirs).generate(prompt(70))
    with pytest.raises(WrongKVError):
        make_engine(connector=DictConnector, **ours).generate(prompt(70))


def test_a_drafters_kv_depends_on_the_next_token(make_engine):
    make_engine(connector=DictConnector, speculation="eagle").generate([*prompt(32), 1])
    engine = make_engine(connector=DictConnector, speculation="eagle")
    if not HASHES_LOOKAHEAD:
        with pytest.raises(WrongKVError, match="position 31"):
            engine.generate([*prompt(32), 2])
    else:  # The hash covers it.
        assert engine.generate([*prompt(32), 2]).reused == 16


def test_the_holes_in_vllms_hashes_are_caught(make_engine, tmp_path):
    engine = make_engine(connector=None, lora=True)
    engine.generate(prompt(40), media=[Media(4, 8, "cat", identifier="0")])
    with pytest.raises(WrongKVError, match="position 4 "):
        engine.generate(prompt(40), media=[Media(4, 8, "dog", identifier="0")])

    engine = make_engine(connector=None, lora=True)
    (tmp_path / "adapter_model.safetensors").write_text("old")
    engine.generate(prompt(40), lora=LoRARequest("a", 1, str(tmp_path)))
    (tmp_path / "adapter_model.safetensors").write_text("new")
    assert engine.generate(prompt(40), lora=LoRARequest("a", 1, str(tmp_path))).reused == 32
    with pytest.raises(WrongKVError):
        engine.generate(prompt(40), lora=LoRARequest("a", 1, str(tmp_path), load_inplace=True))


def test_each_kind_of_input_changes_the_output_and_hits_only_itself(make_engine):
    engine = make_engine(connector=None, lora=True)
    inputs = [
        {"tokens": prompt(40)},
        {"tokens": prompt(40), "salt": "a"},
        {"tokens": prompt(40), "lora": LoRARequest("a", 1, "/adapters/a")},
        {"tokens": prompt(40), "media": [Media(4, 20, "cat")]},
        {"tokens": None, "embeddings": torch.ones(40, 64)},
        {"tokens": None, "embeddings": torch.zeros(40, 64)},
    ]
    cold, warm = ([engine.generate(max_tokens=3, **options) for options in inputs] for _ in range(2))
    assert {result.reused for result in cold} == {0}
    assert {result.reused for result in warm} == {32}
    assert len({tuple(result.tokens) for result in cold + warm}) == len(inputs)


def test_engines_in_one_process_keep_their_own_hash_seeds(make_engine):
    seeds = ["1", "2", "1", None, None]
    engines = [make_engine(connector=DictConnector, hash_algorithm="xxhash", hash_seed=seed) for seed in seeds]
    assert [engine.generate(prompt(40)).reused for engine in engines] == [0, 0, 32, 0, 0]
    warnings = [engine.messages("WARNING", logger="kv_cache_utils") for engine in engines]
    assert [len(messages) for messages in warnings] == [0, 0, 0, 1, 1]


def test_a_leaked_block_is_caught(make_engine):
    engine = make_engine(connector=None)
    engine.scheduler.kv_cache_manager.block_pool.get_new_blocks(1)
    with pytest.raises(AssertionError, match="1 blocks are still held"):
        engine.assert_idle()
