"""Live `vllm serve` servers, as an operator sees them: over HTTP, in /metrics, in the log and in KV events."""

import contextlib
import math
import re
from collections import Counter

import pytest

from mooncake_conn import Pool, block_hashes
from mooncake_conn.identity import namespace_digest
from mooncake_conn.pool.admin.records import Record
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings
from tests.cli.program import Program
from tests.conftest import require
from tests.engine.answers import random_prompt
from tests.engine.counts import PREFIX, assert_served, wait_until
from tests.engine.process import ROOT
from tests.engine.prometheus import PROGRAM, Prometheus, dashboard_queries, instance
from tests.engine.rig import free_port
from tests.engine.segments import block_files, damage, stored_hashes

B = 32
BLOCK_BYTES = 2 * 2 * 2 * B * 32 * 4  # Layers, K and V, heads, tokens, a head's size, float32.
PROMPT = random_prompt(4 * B)


@pytest.fixture(autouse=True)
def no_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def logged_counts(server):
    totals = Counter()
    for line in server.log_lines("KV Transfer metrics: "):
        totals.update({name: float(value) for name, value in re.findall(r"([\w:]+)=([\d.]+)", line)})
    return totals


@pytest.fixture
def ports():
    return [free_port(), free_port()]


@pytest.fixture
def prometheus(tmp_path, ports):
    require(PROGRAM, "Prometheus is not installed: put `prometheus` or `micromamba` on the PATH")
    with contextlib.closing(Prometheus(tmp_path, ports)) as server:
        yield server


def test_two_servers_share_and_count_exactly(start_server, llama, pool_dir, ports, prometheus):
    settings, variables = {"directory": pool_dir, "capacity": "8MiB"}, {"VLLM_LOG_STATS_INTERVAL": 0.2}
    options = {"env": variables, "served_model_name": "tiny-llama"}
    first, second = (start_server(llama, settings, port=port, **options) for port in ports)
    prometheus.wait_for_targets(2)
    at_start_up = second.get("/metrics")
    gauges = "sharing", "mismatched_engines", "pool_hit_rate", "pool_capacity_bytes", "pool_reachable_bytes"
    after_a_step = {PREFIX + name for name in gauges}
    for name in set(re.findall(rf"{PREFIX}\w+", (ROOT / "examples/alerts.yml").read_text())) - after_a_step:
        assert f"\n{name}{{" in at_start_up

    longer = PROMPT + random_prompt(2 * B + 5, seed=1)
    assert_served(second, PROMPT, first.generate(PROMPT), 4 * B - 1)
    cold = second.generate(longer)
    with Pool(directory=pool_dir) as pool:
        used_bytes = {second: pool.used_bytes}  # A gauge is as of its engine's last step.
        damage(*block_files(pool_dir, block_hashes(longer, B)[5]))
        assert_served(first, longer, cold, B, failed_loads=1)
        used_bytes[first] = pool.used_bytes

    common = {"asked_tokens": len(longer), "sharing": 1}
    common |= {"pool_capacity_bytes": 8 << 20, "pool_reachable_bytes": 8 << 20}
    expected = {
        first: {"hit_tokens": B, "load_bytes": BLOCK_BYTES, "saved_blocks": 5, "save_bytes": 5 * BLOCK_BYTES}
        | {"failed_loads": 1, "failed_loads damaged": 1},
        second: {
            "hit_tokens": 4 * B - 1,
            "load_bytes": 4 * BLOCK_BYTES,
            "saved_blocks": 2,
            "save_bytes": 2 * BLOCK_BYTES,
        },
    }
    for server, counters in expected.items():
        counts = +server.counts()
        assert counts.pop("load_seconds") > 0 and counts.pop("save_seconds") > 0
        del counts["pool_hit_rate"]  # It is renewed once a second.
        assert counts == common | counters | {"pool_used_bytes": used_bytes[server]}
        wait_until(lambda it=server, n=counters: logged_counts(it)["saved_blocks"] == n["saved_blocks"], "the log line")

    messages = [{"role": "user", "content": "Fog until noon. " * 10}]
    chat = {"messages": messages, "temperature": 0, "max_tokens": 8}
    replies = [server.post("/v1/chat/completions", chat) for server in (first, second)]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 5 * B]

    total = first.counts() + second.counts()
    assert_status_shows_the_benefit(Program("--directory", pool_dir), ports, total)
    assert f"The block size is {B} tokens." in second.messages("INFO")[0]
    assert_the_dashboard_shows_the_benefit(prometheus, total)
    assert_drift_raises_an_alert(prometheus, second, Settings.parse(settings))
    assert_overload_raises_an_alert(prometheus, second, pool_dir)


def assert_status_shows_the_benefit(cli, ports, total):
    (report,) = cli.json("status")["pools"]
    (model,) = report["models"]
    assert (model["block_size"], model["bytes_per_token"]) == (B, BLOCK_BYTES // B)
    assert (model["hit_tokens"], model["recent_requests"]) == (total["hit_tokens"], 6)
    assert model["recent_hit_rate"] == total["hit_tokens"] / total["asked_tokens"]
    assert [engine["port"] for engine in report["engines"]] == ports
    for text in (cli("status"), cli("doctor")):
        assert all(f"port {port} on " in text for port in ports)


def assert_the_dashboard_shows_the_benefit(prometheus, total):
    wait_until(lambda: prometheus.values(f"sum({PREFIX}hit_tokens_total)") == [total["hit_tokens"]], "a scrape")
    shown = {}
    for title, queries in dashboard_queries().items():
        for query in queries:
            shown[title] = prometheus.values(query)
            assert shown[title] and all(map(math.isfinite, shown[title])), query
    # Prometheus extrapolates an increase beyond its first and last samples.
    assert total["hit_tokens"] <= shown["Tokens not computed"][0] <= 3 * total["hit_tokens"]
    assert 0 < shown["Hit rate"][0] < 1
    assert shown["Engines without the cache"] == shown["Engines with a mismatched neighbour"] == [0]


def assert_overload_raises_an_alert(prometheus, server, pool_dir):
    """Sessions of the Python API take turns in the servers' pool, and need three times its room."""
    overloaded = 'ALERTS{alertname="MooncakeConnPoolOverloaded"}'
    assert not prometheus.query(overloaded)
    with Pool(directory=pool_dir) as pool:
        blocks = pool.namespace("sessions")
        for number in range(400):
            blocks.put(block_hashes([number % 40] * 16 * 20), [bytes(30_000)] * 20)
    wait_until(lambda: server.generate(PROMPT[:5]) and prometheus.query(overloaded), "the alert")


def assert_drift_raises_an_alert(prometheus, server, settings):
    """A record stands in for the drifted engine here. test_doctor.py has real ones."""
    drifted = 'ALERTS{alertname="MooncakeConnReplicasDrifted"}'
    assert not prometheus.query(drifted)
    with contextlib.closing(Store(settings)) as neighbour:
        facts = {"weights": "retrained"}
        neighbour.join(Record(namespace_digest(facts), facts, {"model": "tiny-llama"}))
        server.generate(PROMPT[:5])
        ((labels, _),) = wait_until(lambda: prometheus.query(drifted), "the alert")
    assert labels["instance"] == instance(server.options["port"])
    assert prometheus.values(*dashboard_queries()["Engines with a mismatched neighbour"]) == [1]
    assert {rule["health"] for rule in prometheus.rules()} == {"ok"}


def test_the_periodic_log_line_has_the_same_counts(start_engine, llama, pool_dir):
    """On demand, since vLLM hides the line of an interval in which it produced no token."""
    engine = start_engine(llama, {"directory": pool_dir}, env={"VLLM_LOG_STATS_INTERVAL": 3600})
    cold = engine.generate(PROMPT)
    damage(*block_files(pool_dir, block_hashes(PROMPT, B)[2]))
    engine.reset_prefix_cache()
    assert_served(engine, PROMPT, cold, 2 * B, failed_loads=1)
    engine.call(lambda llm: llm.llm_engine.do_log_stats())
    logged = logged_counts(engine)
    assert logged["failed_loads:damaged"] == 1
    for name in ("asked_tokens", "hit_tokens", "saved_blocks", "save_bytes", "load_bytes", "pool_used_bytes"):
        assert logged[name] == engine.counts()[name] > 0


def test_a_server_that_cannot_share_says_so_in_its_metrics(start_server, llama, pool_name):
    server = start_server(llama, {"pool": pool_name}, prefix_caching_hash_algo="xxhash")
    assert server.counts()["unreproducible"] == 1
    server.generate(PROMPT)
    assert re.search(rf"^{PREFIX}sharing{{.*}} 0\.0$", server.get("/metrics"), re.MULTILINE)
    assert len(server.messages()) == len(server.messages("WARNING")) == 1


class Router:
    """Follows a server's KV events, and knows which blocks it can load from the pool."""

    def __init__(self, socket):
        self.socket, self.blocks = socket, {}

    def known_hashes(self):
        import msgspec
        from vllm.distributed.kv_events import BlockStored, KVEventBatch

        while self.socket.poll(0):
            for event in msgspec.msgpack.decode(self.socket.recv_multipart()[-1], type=KVEventBatch).events:
                for block_hash in event.block_hashes if getattr(event, "medium", None) == "CPU" else ():
                    if isinstance(event, BlockStored):
                        assert block_hash not in self.blocks
                        self.blocks[block_hash] = event
                    else:
                        self.blocks.pop(block_hash, None)  # It may be from before the subscription.
        return set(self.blocks)


def test_kv_events_follow_the_pool_while_the_server_is_idle(start_server, start_engine, llama, pool_dir):
    import zmq

    settings = {"directory": pool_dir, "capacity": "512KiB"}
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.bind(endpoint := f"tcp://127.0.0.1:{free_port()}")  # vLLM binds only to every interface.
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
        variables = {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": 0}
        server, router = start_server(llama, settings, kv_events_config=events, env=variables), Router(socket)
        wait_until(lambda: server.generate(random_prompt(B), cache_salt=str(free_port())) and socket.poll(100), "ZMQ")
        with Pool(directory=pool_dir) as pool:
            prompt = random_prompt(8 * B, seed=1)
            hashes, cold = block_hashes(prompt, B), server.generate(prompt)
            wait_until(lambda: router.known_hashes() >= set(hashes), "BlockStored")
            stored = [router.blocks[block_hash] for block_hash in hashes]
            assert [event.parent_block_hash for event in stored] == [None, *hashes[:-1]]
            assert [token for event in stored for token in event.token_ids] == prompt

            neighbour = start_engine(llama, settings)
            assert_served(neighbour, prompt, cold, 8 * B - 1)
            for seed in range(2, 50):
                neighbour.generate(random_prompt(4 * B, seed), max_tokens=1)
                if not stored_hashes(pool_dir) >= set(hashes):
                    break
            kept = stored_hashes(pool_dir) & router.known_hashes()
            assert set() < kept & set(hashes) < set(hashes)
            wait_until(lambda: router.known_hashes() == kept, "BlockRemoved after an eviction")

            pool.clear()
            wait_until(lambda: not router.known_hashes(), "BlockRemoved after a clear")
