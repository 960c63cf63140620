"""Engines of several ranks share with each other, and with engines of another size."""

import functools

from mooncake_conn import Pool
from tests.engine.answers import random_prompt
from tests.engine.counts import assert_served, wait_until
from tests.engine.segments import block_files, damage

BY_TWO, BY_ONE = random_prompt(128), random_prompt(128, seed=1)
WHOLE = 127
TWO_RANKS = {"tensor_parallel_size": 2}


def test_tensor_parallel_sizes_share_in_every_direction(start_engine, llama, reference, pool_dir):
    settings = {"directory": pool_dir, "capacity": "16MiB"}
    writer, reader = (start_engine(llama, settings, **TWO_RANKS) for _ in range(2))
    single = start_engine(llama, settings)
    colds = reference.generate_batch([BY_TWO, BY_ONE])

    assert_served(writer, BY_TWO, colds[0], 0)
    halves = block_files(pool_dir)
    assert (len(halves), writer.counts()["saved_blocks"]) == (8, 4)
    assert_served(reader, BY_TWO, colds[0], WHOLE)
    assert_served(single, BY_TWO, colds[0], WHOLE)
    assert_served(single, BY_ONE, colds[1], 0)
    assert_served(reader, BY_ONE, colds[1], WHOLE)
    assert len(block_files(pool_dir)) == 8 + 4
    assert writer.counts()["save_bytes"] == single.counts()["save_bytes"]
    for engine in (writer, reader, single):
        assert len(engine.messages()) == len(engine.messages("INFO")) == 1
    with Pool(directory=pool_dir) as pool:
        assert pool.capacity == 16 << 20  # For the host, not for each rank.

    for file in halves[:4]:  # All that one rank wrote.
        damage(file)
    for engine in (writer, reader):
        engine.reset_prefix_cache()
    assert_served(reader, BY_TWO, colds[0], 0, failed_loads=1)
    assert_served(writer, BY_TWO, colds[0], WHOLE)


def test_a_replicated_kv_head_is_stored_once(start_engine, tiny_model, pool_dir):
    model = tiny_model("llama", num_key_value_heads=1)
    double, single = (
        start_engine(model, {"directory": pool_dir}, **TWO_RANKS),
        start_engine(model, {"directory": pool_dir}),
    )
    assert_served(single, BY_TWO, double.generate(BY_TWO), WHOLE)
    assert_served(double, BY_ONE, single.generate(BY_ONE), WHOLE)
    assert len(block_files(pool_dir)) == 4 + 4
    assert double.counts()["save_bytes"] == single.counts()["save_bytes"] > 0


def test_sliding_windows_cross_tensor_parallel_sizes(start_engine, gemma, pool_name):
    double, single = start_engine(gemma, {"pool": pool_name}, **TWO_RANKS), start_engine(gemma, {"pool": pool_name})
    for writer, reader, prompt in ((double, single, [*BY_TWO, 1]), (single, double, [*BY_ONE, 1])):
        assert_served(reader, prompt, writer.generate(prompt), 128)


def test_pipelines_share_and_recompute_what_one_stage_has_lost(start_engine, llama, reference, pool_dir):
    writer, reader = (start_engine(llama, {"directory": pool_dir}, pipeline_parallel_size=2) for _ in range(2))
    cold = reference.generate(BY_TWO)
    assert_served(writer, BY_TWO, cold, 0)
    assert_served(reader, BY_TWO, cold, WHOLE)
    parts = block_files(pool_dir)
    assert len(parts) == 8
    for file in parts[:4]:
        damage(file)
    reader.reset_prefix_cache()
    assert_served(reader, BY_TWO, cold, 0, failed_loads=1)


def gate_the_copies():
    from mooncake_conn_plugins.common import staging
    from tests.plugins.streams import Gate, GatedCopier

    staging.make_copier = functools.partial(GatedCopier, gate=Gate())


def let_copies_run(worker, may_run):
    from mooncake_conn_plugins.common import staging

    gate = staging.make_copier.keywords["gate"]
    if may_run:
        gate.set()
    else:
        gate.clear()


def test_a_reset_ends_the_background_saves_of_every_rank(start_engine, llama, pool_dir):
    engine = start_engine(llama, {"directory": pool_dir}, prepare=gate_the_copies, **TWO_RANKS)
    engine.call(lambda llm: llm.collective_rpc(let_copies_run, args=(False,)))
    cold = engine.generate(BY_TWO, waits_for_saves=False)
    engine.reset_prefix_cache()
    engine.call(lambda llm: llm.collective_rpc(let_copies_run, args=(True,)))
    assert_served(engine, BY_TWO, cold, 0)
    wait_until(lambda: len(block_files(pool_dir)) == 8, "the saves")
    engine.reset_prefix_cache()
    assert_served(engine, BY_TWO, cold, WHOLE)
    assert engine.counts()["skipped_saves cancelled"] >= 4


def test_data_parallel_replicas_share(start_server, llama, pool_name):
    server = start_server(llama, {"pool": pool_name}, data_parallel_size=2, api_server_count=1)
    cold = server.generate(BY_TWO, headers={"X-data-parallel-rank": "0"})
    assert_served(server, BY_TWO, cold, WHOLE, headers={"X-data-parallel-rank": "1"})
    assert len(server.messages("INFO")) == 2 and not server.messages("WARNING")
