"""Looks at a connector from outside: its counters and its pool's files."""

import gc
from collections import Counter
from pathlib import Path

from mooncake_conn import block_hashes
from tests.plugins.rig import prompt

BLOCK = 16


def counts(engine):
    """The sum of all that the engine has sent to its front end."""
    total = Counter()
    for stats in engine.connector_stats:
        total.update(stats.get("MooncakeShmConnector", stats).get("counters", {}))
    return total


def faults(engine):
    return {key: count for key, count in counts(engine).items() if " " in key}


def gauges(engine):
    return engine.connector_stats[-1]["gauges"]


def segments(pool_name, tokens=None, block=None):
    """The files of all blocks, or of every part of one block of a prompt."""
    ending = "*" if tokens is None else block_hashes(tokens, BLOCK)[block].hex()
    return sorted(Path(f"/dev/shm/mckv.{pool_name}.blocks").glob(f"*.{ending}"))


def serve(engine, tokens, max_tokens=3, **options):
    """Runs one request to its right answer, and checks that the counter agrees with the forward pass."""
    before = counts(engine)
    result = engine.generate(tokens, max_tokens, **options)
    assert result.tokens == result.expected
    assert_nothing_left(engine)
    result.hit = (counts(engine) - before)["hit_tokens"]
    assert result.hit <= result.reused
    return result


def hit(engine, tokens, **options):
    """The tokens that come from the pool, with vLLM's own cache emptied first."""
    engine.reset_prefix_cache()
    result = serve(engine, tokens, **options)
    assert result.hit == result.reused
    return result.hit


def only_warning(engine):
    (warning,) = engine.messages("WARNING")
    assert warning.startswith("mooncake-conn: ") and "\n" not in warning
    return warning


def assert_serves_without_the_cache(engine, pool_name, *words):
    for _ in range(2):
        engine.reset_prefix_cache()
        result = engine.generate(prompt(40), 3)
        assert (result.reused, result.tokens) == (0, result.expected)
    engine.assert_idle()
    assert all(word in only_warning(engine) for word in words), only_warning(engine)
    assert segments(pool_name) == []
    assert engine.connector is None or gauges(engine)["sharing"] == 0


def assert_nothing_left(engine):
    """The engine is idle, every job has had its result from every rank, and the connector keeps no request alive."""
    engine.assert_idle()
    assert not engine.core.model_executor.unanswered_jobs
    if isinstance(engine.options.connector, str):  # The tests' other connectors keep requests.
        if engine.num_kept_requests():
            gc.collect()
        assert engine.num_kept_requests() == 0
    assert not engine.messages("ERROR")
