import random
import re
import shlex

import pytest

from mooncake_conn import Pool, block_hashes
from tests.cli.program import Program

BLOCK = bytes(8000)


def ask(pool, num_documents, num_requests=300):
    """Ask for documents of four blocks at random, and return the share of hits."""
    blocks, generator, num_hits = pool.namespace({"model": "a"}), random.Random(0), 0
    for _ in range(num_requests):
        hashes = block_hashes([generator.randrange(num_documents)] * 64)
        num_hits += blocks.match(hashes)
        blocks.put(hashes, [BLOCK] * 4)
    return num_hits / (4 * num_requests)


@pytest.fixture
def pool(pool_dir):
    """It holds about 30 documents."""
    with Pool(capacity="1MiB", directory=pool_dir) as pool:
        yield pool


def rates(cli):
    (report,) = cli.json("status")["pools"]
    return {point["capacity_ratio"]: point["hit_rate"] for point in report["sizing"]}


def test_too_little_traffic_gives_no_figures(pool, cli):
    ask(pool, 5, num_requests=10)
    assert rates(cli) == dict.fromkeys([0.25, 0.5, 1, 2, 4])
    assert "too little traffic" in cli("status").splitlines()[-1]


def test_the_advice_can_be_pasted_and_gives_the_hits_that_it_promised(pool, cli):
    assert ask(pool, 50) == pytest.approx(rates(cli)[1], abs=0.05)
    promised = rates(cli)[2]
    *_, sizes, figures, advice = cli("status").splitlines()
    assert "1 MiB (now)" in sizes and f"{promised:.0%}" in figures
    assert advice.startswith("Twice the memory would raise")

    Program()(*shlex.split(re.search("`mooncake-conn (.*)`", advice)[1]))
    assert pool.capacity == 2 << 20
    assert rates(cli)[1] is None
    pool.clear()
    assert ask(pool, 50) == pytest.approx(promised, abs=0.05)
    assert "all fit in it" in cli("status").splitlines()[-1]


def test_a_pool_that_is_full_of_older_blocks_is_not_called_unfilled(pool, cli):
    ask(pool, 10**9, num_requests=40)
    cli("resize", "768KiB")
    ask(pool, 3, num_requests=100)
    assert pool.used_bytes > 0.95 * pool.capacity
    assert re.match(r"Keep this capacity for now: the last \d+ requests all fit", cli("status").splitlines()[-1])


def test_prompts_that_never_return_need_no_memory(pool, cli):
    assert ask(pool, 10**9, num_requests=80) == 0
    assert "Hardly any prompt" in cli("status").splitlines()[-1]


def test_a_few_documents_that_follow_each_other_need_less_memory(pool, cli):
    blocks = pool.namespace({"model": "a"})
    for number in range(120):
        blocks.put(block_hashes([number // 3] * 64), [BLOCK] * 4)
    assert re.match("A quarter of the memory .* resize 256KiB", cli("status").splitlines()[-1])


def test_clear_deletes_what_the_shadow_caches_knew(pool, pool_dir):
    ask(pool, 5, num_requests=10)
    (path,) = pool_dir.glob("*.shadows")
    assert block_hashes([0] * 64)[0][:8] not in path.read_bytes()
    pool.clear()
    assert not path.exists()
