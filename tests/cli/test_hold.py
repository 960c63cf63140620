"""`hold`, and the variables that name a pool. test_containers.py has what it does for cgroups."""

import contextlib
import itertools
import signal
import socket
import urllib.error
import urllib.request

import pytest

from mooncake_conn import Pool, SettingError
from mooncake_conn.pool.index.table import HELD_SECONDS
from mooncake_conn.pool.segments.segment import slot_bytes
from mooncake_conn.settings import Settings
from tests.cli.program import BLOCK_BYTES, SLOT_BYTES, Program, fill, held_bytes, num_readable
from tests.conftest import require_module
from tests.engine.counts import wait_until
from tests.engine.rig import free_port
from tests.pool import support
from tests.pool.support import chain, get, put

MIB = 1 << 20


@pytest.fixture
def hold(cli):
    with contextlib.ExitStack() as holders:

        def start(*arguments):
            holder = holders.enter_context(cli.start("hold", *arguments))
            holders.callback(holder.kill)
            assert "Holding pool" in holder.stdout.readline()
            return holder

        yield start


def bytes_by_size(pool):
    sizes = support.slots_of(pool).table.rows.size.tolist()
    return {size: size * sizes.count(size) for size in set(sizes)}


def fetch(port, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}") as reply:
        return reply.read().decode()


def test_it_allocates_what_an_engines_record_asks_for_before_any_save(hold, pool, pool_dir, join, cli):
    hold("--capacity", "16 MiB")
    join(slot_bytes=[SLOT_BYTES, "nonsense", -1, 1 << 60])
    wait_until(lambda: held_bytes(pool_dir, pool.name) > 15.5 * MIB, "the slots")
    assert pool.capacity == 16 * MIB
    assert num_readable(*fill(pool, "a", 200)) == 200
    assert "Holder     running" in cli("status")
    assert "A holder owns" in cli("doctor")
    assert "No problems" in cli("check")


def test_it_lowers_the_capacity_and_keeps_what_fits(hold, pool):
    old, new = fill(pool, "old", 60), fill(pool, "new", 60)
    hold("--capacity", "4MiB")
    assert pool.used_bytes <= pool.capacity == 4 * MIB
    assert num_readable(*old) < num_readable(*new) == 60


def test_the_sizes_follow_the_traffic(hold, pool):
    hold("--capacity", "32MiB")
    names = itertools.count()
    for size in (20_000, 100_000, 20_000):

        def has_most_of_the_pool(size=size):
            for _ in range(10):
                hashes = chain(next(names), 20)
                assert put(pool, hashes, size) == get(pool, hashes, size) == 20
            return bytes_by_size(pool)[slot_bytes(size)] > 26 * MIB

        wait_until(has_most_of_the_pool, "the holder to follow")
    assert support.problems_of(pool) == []


def test_a_model_that_joins_takes_only_spare_blocks_until_it_writes(hold, pool, join):
    hold("--capacity", "16MiB")
    prompts = [fill(pool, number, 20) for number in range(14)]
    join(slot_bytes=[8192])
    wait_until(lambda: bytes_by_size(pool).get(8192, 0) > MIB / 2, "slots of the new size")
    assert [num_readable(*each) for each in prompts[4:]] == [20] * 10


def test_a_killed_holder_costs_no_hit_and_is_missed_aloud(hold, pool, cli, skip_time, caplog):
    holder = hold()
    stored = fill(pool, "a")
    wait_until(lambda: pool.used_bytes > 7.5 * MIB, "the slots")
    holder.kill()
    holder.wait()
    assert num_readable(*stored) == num_readable(*fill(pool, "b")) == 10
    assert "is gone" in wait_until(lambda: "gone" in cli("status") and cli("doctor", status=1), "its absence to show")
    assert put(pool, chain("other size", 4), 5000) == 0
    assert "its holder is gone" in caplog.text
    skip_time(HELD_SECONDS)
    assert put(pool, chain("other size", 4), 5000) == get(pool, chain("other size", 4), 5000) == 4


@pytest.mark.parametrize("how", ["clear", "erase", "expire"])
def test_blocks_that_go_are_zeroed_in_place(hold, pool, pool_dir, cli, how):
    hold(*(["--ttl", "2s"] if how == "expire" else []))
    blocks = pool.namespace("a")
    assert blocks.put(chain("a", 10), [b"secret" * (BLOCK_BYTES // 6)] * 10) == 10
    wait_until(lambda: pool.used_bytes > 7.5 * MIB, "the slots")
    inodes = {path.stat().st_ino for path in pool_dir.glob("*.slot.*") if path.stat().st_size == SLOT_BYTES}
    pool.close()
    if how != "expire":
        assert "the holder keeps" in cli("clear", "--yes", *(["--no-salt"] if how == "erase" else []))
    wait_until(lambda: not any(b"secret" in path.read_bytes() for path in pool_dir.glob("*.slot.*")), "zeros")
    assert inodes <= {path.stat().st_ino for path in pool_dir.glob("*.slot.*")}
    assert cli.json("status")["pools"][0]["blocks"] == 0


def test_it_holds_a_pool_that_was_removed_again(hold, pool, cli):
    hold("--capacity", "4MiB")
    cli.run("clear", "--remove", "--yes")
    wait_until(lambda: "Holder     running" in cli.run("status")[0], "a new pool")
    assert pool.capacity == 4 * MIB
    assert num_readable(*fill(pool, "a")) == 10


def test_its_port_serves_metrics_and_health_until_it_is_ended(hold, pool, join):
    require_module("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    port = free_port()
    holder = hold("--port", port)
    join()
    assert num_readable(*fill(pool, "a")) == 10
    families = list(text_string_to_metric_families(fetch(port, "/metrics")))
    values = {
        sample.name.removeprefix("mooncake_conn_pool_"): sample.value for each in families for sample in each.samples
    }
    assert (values["blocks"], values["engines"], values["capacity_bytes"], values["evictions_total"]) == (
        10,
        1,
        8 * MIB,
        0,
    )
    assert len({each.name for each in families}) == len(families)
    assert fetch(port, "/health") == "ok\n"
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        fetch(port, "/")
    refusal.value.close()
    holder.send_signal(signal.SIGTERM)
    assert (holder.communicate()[1], holder.returncode) == ("", 0)
    assert pool.namespace({"model": "a"}).match(fill(pool, "a")[1]) == 10


def test_wrong_options_name_the_fix(cli):
    assert "8GiB" in cli.error("hold", "--capacity", "lots")
    assert "a unit" in cli.error("hold", "--ttl", "2")
    assert "--host" in cli.error("hold", "--port", "0.0.0.0:80")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in cli.error("hold", "--port", taken.getsockname()[1])


def test_variables_name_the_pool_for_the_command_and_the_api(pool_dir, monkeypatch):
    monkeypatch.setenv("MOONCAKE_CONN_DIRECTORY", str(pool_dir))
    monkeypatch.setenv("MOONCAKE_CONN_POOL", "chat")
    with Pool(capacity="8MiB") as chat, Pool("other", "8MiB") as other:
        fill(chat, "a")
        assert (chat.name, other.name, held_bytes(pool_dir, "chat") > 10 * BLOCK_BYTES) == ("chat", "other", True)
    assert [(each["pool"], each["blocks"]) for each in Program().json("status")["pools"]] == [("chat", 10)]
    assert Program().json("status", "--pool", "other")["pools"][0]["pool"] == "other"
    assert f"--pool {Settings().pool}" in Settings.parse({"pool": Settings().pool}).command("clear")
    monkeypatch.setenv("MOONCAKE_CONN_POOL", " ")
    assert Settings.parse({}).pool == Settings().pool
    monkeypatch.setenv("MOONCAKE_CONN_POOL", "my pool")
    with pytest.raises(SettingError, match="in MOONCAKE_CONN_POOL"):
        Pool()
