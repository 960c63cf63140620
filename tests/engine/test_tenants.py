"""Tenants on a live `vllm serve`, under traffic."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from mooncake_conn import block_hashes
from tests.cli.program import Program
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import wait_until
from tests.engine.segments import block_files
from tests.tiers.hosts import holds_any

B = 32
POOL_BLOCKS = 28
PROMPT = random_prompt(4 * B + 1)
SALT = "the-quiet-team"


def samples_of(pool_dir, salt):
    files = [file for each in block_hashes(PROMPT, B, cache_salt=salt) for file in block_files(pool_dir, each)]
    assert len(files) == 4
    return [file.read_bytes()[-8192:-8128] for file in files]


def test_a_quiet_tenant_and_a_retained_session_outlast_floods(start_server, llama, pool_dir):
    settings = {"directory": pool_dir, "capacity": POOL_BLOCKS * 36 * 1024 + 65_536}
    server = start_server(llama, settings, enable_prefix_caching=False)
    seeds = itertools.count(1)

    def flood(times, salt=None):
        def send(seed):
            return server.stream(random_prompt(4 * B + 1, seed), max_tokens=1, cache_salt=salt or str(seed))

        with ThreadPoolExecutor(2) as clients:
            answers = clients.map(send, itertools.islice(seeds, times * POOL_BLOCKS // 4))
            assert all(each.num_cached_tokens == 0 for each in answers)
        server.wait_until_idle()

    cold = server.generate(PROMPT, cache_salt=SALT)
    assert server.generate(PROMPT, cache_salt=SALT).num_cached_tokens == 4 * B
    retained = random_prompt(4 * B + 1, seed=-1000)
    server.generate(retained, cache_salt="retains", kv_transfer_params={"retain_seconds": 3600})
    for salt in ("loud", None):
        flood(10, salt)
        warm = server.generate(PROMPT, cache_salt=SALT)
        assert warm.num_cached_tokens == 4 * B
        assert_same_answer(warm, cold)
    assert server.generate(retained, cache_salt="retains").num_cached_tokens == 4 * B
    assert SALT not in server.log + server.get("/metrics") and not holds_any(pool_dir, [SALT.encode()])


def test_an_erase_and_the_ttl_leave_no_bytes_in_the_pool_or_the_folder(start_server, llama, pool_dir, tmp_path):
    tier = tmp_path / "kv"
    settings = {"directory": pool_dir, "capacity": "8MiB", "ttl": "1h", "tiers": [f"{tier}?timeout=60"]}
    server = start_server(llama, settings, enable_prefix_caching=False)
    cli = Program("--directory", pool_dir)
    other = random_prompt(4 * B + 1, seed=1)
    cold = server.generate(other, cache_salt="other")
    server.generate(PROMPT, cache_salt=SALT)
    samples = samples_of(pool_dir, SALT)
    wait_until(lambda: len(list(tier.glob("*/??/*"))) == 8, "the tier to get the blocks")
    assert holds_any(tier, samples)
    is_done = threading.Event()

    def keep_asking():
        answers = [server.stream(other, cache_salt="other")]
        while not is_done.is_set():
            answers.append(server.stream(other, cache_salt="other"))
        return answers

    with ThreadPoolExecutor(1) as client:
        asking = client.submit(keep_asking)
        try:
            out, _ = cli.run("clear", "--yes", "--salt", SALT, "--tiers", "--json")
        finally:
            is_done.set()
    assert (json.loads(out)["blocks"], json.loads(out)["tiers"][0]["blocks"]) == (4, 4)
    assert not holds_any(pool_dir, samples) and not holds_any(tier, samples)
    for answer in asking.result():
        assert answer.num_cached_tokens == 4 * B
        assert_same_answer(answer, cold)

    assert server.generate(PROMPT, cache_salt=SALT).num_cached_tokens == 0
    wait_until(lambda: holds_any(tier, samples), "the tier to get the blocks again")
    cli("ttl", "3s")
    wait_until(lambda: not holds_any(pool_dir, samples) and not holds_any(tier, samples), "the blocks to expire")
    assert server.generate(PROMPT, cache_salt=SALT).num_cached_tokens == 0
