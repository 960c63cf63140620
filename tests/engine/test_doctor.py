"""The command beside real engines."""

import time

from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT
from tests.cli.program import Program, held_bytes
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served, wait_until

PROMPT = random_prompt(4 * 32 + 5)
CACHED_TOKENS = 4 * 32


def wait_for_blocks(cli, count):
    """On a GPU a save can end after its request."""
    deadline = time.monotonic() + 60
    while (report := cli.json("status")["pools"][0])["blocks"] < count:
        assert time.monotonic() < deadline, report
    return report


def test_doctor_explains_engines_that_differ_in_seed_algorithm_and_dtype(start_engine, llama, pool_name):
    def start(name, **options):
        return start_engine(llama, {"pool": pool_name}, served_model_name=name, **options)

    cli = Program("--pool", pool_name)
    base, _ = start("base"), start("base")
    assert "2 engines share" in cli("doctor")

    start("seed", env={"PYTHONHASHSEED": "31337424"})
    start("algorithm", prefix_caching_hash_algo="sha256_cbor")
    odd = start("dtype", dtype="bfloat16")
    for engine, num_mismatched in {base: 3, odd: 4}.items():
        engine.generate(PROMPT)
        assert engine.counts()["mismatched_engines"] == num_mismatched
    found = {}
    for finding in cli.json("doctor", status=1)["findings"]:
        if finding["level"] == "problem":
            assert finding["check"] == "sharing" and finding["sides"][1].startswith("base ")
            found[finding["sides"][0].split()[0]] = finding["differences"]
    assert sorted(found) == ["algorithm", "dtype", "seed"]
    (seed,), (algorithm,) = found["seed"], found["algorithm"]
    # With AMX, vLLM also chooses another attention kernel for bfloat16.
    (dtype,) = (each for each in found["dtype"] if not each["fact"].startswith("attention"))
    assert (seed["fact"], seed["a"].split()[0], seed["b"]) == (SEED_FACT, "digest", "default")
    assert (algorithm["fact"], algorithm["a"], algorithm["b"]) == (ALGORITHM_FACT, "sha256_cbor", "sha256")
    assert (dtype["fact"], dtype["a"], dtype["b"]) == ("dtype", "bfloat16", "float32")
    text = cli("doctor", status=1)
    assert all(fix in text for fix in ("same PYTHONHASHSEED", "--prefix-caching-hash-algo", "--dtype"))
    assert "31337424" not in text


def test_doctor_shows_an_engine_that_stays_out_for_its_hashes(start_engine, llama, pool_name):
    cli = Program("--pool", pool_name)
    engine = start_engine(llama, {"pool": pool_name}, prefix_caching_hash_algo="xxhash")
    engine.generate(PROMPT)
    (finding,) = (each for each in cli.json("doctor", status=1)["findings"] if each["level"] == "problem")
    assert finding["check"] == "hashes"
    assert all(words in finding["text"] for words in (f"pid {engine.pid}", "not reproducible", "PYTHONHASHSEED"))
    (report,) = cli.json("status")["pools"]
    assert (report["blocks"], report["engines"][0]["reproducible"]) == (0, False)


def test_status_and_hash_describe_an_engines_blocks_also_after_it_ends(start_engine, llama, pool_dir):
    cli = Program("--directory", pool_dir)
    engine = start_engine(llama, {"directory": pool_dir}, served_model_name="tiny")
    cold = engine.generate(PROMPT)
    wait_for_blocks(cli, 4)
    engine.reset_prefix_cache()
    warm = engine.generate(PROMPT)
    assert_same_answer(cold, warm)

    report = wait_for_blocks(cli, 4)
    assert [(model["name"], model["blocks"]) for model in report["models"]] == [("tiny", 4)]
    assert [(each["pid"], each["role"], each["tp"]) for each in report["engines"]] == [(engine.pid, "kv_both", 1)]
    assert report["engines"][0]["name"].startswith(f"pid {engine.pid} on ")  # It has no port.
    assert report["hit_tokens"] == warm.num_cached_tokens == CACHED_TOKENS
    assert 2 * CACHED_TOKENS <= report["asked_tokens"] <= 2 * len(PROMPT)
    assert cli.json("check")["blocks"] == 4

    engine.close()
    assert not cli.json("status")["pools"][0]["engines"]
    prompts = cli.json("hash", "--block-size", 32, text=str([PROMPT, PROMPT[:70] + PROMPT]))["prompts"]
    assert [prompt["cached"][0]["tokens"] for prompt in prompts] == [CACHED_TOKENS, 64]
    assert all(any(pool_dir.rglob(f"*.{block_hash}")) for block_hash in prompts[0]["hashes"])
    assert cli.json("hash", "--salt", "tenant", *PROMPT)["prompts"][0]["cached"][0]["tokens"] == 0


def test_clear_under_live_engines_returns_memory_and_costs_one_miss(start_engine, llama, pool_name):
    cli = Program("--pool", pool_name)
    first, second = (start_engine(llama, {"pool": pool_name}) for _ in range(2))
    cold = first.generate(PROMPT)

    def cached_tokens(engine):
        engine.reset_prefix_cache()
        answer = engine.generate(PROMPT)
        assert_same_answer(cold, answer)
        return answer.num_cached_tokens

    for options in ([], ["--remove"]):
        block_bytes = wait_for_blocks(cli, 4)["models"][0]["bytes"]
        assert cached_tokens(second) == CACHED_TOKENS
        before = held_bytes("/dev/shm", pool_name)
        returned = cli.json("clear", "--yes", *options)["returned_bytes"]
        assert returned >= block_bytes and before - held_bytes("/dev/shm", pool_name) >= block_bytes
        assert cached_tokens(second) == 0
        wait_for_blocks(cli, 4)
        assert cached_tokens(first) == CACHED_TOKENS
        assert "2 engines share" in cli("doctor")

    assert_a_tenant_is_kept_apart_and_can_be_erased(cli, first, second, cold)


def assert_a_tenant_is_kept_apart_and_can_be_erased(cli, first, second, cold):
    """The recipe of docs/deployment.md."""

    def tokens_in_pool():
        return cli.json("hash", "--salt", "tenant a", *PROMPT)["prompts"][0]["cached"][0]["tokens"]

    def wait_for_the_save():
        wait_until(lambda: tokens_in_pool() == CACHED_TOKENS, "the tenant's blocks")

    assert_served(first, PROMPT, cold, 0, cache_salt="tenant a")
    wait_for_the_save()
    assert_served(second, PROMPT, cold, 0, cache_salt="tenant b")
    assert_served(second, PROMPT, cold, CACHED_TOKENS, cache_salt="tenant a")

    # Clearing alone is not enough, and the command says so.
    assert "can come back from 2 live engines" in cli("clear", "--yes")
    assert tokens_in_pool() == 0
    assert assert_served(first, PROMPT, cold, 0, cache_salt="tenant a").num_cached_tokens == CACHED_TOKENS
    wait_for_the_save()

    for engine in (first, second):
        engine.reset_prefix_cache()
    assert cli.json("clear", "--yes")["saving_engines"] == 2
    assert_served(first, PROMPT, cold, 0, cache_salt="tenant b")
    assert tokens_in_pool() == 0
    assert second.generate(PROMPT, cache_salt="tenant a").num_cached_tokens == 0
