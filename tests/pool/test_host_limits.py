"""Real small mounts, cgroups and limits. Each mount is private to a child process, and ends with it."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from mooncake_conn import Pool, PoolError
from mooncake_conn.pool.segments import limits
from mooncake_conn.pool.slots import growth

from . import support
from .host import mount_tmpfs, needs_namespaces
from .support import chain, get, in_child, put

MIB = 1 << 20
BLOCK = MIB - 4096


def free_bytes(path):
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize


@needs_namespaces
@pytest.mark.parametrize(("capacity", "num_free_mib", "num_warnings"), [(None, 32, 0), ("1GiB", 16, 1)])
def test_dockers_64_mb_leaves_room_for_the_engines_own_segments(capacity, num_free_mib, num_warnings, caplog):
    def run():
        mount_tmpfs("/dev/shm", "size=64m")
        with Pool("p", capacity) as pool:
            for name in ("first", "second"):
                assert put(pool, chain(name, 64), BLOCK) == get(pool, chain(name, 64), BLOCK) >= 63 - num_free_mib
            support.assert_sound(pool)
        return free_bytes("/dev/shm"), caplog.messages

    free, messages = in_child(run)
    assert free >= num_free_mib * MIB
    assert ["--shm-size" in message and "sizeLimit" in message for message in messages] == [True] * num_warnings


@needs_namespaces
@pytest.mark.parametrize("is_foreseen", [True, False], ids=["before the check", "after the check"])
def test_a_tmpfs_that_someone_else_fills_costs_growth_only(pool_dir, is_foreseen, caplog, monkeypatch):
    def run():
        mount_tmpfs(pool_dir, "size=8m")
        pool, filler = Pool("p", "7MiB", directory=pool_dir), pool_dir / "filler"
        assert put(pool, chain("old", 2), BLOCK) == 2
        if not is_foreseen:
            limit = limits.tightest_limit(str(pool_dir))
            monkeypatch.setattr(growth, "tightest_limit", lambda *_: limit)
        filler.write_bytes(bytes(free_bytes(pool_dir)))
        assert get(pool, chain("old", 2), BLOCK) == 2
        for name in range(5):
            assert put(pool, chain(name, 4), BLOCK) == get(pool, chain(name, 4), BLOCK) == 2
        filler.unlink()
        support.assert_no_capacity_is_lost(pool, BLOCK)
        return caplog.messages

    (message,) = in_child(run)
    assert "--shm-size" in message


@needs_namespaces
def test_opening_on_a_full_tmpfs_names_the_fix(pool_dir):
    def run():
        mount_tmpfs(pool_dir, "size=1m")
        (pool_dir / "filler").write_bytes(bytes(MIB))
        with pytest.raises(PoolError, match="--shm-size"):
            Pool("p", directory=pool_dir)
        (pool_dir / "filler").unlink()
        support.assert_no_capacity_is_lost(Pool("p", directory=pool_dir))

    in_child(run)


@needs_namespaces
def test_a_tmpfs_that_runs_out_of_inodes_recycles_its_slots(pool_dir, caplog):
    def run():
        mount_tmpfs(pool_dir, "size=64m,nr_inodes=1200")
        pool = Pool("p", directory=pool_dir)
        for name in ("first", "second"):
            assert put(pool, chain(name, 700), 1) == get(pool, chain(name, 700), 1) >= 64
        return caplog.messages

    (message,) = in_child(run)
    assert "nr_inodes" in message


@pytest.mark.parametrize(("capacity", "least", "num_warnings"), [(None, 31, 0), ("1GiB", 48, 1)])
def test_a_cgroups_limit_holds_without_the_oom_killer(make_cgroup, pool_dir, capacity, least, num_warnings, caplog):
    cgroup = make_cgroup(128 * MIB)

    def run():
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
        blocks, block = Pool("p", capacity, directory=pool_dir).namespace("model"), bytes(BLOCK)
        return [blocks.put(chain(name, 200), [block] * 200) for name in ("first", "second")], caplog.messages

    counts, messages = in_child(run)
    assert all(least <= count <= 96 for count in counts)
    assert ["cgroup" in message and "memory limit" in message for message in messages] == [True] * num_warnings


def test_the_files_of_cgroup_v2_are_read(tmp_path, monkeypatch):
    files = {"max": 100 * MIB, "current": 60 * MIB, "stat": f"inactive_file {4 * MIB}\nactive_file {6 * MIB}"}
    for name, value in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{value}\n")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/memory.max").write_text("max\n")
    monkeypatch.setattr(limits, "_cgroup_folders", lambda _: [(tmp_path / "inner", "cgroup2"), (tmp_path, "cgroup2")])
    _, limit = limits.memory_limits()
    assert (limit.total_bytes, limit.free_bytes, limit.room_bytes) == (100 * MIB, 50 * MIB, 25 * MIB)


def test_a_cgroups_room_is_for_the_whole_pool_beside_the_peak_of_its_processes(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", "b'x' * (30 << 20)"], check=True)
    stat = f"inactive_file 0\nactive_file 0\nshmem {5 * MIB}"
    for name, value in {"max": 100 * MIB, "current": 15 * MIB, "peak": 25 * MIB, "stat": stat}.items():
        (tmp_path / f"memory.{name}").write_text(f"{value}\n")
    (tmp_path / "cgroup.procs").write_text(f"0\n{os.getpid()}\n")
    monkeypatch.setattr(limits, "_cgroup_folders", lambda _: [(tmp_path, "cgroup2")])
    assert limits.memory_limits(pool_bytes=30 * MIB)[1].room_bytes == (100 - 25 - 20 - 30) * MIB


def test_running_out_of_descriptors_is_a_miss_with_one_warning(pool_name, caplog):
    def run():
        pool, hashes, limits = Pool(pool_name, "1MiB"), chain("a", 4), resource.getrlimit(resource.RLIMIT_NOFILE)
        put(pool, hashes)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        assert [get(pool, hashes), put(pool, chain("b", 4)), get(pool, hashes)] == [0, 0, 0]
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert get(pool, hashes) == 4
        support.assert_no_capacity_is_lost(pool)
        return caplog.messages

    (message,) = in_child(run)
    assert "ulimit -n" in message


def test_a_directory_on_disk_works_with_a_warning(tmp_path, caplog):
    if not limits.disk_filesystem_of(str(tmp_path)) or tmp_path.stat().st_dev == Path("/dev/shm").stat().st_dev:
        pytest.skip("the temporary folder is not on a disk")
    with Pool("p", "1MiB", directory=tmp_path) as pool:
        assert put(pool, chain("a", 4)) == get(pool, chain("a", 4)) == 4
    assert "written to disk" in caplog.text


@needs_namespaces
@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="needs huge pages")
def test_the_capacity_holds_on_a_tmpfs_with_huge_pages(pool_dir):
    def run():
        mount_tmpfs(pool_dir, "size=256m,huge=always")
        pool = Pool("p", "8MiB", directory=pool_dir)
        assert put(pool, chain("a", 100), 100_000) == get(pool, chain("a", 100), 100_000) > 70
        return (256 * MIB) - free_bytes(pool_dir)

    assert in_child(run) <= 8 * MIB


def test_a_limit_on_the_address_space_costs_no_block_and_leaves_the_caller_its_room(open_pool):
    pool = open_pool("300MiB")
    hashes = chain("a", 280)
    assert pool.namespace(support.FACTS).put(hashes, [bytes(BLOCK)] * 280) == 280

    def run():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 250 * MIB, resource.RLIM_INFINITY))
        count = sum(pool.namespace(support.FACTS).get([each], [bytearray(BLOCK)]) for each in hashes)
        return count, len(bytearray(200 * MIB))

    assert in_child(run) == (280, 200 * MIB)
