"""Real engines on different pools, joined by a real tier."""

import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT
from mooncake_conn.settings import parse_tier
from mooncake_conn.tiers import mover
from tests.cli.program import Program
from tests.conftest import require_module
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import PREFIX, assert_served, wait_until
from tests.engine.process import environment
from tests.engine.rig import DEFAULT_OPTIONS, _exposition
from tests.tiers.fixtures import KINDS, PATIENT
from tests.tiers.hosts import is_running
from tests.tiers.network import enter

NUM_BLOCKS = 4
HIT = NUM_BLOCKS * 32
PROMPT = random_prompt(HIT + 5)


def _prepare(network_path):
    with open(network_path) as network:
        if not os.path.sameopenfile(network.fileno(), os.open("/proc/thread-self/ns/net", os.O_RDONLY)):
            enter(network)
    mover.supervisor.START_SECONDS = mover.supervisor.QUIET_SECONDS = mover.supervisor.STUCK_SECONDS = PATIENT


@pytest.fixture
def start_alone(start_engine, llama, pool_dir):
    """An engine on a pool of its own. `inside` is a route's `near` or `far`, which the engine enters by itself: the
    rig's fork server must stay outside.
    """
    numbers = itertools.count()

    def start(settings, inside=contextlib.nullcontext, **options):
        with inside():
            network = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        try:
            prepare = functools.partial(_prepare, f"/proc/{os.getpid()}/fd/{network}")
            own_pool = {"directory": pool_dir, "pool": f"host-{next(numbers)}"}
            return start_engine(llama, own_pool | settings, prepare=prepare, **options)
        finally:
            os.close(network)

    return start


def wait_for_count(engine, name, total):
    """An engine reports only in its steps, so it gets requests that are too short to cache."""
    wait_until(lambda: engine.generate([1], max_tokens=1) and engine.counts()[name] >= total, f"{total} {name}")
    assert engine.counts()[name] == total


def wait_for_message(engine, text):
    return wait_until(lambda: [each for each in engine.messages() if text in each], f"{text!r} in the log")


def family(engine):
    """The command line of each process in the engine's group, by pid."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.getpgid(pid := int(path.parent.name)) == engine.pid:
                found[pid] = path.read_text()
    return found


def movers(engine):
    return [pid for pid, command in family(engine).items() if "mooncake_conn.tiers" in command]


def stored_blocks(route):
    return list(Path(parse_tier(route.url).path).glob("mckv1/??/*"))


class Listener:
    """The mover of an engine with `listen`, as a server. Its engine restarts it."""

    def __init__(self, engine):
        def send(number):
            (pid,) = movers(engine)
            os.kill(pid, number)

        numbers = (signal.SIGSTOP, signal.SIGCONT, signal.SIGKILL)
        self.freeze, self.thaw, self.kill = (functools.partial(send, number) for number in numbers)
        self.start = lambda: None


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_hits_what_another_wrote_on_another_pool(make_route, start_alone, kind):
    route = make_route(kind)
    label = parse_tier(route.url).label
    writer = start_alone(route.writer, route.near)
    cold = writer.generate(PROMPT)
    saved_bytes = writer.counts()["save_bytes"]
    if kind == "peer":
        wait_for_message(writer, "Serving pool")
    else:
        wait_for_count(writer, f"tier_written_blocks {label}", NUM_BLOCKS)

    reader = start_alone(route.reader, route.far)
    assert reader.counts()[f"tier_fetched_blocks {label}"] == 0 and f"tier_outages {label}" in reader.counts()
    assert_served(reader, PROMPT, cold, HIT)
    other = PROMPT[:70] + random_prompt(20, seed=1)
    reader.reset_prefix_cache()
    assert_served(reader, other, writer.generate(other), 64)
    counts = reader.counts()
    assert counts[f"tier_fetched_blocks {label}"] == NUM_BLOCKS
    assert counts[f"tier_fetched_bytes {label}"] == saved_bytes
    assert f"# HELP {PREFIX}tier_fetched_blocks_total {mover.COUNTERS['tier_fetched_blocks']}" in reader.run(
        _exposition
    )
    if kind == "peer":
        wait_for_count(writer, f"tier_served_blocks listen://{route.writer['listen']}", NUM_BLOCKS)
    assert not writer.messages("WARNING") and not reader.messages("WARNING")


@pytest.mark.parametrize("kind", ["s3", "mooncake", "peer"])
def test_hits_resume_after_a_server_is_frozen_and_after_it_is_killed(make_route, start_alone, kind):
    route = make_route(kind, timeout=2)
    writer, reader = start_alone(route.writer, route.near), start_alone(route.reader, route.far)
    server = route.server or Listener(writer)
    prompts = (random_prompt(len(PROMPT), seed) for seed in itertools.count())
    ahead = [(prompt, writer.generate(prompt)) for prompt in itertools.islice(prompts, 2)]

    def ask():
        """The reader follows a little behind the writer. Returns what that added to its counts."""
        ahead.append((prompt := next(prompts), writer.generate(prompt)))
        (prompt, cold), before = ahead.pop(0), reader.counts()
        assert_same_answer(cold, reader.generate(prompt))
        added = reader.counts() - before
        assert not added["failed_loads"] and not added["tier_damaged_blocks"]
        return added

    for fault, repair in [(server.freeze, server.thaw), (server.kill, server.start)]:
        wait_until(lambda: ask()["hit_tokens"] == HIT, "a hit")
        outages = reader.counts()["tier_outages"]
        with ThreadPoolExecutor(1) as thread:
            traffic = thread.submit(lambda: [ask() for _ in range(2)])
            fault()
            traffic.result()
        # A killed listener can be back before its peer has noticed.
        if route.server or fault == server.freeze:
            wait_until(lambda: ask() and reader.counts()["tier_outages"] > outages, "the breaker")  # noqa: B023
        repair()
    ahead[:] = [(prompt, writer.generate(prompt)) for prompt in itertools.islice(prompts, 2)]
    wait_until(lambda: ask()["hit_tokens"] == HIT, "a hit")

    # On a busy machine a live server can be late too, and Mooncake's master can be back before its memory is.
    (warning,) = (each for each in reader.messages("WARNING") if not re.search("could send in time|has no room", each))
    assert f"{parse_tier(route.url).label} is skipped" in warning
    assert not writer.messages("ERROR") and not reader.messages("ERROR")


def test_dead_tiers_at_start_up_cost_one_warning_each_and_a_lost_pool_warms_from_the_folder(
    make_route, start_alone, network, pool_dir
):
    for module in ("obstore", "mooncake", "zmq"):
        require_module(module)
    folder = make_route("file")
    first = start_alone({"pool": "rebooted"} | folder.writer)
    cold = first.generate(PROMPT)
    wait_for_count(first, "tier_written_blocks", NUM_BLOCKS)
    first.close()
    shutil.rmtree(pool_dir)

    nobody = f"{network.near.address}:9"
    dead = [f"s3://bucket/kv?endpoint=http://{nobody}", f"mooncake://{nobody}", f"peer://{nobody}"]
    second = start_alone({"pool": "rebooted", "tiers": [*dead, folder.url]}, network.far.entered)
    assert_served(second, PROMPT, cold, HIT)
    wait_for_count(second, "tier_outages", len(dead))
    wait_until(lambda: len(second.messages("WARNING")) >= len(dead), "the warnings")
    skipped = [warning.partition(" is skipped")[0] for warning in second.messages("WARNING")]
    assert sorted(skipped) == sorted(f"Tier {parse_tier(url).label}" for url in dead)

    with network.far.entered():
        findings = Program("--directory", pool_dir).json("doctor", status=1)["findings"]
    assert [each["level"] for each in findings if each["check"] == "tiers"] == ["problem"] * len(dead) + ["ok"]


def test_peers_that_differ_in_seed_or_algorithm_both_say_so(make_route, start_alone):
    route = make_route("peer")
    writer = start_alone(route.writer, route.near)
    cold = writer.generate(PROMPT)
    wait_for_message(writer, "Serving pool")
    for options, fact in [
        ({"env": {"PYTHONHASHSEED": "31337424"}}, f"{SEED_FACT} is"),
        ({"prefix_caching_hash_algo": "sha256_cbor"}, f"{ALGORITHM_FACT} is"),
    ]:
        reader = start_alone(route.reader, route.far, **options)
        assert_served(reader, PROMPT, cold, 0)
        for engine in (reader, writer):
            (message,) = wait_for_message(engine, fact)
            assert "peers must agree on the hash seed and algorithm" in message
            assert "31337424" not in message


def listening_ports(engine):
    rows = (line.split() for kind in ("tcp", "tcp6") for line in Path(f"/proc/net/{kind}").read_text().splitlines())
    sockets = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    count = 0
    for descriptor in (each for pid in family(engine) for each in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            count += os.readlink(descriptor) in sockets
    return count


def test_without_tiers_there_is_no_child_and_no_port(start_engine, llama, pool_name):
    plain, ours = start_engine(llama), start_engine(llama, {"pool": pool_name})
    cold = plain.generate(PROMPT)
    for hit_tokens in (0, HIT):
        ours.reset_prefix_cache()
        assert_served(ours, PROMPT, cold, hit_tokens)
    assert (len(family(ours)), listening_ports(ours)) == (len(family(plain)), listening_ports(plain))
    assert not [name for name in ours.counts() if name.startswith("tier_")]


def test_the_mover_serves_an_engine_of_several_processes_and_ends_when_it_is_killed(make_route, start_alone):
    route = make_route("file")
    writer, reader = (start_alone(route.writer, multiprocess=True) for _ in range(2))
    cold = writer.generate(PROMPT)
    wait_for_count(writer, "tier_written_blocks", NUM_BLOCKS)
    assert_served(reader, PROMPT, cold, HIT)

    (pid,) = movers(reader)
    engine_core = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    assert engine_core != reader.pid and engine_core in family(reader)
    os.kill(engine_core, signal.SIGKILL)
    wait_until(lambda: not is_running(pid), "the mover to end")


SCRIPT = """
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    LLM(**{options!r}).generate({{"prompt_token_ids": {prompt!r}}}, SamplingParams(max_tokens=1))
"""


@pytest.mark.engine
@pytest.mark.parametrize("multiprocess", [False, True])
def test_a_script_that_exits_at_once_gets_its_blocks_written(make_route, llama, pool_dir, tmp_path, multiprocess):
    route = make_route("file")
    settings = {"directory": str(pool_dir)} | route.writer
    # A producer's request does not wait for the tiers, so this is the least time that a mover can get.
    transfer = {"kv_connector": "MooncakeShmConnector", "kv_role": "kv_producer", "kv_connector_extra_config": settings}
    options = {"model": str(llama.path), **DEFAULT_OPTIONS, **llama.options, "kv_transfer_config": transfer}
    (script := tmp_path / "script.py").write_text(SCRIPT.format(options=options, prompt=PROMPT))
    variables = environment({"VLLM_ENABLE_V1_MULTIPROCESSING": int(multiprocess)})
    subprocess.run([sys.executable, script], env=variables, check=True, timeout=600)
    assert len(stored_blocks(route)) == NUM_BLOCKS
