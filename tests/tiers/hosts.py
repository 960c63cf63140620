"""A stand-in for an engine on its own host: a pool and a mover, used as the connector uses them."""

import collections
import contextlib
import hashlib
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from mooncake_conn.counters import Counters
from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT, namespace_digest
from mooncake_conn.pool import transfer
from mooncake_conn.pool.eviction.chain import Chain
from mooncake_conn.pool.index.prefix_index import Group, PrefixIndex
from mooncake_conn.pool.index.table import hash_keys
from mooncake_conn.pool.segments.buffers import Pieces
from mooncake_conn.pool.segments.stamp import tenant_of
from mooncake_conn.pool.slots.lease import BlockBatch
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings
from mooncake_conn.tiers.mover import FetchRequest, Mover

FACTS = {"weights": "0123abcd", "dtype": "bfloat16", ALGORITHM_FACT: "sha256", SEED_FACT: "default"}
NAMESPACE = namespace_digest(FACTS)
BLOCK_BYTES = 20_000
PATIENCE_SECONDS = 90


def chain(name, length):
    return [hashlib.sha256(f"{name} {index}".encode()).digest() for index in range(length)]


def content(namespace, block_hash, num_bytes=BLOCK_BYTES):
    return np.frombuffer(np.random.default_rng(list(namespace + block_hash)).bytes(num_bytes), np.uint8)


def fetch_request(hashes, start=0, limit=None, groups=None, salt=None):
    """`groups` pairs each cache group with its layouts."""
    groups = groups or [(Group(), [[NAMESPACE]])]
    index = PrefixIndex([group for group, _ in groups], [layouts for _, layouts in groups])
    return FetchRequest(hashes, start, len(hashes) if limit is None else limit, index, tenant=tenant_of(salt))


def has_bytes(folder, hashes, namespace=NAMESPACE):
    """Whether any file below a folder has a sample of one of these blocks."""
    return holds_any(folder, [content(namespace, each)[-64:].tobytes() for each in hashes])


def holds_any(folder, samples):
    for path in Path(folder).rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            if any(sample in data for sample in samples):
                return True
    return False


def wait_until(condition, what="the condition"):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.001)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class BarePool:
    """A pool of its own, whose blocks hold `content`."""

    def __init__(self, directory=None, block_bytes=BLOCK_BYTES, **settings):
        self._own_directory = None if directory else tempfile.mkdtemp(prefix="mooncake-conn-test-", dir="/dev/shm")
        self.directory = directory or self._own_directory
        self.block_bytes = block_bytes
        self.settings = Settings.parse({"capacity": "64MiB", "directory": self.directory} | settings)
        self.store = Store(self.settings)
        self.store.attach()

    def put(self, hashes, namespace=NAMESPACE, salt=None):
        order = Chain(namespace[:8], tenant_of(salt))
        order.follow(hashes)
        order.use(self.store.attach().table)

        blocks = [Pieces(content(namespace, each, self.block_bytes), writable=False) for each in hashes]
        batch = BlockBatch(namespace, hashes, [self.block_bytes] * len(hashes))
        assert transfer.write(self.store, batch, blocks, order.priorities()).num_blocks == len(hashes)

    def held(self, hashes, namespace=NAMESPACE):
        """The positions that the pool holds. Every byte of them is checked."""
        positions = np.flatnonzero(self.store.present([namespace], hash_keys(hashes))).tolist()
        return [position for position in positions if self._is_right(namespace, hashes[position])]

    def close(self):
        self.store.close()
        if self._own_directory:
            shutil.rmtree(self._own_directory, ignore_errors=True)

    def _is_right(self, namespace, block_hash):
        found = np.empty(self.block_bytes, np.uint8)
        batch = BlockBatch(namespace, [block_hash], [self.block_bytes])
        is_hit = transfer.read(self.store, batch, [Pieces(found, writable=True)]).num_blocks == 1
        assert not is_hit or np.array_equal(found, content(namespace, block_hash, self.block_bytes)), "A wrong hit"
        return is_hit


class Host(BarePool):
    def __init__(self, *tiers, facts=FACTS, fixes=None, **settings):
        super().__init__(**{"tiers": tiers} | settings)
        self._counts = collections.Counter()
        self.counters = Counters()
        self.mover = Mover(self.settings, self.counters)
        self.mover.set_identity(facts, fixes or {})

    def wait_for_tiers(self, count=None):
        count = len(self.settings.tiers) if count is None else count
        wait_until(lambda: len(self.mover.live_tiers) == count, f"{count} live tiers")
        return self

    def count(self, counter, label=None):
        self._counts.update(self.counters.take())
        return sum(n for (name, tier), n in self._counts.items() if name == f"tier_{counter}" and label in (None, tier))

    def wait_for_count(self, counter, total):
        wait_until(lambda: self.count(counter) >= total, f"{total} {counter}")
        assert self.count(counter) == total

    def save(self, hashes, namespace=NAMESPACE, salt=None):
        self.put(hashes, namespace, salt)
        self.mover.offer(namespace, hashes)

    def start_fetch(self, hashes, start=0, limit=None, groups=None, salt=None):
        return self.mover.fetch(fetch_request(hashes, start, limit, groups, salt))

    def wait(self, handle):
        wait_until(lambda: not (handle and self.mover.is_pending(handle)), "a fetch")

    def fetch(self, hashes, **request):
        """Waits as a request does, and returns the positions that the pool then holds in NAMESPACE."""
        self.wait(self.start_fetch(hashes, **request))
        return self.held(hashes)

    def close(self):
        self.mover.close()
        super().close()
