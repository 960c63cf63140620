import contextlib
import errno
import fcntl
import multiprocessing
import os
import shutil
import stat
import subprocess
import threading
from unittest import mock

import pytest

from mooncake_conn.settings import parse_tier
from mooncake_conn.tiers import Context, TierError
from mooncake_conn.tiers.backends import folder
from mooncake_conn.tiers.backends.folder import MIN_LOAD_INTO_BYTES, FolderTier
from mooncake_conn.tiers.blocks import Name
from tests.conftest import require
from tests.tiers.hosts import NAMESPACE, PATIENCE_SECONDS, chain, wait_until

BLOCK = memoryview(bytes(16 << 10))
CAPACITY = 1 << 20


def open_tier(path, group=None):
    tier = FolderTier(parse_tier(f"file://{path}?capacity={CAPACITY}"), Context(group))
    tier.connect()
    return tier


def save(tier, name, length):
    keys = [Name(NAMESPACE, block_hash).key for block_hash in chain(name, length)]
    tier.save(dict.fromkeys(keys, BLOCK))
    return keys


def stored_bytes(path):
    """Under the writers' lock, the files can only be renamed, and each is counted once by its inode."""
    sizes = {}
    with open(path / "mckv1/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        for file in [*path.glob("mckv1/drafts/*"), *path.glob("mckv1/??/*")]:
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _write_for_ever(path, name, progress):
    tier = open_tier(path)
    for number in range(1 << 30):
        save(tier, f"{name} {number}", 5)
        progress.value += 1


@pytest.mark.tier
def test_four_writers_stay_within_the_capacity_even_when_killed(tmp_path):
    processes = multiprocessing.get_context("spawn")
    save(open_tier(tmp_path), "first", 1)
    progress = [processes.Value("i", lock=False) for _ in range(4)]
    writers = [processes.Process(target=_write_for_ever, args=(tmp_path, n, progress[n])) for n in range(4)]
    sizes = []
    try:
        for writer in writers:
            writer.start()
        wait_until(lambda: sizes.append(stored_bytes(tmp_path)) or min(each.value for each in progress) >= 40)
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    tier = open_tier(tmp_path)
    assert all(tier.contains(save(tier, "last", 20)))
    assert 0.8 * CAPACITY <= max(*sizes, stored_bytes(tmp_path)) <= CAPACITY


def test_eviction_spares_what_was_looked_up_and_files_that_are_not_blocks(tmp_path):
    tier = open_tier(tmp_path)
    used, unused = save(tier, "used", 20), save(tier, "unused", 20)
    strangers = [tmp_path / "notes.txt", tmp_path / "mckv1" / used[0][-2:] / "notes.txt"]
    for path in strangers:
        path.write_text("mine")
    for path in tmp_path.glob("mckv1/??/*"):
        os.utime(path, (1, 2 if path.name in unused else 1))
    tier.contains(used)
    save(tier, "new", 30)
    assert all(tier.contains(used)) and not all(tier.contains(unused))
    assert tier.clear("") > 50 and all(path.exists() for path in strangers)


@pytest.mark.parametrize("text", ["", "garbage"])
def test_a_lost_count_of_usage_is_made_again(tmp_path, text):
    save(open_tier(tmp_path), "a", 60)
    (tmp_path / "mckv1/usage").write_text(text)
    save(open_tier(tmp_path), "b", 60)
    assert stored_bytes(tmp_path) <= CAPACITY


def test_a_new_writer_mends_a_usage_that_is_too_low_and_nobody_waits_for_its_count(tmp_path):
    save(open_tier(tmp_path), "a", 50)
    usage = tmp_path / "mckv1/usage"
    usage.write_text("0" * 20)  # A power cut can lose its last changes.
    is_listing = threading.Event()
    may_list = threading.Event()
    scandir = os.scandir

    def slow_scandir(path):
        is_listing.set()
        assert may_list.wait(PATIENCE_SECONDS)
        return scandir(path)

    tier = open_tier(tmp_path)
    with mock.patch("os.scandir", slow_scandir):
        keys = save(tier, "b", 1)
        assert is_listing.wait(PATIENCE_SECONDS)
        keys += save(tier, "c", 1) + save(open_tier(tmp_path), "d", 1)
        assert tier.contains(keys) == [True] * 3 and int(usage.read_text()) == 3 * len(BLOCK)
    may_list.set()
    wait_until(lambda: int(usage.read_text()) >= 53 * len(BLOCK), "the count")
    save(tier, "e", 60)
    assert stored_bytes(tmp_path) <= CAPACITY


def test_a_dead_writers_draft_is_charged_and_later_removed(tmp_path):
    save(open_tier(tmp_path), "a", 1)
    draft = tmp_path / "mckv1/drafts/left"
    draft.write_bytes(bytes(CAPACITY // 2))
    (tmp_path / "mckv1/usage").write_text(f"{len(BLOCK) + CAPACITY // 2:020}")  # As its writer left it.
    save(open_tier(tmp_path), "b", 60)
    assert draft.exists() and stored_bytes(tmp_path) <= CAPACITY
    os.utime(draft, (1, 1))
    save(open_tier(tmp_path), "c", 1)
    wait_until(lambda: not draft.exists(), "the draft to go")


def test_a_stopped_writer_and_an_oversized_block_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0.01)
    (key,) = save(tier := open_tier(tmp_path), "a", 1)
    with pytest.raises(TierError, match="exceeds its capacity"):
        tier.save({key: memoryview(bytes(CAPACITY + 1))})
    with open(tmp_path / "mckv1/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        with pytest.raises(TierError, match="may be stopped"):
            save(tier, "b", 1)
        assert tier.load([key]) == [BLOCK]


@pytest.mark.parametrize(
    ("group", "umask", "modes"), [(None, 0, {0o600, 0o700}), (os.getegid(), 0o77, {0o660, 0o2770})]
)
def test_modes_do_not_depend_on_the_umask(tmp_path, group, umask, modes):
    previous = os.umask(umask)
    try:
        save(open_tier(tmp_path / "new/kv", group), "a", 3)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == modes


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_folder_that_others_can_write_is_refused(tmp_path, mode):
    (tmp_path / "mckv1").mkdir()
    (tmp_path / "mckv1").chmod(mode)
    with pytest.raises(TierError, match="others could forge"):
        open_tier(tmp_path)


def test_another_users_folder_is_refused(tmp_path):
    require(os.geteuid() == 0, "giving a folder away needs root")
    (tmp_path / "mckv1").mkdir(0o700)
    os.chown(tmp_path / "mckv1", 12345, 12345)
    with pytest.raises(TierError, match="of user 12345"):
        open_tier(tmp_path)


def test_a_folder_that_is_unusable_at_first_and_deleted_later_heals(tmp_path, start_host, caplog):
    (path := tmp_path / "kv").write_text("in the way")
    host = start_host(f"file://{path}?timeout=60")
    host.save(chain("a", 4))
    wait_until(lambda: host.count("errors") >= 2)
    assert host.start_fetch(chain("b", 4)) is None and caplog.text.count("is skipped") == 1
    path.unlink()
    host.wait_for_count("written_blocks", 4)
    shutil.rmtree(path)
    host.save(chain("b", 4))
    host.wait_for_count("written_blocks", 8)
    assert start_host(f"file://{path}?timeout=60").wait_for_tiers().fetch(chain("b", 4)) == [0, 1, 2, 3]


@pytest.mark.parametrize("fault", [None, "damaged", "cut", "small pool"])
def test_large_blocks_that_are_read_in_place_are_verified_and_keep_their_order(tmp_path, start_host, fault):
    hashes, url, size = chain("a", 12), f"file://{tmp_path}?timeout=60", {"block_bytes": MIN_LOAD_INTO_BYTES}
    writer = start_host(url, **size)
    writer.save(hashes)
    writer.wait_for_count("written_blocks", 12)
    (path,) = tmp_path.glob(f"mckv1/*/*{hashes[9].hex()}")
    stored = path.read_bytes()
    path.write_bytes({"damaged": stored[:999] + bytes(8) + stored[1007:], "cut": stored[:-1]}.get(fault, stored))

    reader = start_host(url, capacity="5MiB" if fault == "small pool" else "64MiB", **size)
    assert reader.fetch(hashes)[:10] == {None: [*range(10)], "small pool": [*range(9)]}.get(fault, [*range(9), 10])
    assert (reader.count("damaged_blocks"), reader.count("errors")) == (fault in ("damaged", "cut"), 0)


@pytest.mark.tier
@pytest.mark.parametrize("block_bytes", [1000, MIN_LOAD_INTO_BYTES])
def test_a_read_that_never_returns_costs_the_timeout_and_hits_resume(tmp_path, start_host, caplog, block_bytes):
    """Opening a pipe blocks as a read on a dead NFS server does."""
    hashes, host = chain("a", 4), start_host(f"file://{tmp_path}?timeout=60", block_bytes=block_bytes)
    host.save(chain("first", 1))
    host.save(hashes)
    host.wait_for_count("written_blocks", 5)
    (path,) = tmp_path.glob(f"mckv1/*/*{hashes[0].hex()}")
    path.unlink()
    os.mkfifo(path)
    reader = start_host(f"file://{tmp_path}?timeout=0.5", block_bytes=block_bytes, capacity="5MiB").wait_for_tiers()
    wait_until(lambda: reader.fetch(chain("first", 1)))  # Now it knows their size.
    reader.put(local := chain("local", 9))

    wait_until(lambda: reader.fetch(hashes) or "does not answer in time" in caplog.text)
    assert reader.held(hashes) == [] and len(reader.held(local)) == 9
    reader.put(chain("later", 9))  # No slot is kept from the engine.
    pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    path.unlink()
    os.close(pipe)  # The read ends, with no bytes.
    wait_until(lambda: host.mover.offer(NAMESPACE, hashes) or reader.fetch(hashes) == [0, 1, 2, 3])


@pytest.mark.tier
def test_a_full_disk_warns_once_and_is_still_read(tmp_path, start_host, caplog):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path], capture_output=True)
    require(mounted.returncode == 0, "mounting a small disk needs root")
    try:
        url = f"file://{tmp_path}?capacity=1GiB&timeout=60"
        writer = start_host(url)
        writer.save(chain("a", 4))
        writer.wait_for_count("written_blocks", 4)
        writer.save(chain("b", 30))
        wait_until(lambda: "No space left" in caplog.text)
        assert start_host(url).wait_for_tiers().fetch(chain("a", 4)) == [0, 1, 2, 3]
        wait_until(lambda: writer.count("written_blocks") + writer.count("dropped_blocks") == 34)
        assert writer.count("written_blocks") == len(list(tmp_path.glob("mckv1/??/*"))) > 4
        assert writer.count("outages") == 0 and not list(tmp_path.glob("mckv1/drafts/*"))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def failing(code):
    return mock.Mock(side_effect=OSError(code, os.strerror(code)))


@pytest.mark.parametrize("call", ["builtins.open", "os.fstat"])
def test_a_file_that_another_host_evicts_on_nfs_is_a_miss_and_other_faults_are_not(tmp_path, call):
    tier = open_tier(tmp_path)
    keys = save(tier, "a", 1)
    with mock.patch(call, failing(errno.ESTALE)):
        assert tier.load(keys) == [None]
    with pytest.raises(OSError, match="Input/output"), mock.patch(call, failing(errno.EIO)):
        tier.load(keys)


def test_stale_files_stop_no_lookup_eviction_or_removal(tmp_path):
    tier = open_tier(tmp_path)
    keys = save(tier, "a", 1)
    with mock.patch("os.utime", failing(errno.ESTALE)):
        assert tier.contains(keys) == [False]
    with mock.patch("os.unlink", failing(errno.ESTALE)):
        tier.remove(keys)
        assert tier.clear("") == 0
        assert tier.contains(save(tier, "b", 100))[-1]
    entry = mock.Mock(stat=failing(errno.ESTALE))
    entry.name = keys[0]
    for scandir in (failing(errno.ESTALE), lambda _: contextlib.nullcontext([entry])):
        (tmp_path / "mckv1/usage").unlink()  # So the next write lists the folder first.
        with mock.patch("os.scandir", scandir):
            assert tier.contains(save(open_tier(tmp_path), scandir, 1)) == [True]


def test_a_whole_mount_that_is_stale_is_an_outage(tmp_path):
    tier = open_tier(tmp_path)
    keys = save(tier, "a", 1)
    stale = failing(errno.ESTALE)
    with pytest.raises(OSError, match="Stale"), mock.patch.multiple(os, utime=stale, stat=stale):
        tier.contains(keys)


def test_a_namespace_whose_blocks_change_size_still_hits(tmp_path, start_host):
    url = f"file://{tmp_path}?timeout=60"
    sizes = [MIN_LOAD_INTO_BYTES + 8, MIN_LOAD_INTO_BYTES, MIN_LOAD_INTO_BYTES + 16]
    writer, reader = start_host(url), start_host(url)
    for number, size in enumerate(sizes, 1):
        writer.block_bytes = reader.block_bytes = size
        writer.save(chain(size, 8))
        writer.wait_for_count("written_blocks", 8 * number)
        assert reader.fetch(chain(size, 8)) == [*range(8)]
    assert (reader.count("fetched_blocks"), reader.count("damaged_blocks")) == (24, 0)


def test_a_movers_threads_do_not_fill_a_small_folder_with_drafts(tmp_path, start_host):
    host = start_host(f"file://{tmp_path}?capacity=3MiB&timeout=60", block_bytes=2 << 20)
    host.save(chain("a", 24))
    wait_until(lambda: host.count("written_blocks") + host.count("dropped_blocks") == 24)
    assert host.count("dropped_blocks") == 0 and stored_bytes(tmp_path) <= 3 << 20


@pytest.mark.tier
def test_a_write_that_hangs_warns_and_holds_little_of_the_pool_while_reads_go_on(tmp_path, start_host, caplog):
    writer = start_host(f"file://{tmp_path}?timeout=60")
    writer.save(chain("a", 4))
    writer.wait_for_count("written_blocks", 4)
    host = start_host(f"file://{tmp_path}?timeout=0.5", capacity="1MiB").wait_for_tiers()
    with open(tmp_path / "mckv1/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        host.save(chain("b", 48))
        wait_until(lambda: "has not finished a write" in caplog.text)
        host.put(chain("c", 40))
        wait_until(lambda: host.fetch(chain("a", 4)) == [0, 1, 2, 3])
    wait_until(lambda: host.count("written_blocks"))


def test_a_file_that_cannot_be_read_misses_alone_and_is_written_again(tmp_path, start_host):
    url = f"file://{tmp_path}?timeout=60"
    writer = start_host(url)
    writer.save(chain("a", 4))
    writer.save(chain("b", 4))
    writer.wait_for_count("written_blocks", 8)
    (path,) = tmp_path.glob(f"mckv1/*/*{chain('a', 4)[2].hex()}")
    with mock.patch("builtins.open", failing(errno.EACCES)):  # No mode stops root.
        assert open_tier(tmp_path).load([path.name]) == [b""]
    path.write_bytes(b"")
    reader = start_host(url).wait_for_tiers()
    assert reader.fetch(chain("a", 4))[:2] == [0, 1] and reader.fetch(chain("b", 4)) == [0, 1, 2, 3]
    assert (reader.count("outages"), reader.count("damaged_blocks")) == (0, 1)
    reader.save(chain("a", 4))
    assert wait_until(lambda: path.exists() and path.stat().st_size)


@pytest.mark.tier
def test_an_unmounted_disk_is_an_outage_and_nothing_is_written_below_it(tmp_path, start_host, caplog):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    require(subprocess.run(mount, capture_output=True).returncode == 0, "mounting a small disk needs root")
    try:
        host = start_host(f"file://{tmp_path}/kv?capacity=4MiB&timeout=60")
        host.save(chain("a", 4))
        host.wait_for_count("written_blocks", 4)
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
        host.save(chain("b", 4))
        wait_until(lambda: "is no longer mounted" in caplog.text)
        host.wait_for_count("outages", 1)
        assert not list(tmp_path.iterdir())
        subprocess.run(mount, check=True)
        host.wait_for_count("written_blocks", 8)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path])
