"""Who may read and write: real users, groups and PID namespaces. Everything planted here is in the test's folder."""

import os
import re
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from mooncake_conn import Pool, PoolError, SettingError
from mooncake_conn.client.prefill_board import PrefillBoard
from mooncake_conn.pool.admin.records import Record, read_records
from mooncake_conn.pool.segments.directory import LOCK_NAMES
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings
from mooncake_conn.tiers.locks import fetch_byte

from . import support
from .host import CLONE_NEWIPC, CLONE_NEWPID, become, needs_namespaces, needs_root, unshare
from .support import FACTS, Child, chain, get, in_child, put, room_for

FIRST, SECOND, STRANGER, GROUP = 61001, 61002, 61003, 61000
HASHES = chain("a", 4)


@pytest.fixture
def public_dir(pool_dir):
    """Like /dev/shm."""
    pool_dir.chmod(0o1777)
    return pool_dir


def as_user(user, function, *args):
    def run():
        become(user, *[GROUP] * (user != STRANGER))
        os.umask(0o077)
        return function(*args)

    return in_child(run)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("umask", [0, 0o022, 0o077])
@pytest.mark.parametrize("has_folder", [False, True])
def test_a_pool_is_private_whatever_the_umask(pool_name, pool_dir, umask, has_folder):
    def run():
        os.umask(umask)
        pool = Pool(pool_name, "1MiB", directory=pool_dir / "a/b" if has_folder else None)
        assert put(pool, HASHES) == 4
        return modes(support.files_of(pool))

    assert in_child(run) == {0o600}
    assert not has_folder or modes([pool_dir / "a", pool_dir / "a/b"]) == {0o700}


@needs_root
def test_another_user_can_neither_read_nor_join_a_private_pool(public_dir):
    def write():
        pool = Pool("p", "1MiB", directory=public_dir)
        put(pool, HASHES)
        return support.path_of(pool, HASHES[0])

    def try_to_join(path):
        with pytest.raises(PermissionError):
            path.read_bytes()
        with pytest.raises(PoolError, match=f"not trusted.*user {FIRST}.*same 'group' and 'directory'"):
            Pool("p", directory=public_dir)
        return put(Pool(capacity="1MiB", directory=public_dir), HASHES)  # The default pool is the user's own.

    assert as_user(SECOND, try_to_join, as_user(FIRST, write)) == 4


def plant_a_copy(path, original, _):
    path.write_bytes(original)
    path.chmod(0o666)


PLANTS = {
    "file": plant_a_copy,
    "private file": lambda path, original, _: path.write_bytes(original),
    "symlink": lambda path, _, target: path.symlink_to(target),
    "dangling symlink": lambda path, _, target: path.symlink_to(target.with_name("absent")),
    "folder": lambda path, *_: path.mkdir(),
    "fifo": lambda path, *_: os.mkfifo(path),
}


@needs_root
@pytest.mark.parametrize("user", [0, FIRST], ids=["root", "user"])
@pytest.mark.parametrize("plant", PLANTS)
def test_what_a_stranger_plants_is_never_trusted_or_written_through(public_dir, plant, user, caplog):
    target = public_dir / "target"

    def prepare():
        pool = Pool("p", "1MiB", directory=public_dir)
        put(pool, HASHES[:1])
        block, slots = support.path_of(pool, HASHES[0]), support.slots_of(pool)
        target.write_bytes(block.read_bytes())  # A valid block of the user's own.
        pool.clear()
        return [public_dir / f"mckv.{name}" for name in (f"p.{slots.name_of(3)}", "other.table", "third.blocks")]

    def use():
        pool = Pool("p", directory=public_dir)
        assert get(pool, HASHES) == pool.namespace(FACTS).match(HASHES) == 0
        for name in ("b", "c"):
            count = put(pool, chain(name, 6))
            assert get(pool, chain(name, 6)) == count
        assert count == 6
        for name in ("other", "third"):
            with pytest.raises(PoolError, match="not trusted"):
                Pool(name, directory=public_dir)
        (public_dir / "mckv.third.table").unlink()
        pool.destroy()
        return caplog.text

    def states():
        return [(status.st_size, status.st_mtime_ns) for status in map(os.lstat, (*paths, target))]

    paths = as_user(user, prepare)
    original = target.read_bytes()
    as_user(STRANGER, lambda: [PLANTS[plant](path, original, target) for path in paths])
    before = states()
    assert "trusted" in as_user(user, use)
    assert states() == before and target.read_bytes() == original
    assert set(public_dir.iterdir()) == {*paths, target}


@needs_root
@pytest.mark.parametrize("plant", ["folder", "symlink"])
def test_a_strangers_directory_is_refused(public_dir, plant):
    as_user(STRANGER, PLANTS[plant], public_dir / "kv", None, public_dir)
    with pytest.raises(PoolError, match="another user"):
        Pool("p", directory=public_dir / "kv")


@needs_root
def test_two_users_of_a_group_share_and_evict_under_umask_077(public_dir):
    folder = public_dir / "team/kv"

    def use(action, *args):
        with Pool("p", room_for(4), directory=folder, group=GROUP) as pool:
            return action(pool, *args)

    def stay_out():
        with pytest.raises(SettingError, match="not in that group"):
            use(get, HASHES)
        with pytest.raises(PermissionError):
            os.listdir(folder)

    assert as_user(FIRST, use, put, HASHES) == as_user(SECOND, use, get, HASHES) == 4
    assert as_user(SECOND, use, put, chain("b", 3)) == as_user(FIRST, use, get, chain("b", 3)) == 3
    assert as_user(FIRST, use, get, HASHES) == 1
    assert modes(folder.rglob("*")) == {0o660, 0o2770}
    as_user(STRANGER, stay_out)
    as_user(SECOND, use, support.assert_no_capacity_is_lost, 1000)
    as_user(FIRST, use, Pool.destroy)
    assert not os.listdir(folder)


@pytest.mark.parametrize(("mode", "words"), [(0o1770, "sticky"), (0o2777, "outside the group")])
def test_a_folder_that_is_unfit_for_a_group_is_refused_with_the_fix(open_pool, pool_dir, mode, words):
    pool_dir.chmod(mode)
    with pytest.raises(PoolError, match=f"{words}.*Use a folder in it"):
        open_pool(group=os.getegid())
    assert put(open_pool(group=os.getegid(), directory=pool_dir / "kv"), HASHES) == 4


@needs_namespaces
def test_two_containers_with_equal_pids_share_and_see_each_others_death(pool, open_pool):
    reader, writer = os.pipe()

    def engine(action, stay):
        own = open_pool()
        support.store_of(own).join(Record(bytes(16), FACTS, {"pid": os.getpid()}))
        result = action(own, HASHES), live_pids(own)
        stay()
        return result

    def container(*args):
        os.close(writer)
        unshare(CLONE_NEWPID | CLONE_NEWIPC)
        return in_child(engine, *args)

    def live_pids(own):
        return [record.engine["pid"] for record in read_records(support.slots_of(own)) if record.is_live]

    ready, say_ready = os.pipe()
    with (
        open(reader),
        open(writer, "wb", 0) as go,
        open(ready, "rb", 0) as waiting,
        Child(container, put, lambda: (os.write(say_ready, b"."), os.read(reader, 1))) as first,
    ):
        os.close(say_ready)
        waiting.read(1)
        assert in_child(container, get, lambda: None) == (4, [1, 1])
        assert live_pids(pool) == [1]
        go.write(b".")
        assert first.result() == (4, [1])
    assert (live_pids(pool), get(pool, HASHES)) == ([], 4)


@needs_root
def test_another_user_can_neither_see_nor_test_for_a_hash(pool_name):
    def write():
        pool = Pool(pool_name, "1MiB")
        put(pool, HASHES)
        return [support.path_of(pool, block_hash) for block_hash in (HASHES[0], bytes(32))]

    def look(paths):
        for path in paths:  # One is there and one is not.
            with pytest.raises(PermissionError):
                os.lstat(path)
        return subprocess.run(["find", "/dev/shm"], capture_output=True, text=True, cwd="/").stdout

    listing = as_user(STRANGER, look, as_user(FIRST, write))
    assert f"mckv.{pool_name}.table" in listing
    assert not any(block_hash.hex() in listing for block_hash in HASHES)


def test_the_locks_that_every_user_can_list_do_not_follow_from_a_hash(pool_dir):
    def locked_bytes(name):
        with closing(Store(Settings(name, 1 << 20, str(pool_dir)))) as store, closing(PrefillBoard(store)) as board:
            board.attach()
            assert board.take(HASHES[0])
            inodes = {str(store.directory.status(each).st_ino) for each in LOCK_NAMES}
            listed = map(str.split, Path("/proc/locks").read_text().splitlines())
            (byte,) = (int(fields[-2]) for fields in listed if fields[-3].rpartition(":")[2] in inodes)
            return byte, fetch_byte(store.attach().table, HASHES[0])

    first = locked_bytes("first")
    assert locked_bytes("first") == first
    assert not set(first) & set(locked_bytes("second"))


@needs_root
def test_a_strangers_folder_that_replaces_ours_gets_no_hash(public_dir, caplog):
    with Pool("p", "1MiB", directory=public_dir) as pool:
        links = public_dir / "mckv.p.blocks"
        links.rmdir()
        as_user(STRANGER, lambda: (links.mkdir(), links.chmod(0o777)))
        assert put(pool, HASHES) == 0
    assert not os.listdir(links) and "not trusted" in caplog.text


@pytest.mark.parametrize("mode", ["777", "a+rX"])
def test_a_pool_that_its_owner_has_opened_to_all_names_the_chmod(pool, open_pool, pool_dir, mode):
    put(pool, HASHES)
    subprocess.run(["chmod", "-R", mode, pool_dir], check=True)
    with pytest.raises(PoolError, match="chmod") as error:
        open_pool()
    subprocess.run(re.search("`(chmod .*?)`", str(error.value))[1], shell=True, check=True)
    assert get(open_pool(), HASHES) == 4
