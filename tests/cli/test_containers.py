"""Who pays for the pool, in plain cgroups that are nested as a pod's and its containers' are."""

import json
import os
import subprocess
import sys

import pytest

from mooncake_conn.pool.segments import limits
from tests.cli.program import PROGRAM
from tests.engine.counts import wait_until

MIB = 1 << 20
# Stands in for an engine: it takes much memory while it starts, keeps some, and stores prompts of 8 blocks.
ENGINE = """
import json, logging, os, subprocess, sys
start_mib, block_bytes, num_prompts, starts_in_a_child = json.loads(sys.argv[1])
if starts_in_a_child:
    subprocess.run([sys.executable, "-c", f"b'x' * ({start_mib} << 20)"], check=True)
else:
    b"x" * (start_mib << 20)
from mooncake_conn import Pool
logging.basicConfig()
kept = b"x" * (20 << 20)
blocks = Pool(capacity=os.environ.get("CAPACITY")).namespace(block_bytes)
num_hits = 0
for _ in range(num_prompts):
    hashes, block, out = [os.urandom(32) for _ in range(8)], os.urandom(block_bytes), bytearray(block_bytes)
    blocks.put(hashes, [block] * 8)
    num_hits += sum(blocks.get([each], [out]) and out == block for each in hashes)
print(num_hits)
"""


@pytest.fixture
def containers(make_cgroup, pool_dir):
    """A container sees its own cgroup only, and not its pod's."""
    with open(os.devnull) as nothing:

        def start(pod, limit_mib, *command, **variables):
            cgroup = make_cgroup(limit_mib * MIB, pod)
            is_v2 = (cgroup / "memory.max").exists()
            mount = "mount -t cgroup2 none /sys/fs/cgroup" if is_v2 else "mount -t cgroup -o memory none /sys/fs/cgroup"
            inside = f'umount --recursive --lazy /sys/fs/cgroup && {mount} && exec "$@"'
            process = subprocess.Popen(
                ["unshare", "--mount", "--cgroup", "sh", "-c", inside, "sh", *map(str, command)],
                env=os.environ | {"MOONCAKE_CONN_DIRECTORY": str(pool_dir), **variables},
                preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
                stdin=nothing,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            started.append(process)
            return process

        started = []
        yield start
    for process in started:
        with process:
            process.kill()


def run_engine(containers, pod, limit_mib, start_mib=0, block_bytes=MIB, num_prompts=60, in_child=False, **variables):
    """Returns its hits and its warnings."""
    arguments = json.dumps([start_mib, block_bytes, num_prompts, in_child])
    engine = containers(pod, limit_mib, sys.executable, "-c", ENGINE, arguments, **variables)
    out, errors = engine.communicate(timeout=120)
    assert engine.returncode == 0, errors
    return int(out), errors.splitlines()


def shared_mib(cgroup):
    counters = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    return int(counters.get("total_shmem", counters["shmem"])) / MIB


@pytest.mark.parametrize(("start_mib", "in_child"), [(0, False), (120, False), (120, True)])
def test_the_pool_gets_no_engine_killed_across_restarts(make_cgroup, containers, cli, start_mib, in_child):
    pod = make_cgroup(256 * MIB)
    for _ in range(4):
        num_hits, warnings = run_engine(containers, pod, 256, start_mib, in_child=in_child, CAPACITY="400MiB")
        assert num_hits == 60 * 8
        assert ["memory limit" in warning for warning in warnings] == [True]
    (pool,) = cli.json("status")["pools"]
    assert 16 * MIB < pool["used_bytes"] <= pool["reachable_bytes"] < (192 - start_mib) * MIB
    assert "a limit on memory" in cli("status")
    assert "stopped growing" in cli("doctor", status=1)
    cli("resize", pool["used_bytes"] + MIB)
    assert "No problems" in cli("doctor")


MAPS_ITS_WEIGHTS = """
import mmap, os, sys
with open(sys.argv.pop(), "w+b") as file:
    for _ in range(200):
        file.write(bytes(1 << 20))
        os.fdatasync(file.fileno())
    with mmap.mmap(file.fileno(), 0) as weights:
        assert weights.find(b"x") < 0
"""
CLEARS_AND_FILLS_AGAIN = """
import time
pool = Pool()
full_bytes = pool.used_bytes
pool.clear()
time.sleep(0.2)
for _ in range(num_prompts):
    blocks.put([os.urandom(32) for _ in range(8)], [block] * 8)
assert pool.used_bytes > 0.9 * full_bytes > 100 << 20
"""


def test_mapped_weights_and_a_cleared_pool_do_not_count_as_the_engines_peak(make_cgroup, containers, tmp_path):
    if not limits.disk_filesystem_of(str(tmp_path)):
        pytest.skip("the temporary folder is not on a disk")
    program = MAPS_ITS_WEIGHTS + ENGINE + CLEARS_AND_FILLS_AGAIN
    arguments = json.dumps([0, MIB, 30, False]), tmp_path / "weights"
    engine = containers(make_cgroup(256 * MIB), 256, sys.executable, "-c", program, *arguments, CAPACITY="120MiB")
    assert engine.communicate(timeout=120) == (f"{30 * 8}\n", "")


def test_a_limited_pool_makes_way_for_another_size_of_block(make_cgroup, containers):
    pod = make_cgroup(256 * MIB)
    for block_bytes in (MIB, MIB // 2):
        assert run_engine(containers, pod, 256, block_bytes=block_bytes, CAPACITY="400MiB")[0] == 60 * 8


def test_an_engine_that_could_replace_no_slot_releases_none(make_cgroup, containers, cli):
    run_engine(containers, make_cgroup(1024 * MIB), 1024, CAPACITY="400MiB")
    (before,) = cli.json("status")["pools"]
    pod = make_cgroup(128 * MIB)
    assert run_engine(containers, pod, 128, num_prompts=5)[0] == 5 * 8
    num_hits, warnings = run_engine(containers, pod, 128, block_bytes=MIB // 2, num_prompts=5)
    assert (num_hits, ["mooncake-conn hold" in warning for warning in warnings]) == (0, [True])
    assert cli.json("status")["pools"][0]["blocks"] == before["blocks"]
    assert shared_mib(pod) < 1


def test_with_a_holder_engines_pay_for_nothing(make_cgroup, containers, cli):
    holders_pod, pod = make_cgroup(680 * MIB), make_cgroup(128 * MIB)
    for block_bytes in (MIB, MIB // 2, MIB):
        holder = containers(holders_pod, 680, PROGRAM, "hold", "--capacity", "400MiB")
        assert "Holding" in holder.stdout.readline()
        assert run_engine(containers, pod, 128, block_bytes=block_bytes) == (60 * 8, [])
        cli("clear", "--yes")
        wait_until(lambda: shared_mib(holders_pod) > 395, "a full pool")
        assert shared_mib(pod) < 2
        assert holder.poll() is None
        holder.kill()
        assert holder.communicate()[1] == ""
    assert run_engine(containers, pod, 128) == (60 * 8, [])
