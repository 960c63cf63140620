import random
import re
import shlex

import pytest

from mooncake_conn import Pool, block_hashes
from mooncake_conn.cli.sizing import _recommend
from mooncake_conn.pool.eviction.hit_density import Sizing
from mooncake_conn.settings import Settings
from tests.cli.program import Program
from tests.pool.support import slots_of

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
    *_, sizes, figures, _, advice = cli("status").splitlines()
    assert "1 MiB (now)" in sizes and f"{promised:.1%}" in figures
    assert advice.startswith("Twice the memory would raise")

    Program()(*shlex.split(re.search("`mooncake-conn (.*)`", advice)[1]))
    assert pool.capacity == 2 << 20
    assert rates(cli)[1] is None
    pool.clear()
    assert ask(pool, 50) == pytest.approx(promised, abs=0.05)
    assert "Keep this capacity" in cli("status").splitlines()[-1]


def test_overload_has_one_hit_rate_and_a_finding_with_the_size_that_ends_it(pool, cli):
    def take_turns(num_requests=1000):
        blocks = pool.namespace({"model": "a"})
        for number in range(num_requests):
            blocks.put(block_hashes([number % 50] * 64), [BLOCK] * 4)

    take_turns()
    text = cli("status")
    rate = re.search(r"Hit rate +([\d.]+%)", text)[1]
    assert text.count("Hit rate") == 1 and text.count(rate) == 2 and "Overloaded" in text
    (finding,) = (each for each in cli.json("doctor", status=1)["findings"] if each["check"] == "overload")
    assert "resize 2MiB" in finding["fix"]
    cli("resize", "2MiB")
    assert "no recent request" in cli("status")
    take_turns(110)
    assert "No problems" in cli("doctor") and "raise" not in cli("status")
    take_turns()
    assert "No problems" in cli("doctor") and rates(cli)[1] > 0.95


def test_overload_ends_with_the_traffic_that_caused_it(pool, cli):
    ask(pool, 100, num_requests=1000)
    assert "is overloaded" in cli("doctor", status=1)
    slots_of(pool).table.rows.used[:] = 1
    assert "is overloaded" in cli("doctor")
    ask(pool, 5)
    assert "verloaded" not in cli("doctor") + cli("status")


def test_reads_in_a_batch_are_not_taken_for_prompts_that_return(pool, cli):
    blocks = pool.namespace({"model": "a"})
    for number in range(0, 200, 2):
        chains = [block_hashes([each] * 64) for each in (number, number + 1)]
        assert [blocks.get(each, [bytearray(BLOCK)] * 4) for each in chains] == [0, 0]
        assert [blocks.put(each, [BLOCK] * 4) for each in chains] == [4, 4]
    assert "Hardly any prompt" in cli("status")


@pytest.mark.parametrize(
    ("hit_rates", "best", "advice"),
    [
        ([0.02, 0.04, 0.06, 0.09, 0.1], 0.12, "Keep this capacity"),
        ([0.02, 0.04, 0.06, 0.09, 0.6], 0.6, "Four times the memory would raise the hit rate from 6% to 60%"),
        ([0.02, 0.04, 0.06, 0.09, 0.2], 0.8, "About eight times the memory would raise the hit rate from 6% to 80%"),
    ],
)
def test_the_advice_names_a_size_that_would_help_or_none(hit_rates, best, advice):
    assert _recommend(Sizing(1000, 0.06, hit_rates, best), 1 << 30, Settings()).startswith(advice)


def test_prompts_that_never_return_need_no_memory(pool, cli):
    assert ask(pool, 10**9, num_requests=120) == 0
    assert "Hardly any prompt" in cli("status").splitlines()[-1]


def test_a_few_documents_that_follow_each_other_need_less_memory(pool, cli):
    blocks = pool.namespace({"model": "a"})
    for number in range(120):
        blocks.put(block_hashes([number // 3] * 64), [BLOCK] * 4)
    assert re.match("A quarter of the memory .* resize 256KiB", cli("status").splitlines()[-1])


def test_clear_forgets_which_blocks_were_requested(pool):
    ask(pool, 5, num_requests=10)
    history = slots_of(pool).table.rows.history
    assert history.any()
    pool.clear()
    assert not history.any()
