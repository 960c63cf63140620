"""Random operations through two attachments, against a dictionary."""

import contextlib
import shutil
import tempfile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from mooncake_conn import Pool
from mooncake_conn.pool.segments.segment import slot_bytes

from . import support

CAPACITIES = (64 << 10, 128 << 10, 256 << 10)
SIZES = {"tiny": 1, "one page": 4096 - 144, "two pages": 4096 - 143, "large": 30_000}  # By namespace.

attachments = st.integers(0, 1)
namespaces = st.sampled_from(sorted(SIZES))
paths = st.text("ab", min_size=1, max_size=8)  # Chains share a prefix when their paths do.


def keys_of(namespace, path):
    return [(namespace, support.chain(path[: end + 1], 1)[0]) for end in range(len(path))]


class PoolAgainstDictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp(prefix="mooncake-conn-test-", dir="/dev/shm")
        self.pools = [Pool("p", CAPACITIES[1], directory=self.folder, verify=verify) for verify in (True, False)]
        self.stored, self.num_writes = {}, 0
        self.views, self.viewed = contextlib.ExitStack(), {}

    def teardown(self):
        self.views.close()
        for pool in self.pools:
            pool.close()
        shutil.rmtree(self.folder)

    def leading(self, keys):
        return next((index for index, key in enumerate(keys) if key not in self.stored), len(keys))

    def forget_the_evicted(self):
        pool = self.pools[0]
        evicted = {key for key in self.stored if not support.path_of(pool, key[1], key[0]).exists()}
        assert not evicted & set(self.viewed)
        for key in evicted:
            del self.stored[key]
        return evicted

    @rule(which=attachments, namespace=namespaces, path=paths)
    def put(self, which, namespace, path):
        pool, keys, size = self.pools[which], keys_of(namespace, path), SIZES[namespace]
        self.num_writes += 1
        # Content differs from write to write, so that a block that came back from eviction would show.
        blocks = [support.content(bytes([self.num_writes]) + block_hash, size) for _, block_hash in keys]
        has_room = pool.used_bytes + (len(keys) + 1) * slot_bytes(size) <= support.slots_of(pool).block_budget()
        count = pool.namespace(namespace).put([block_hash for _, block_hash in keys], blocks)
        evicted = self.forget_the_evicted()
        assert not evicted & set(keys[:count])
        assert not has_room or (count == len(keys) and not evicted)
        for key, block in zip(keys[:count], blocks, strict=False):
            self.stored.setdefault(key, block)
        assert count == self.leading(keys)

    @rule(which=attachments, namespace=namespaces, path=paths)
    def get(self, which, namespace, path):
        blocks, keys = self.pools[which].namespace(namespace), keys_of(namespace, path)
        hashes, out = [block_hash for _, block_hash in keys], [bytearray(SIZES[namespace]) for _ in keys]
        count = self.leading(keys)
        assert blocks.match(hashes) == blocks.get(hashes, out) == count
        assert out[:count] == [self.stored[key] for key in keys[:count]]

    @precondition(lambda self: self.stored and not self.viewed)
    @rule(which=attachments, data=st.data())
    def open_a_view(self, which, data):
        key = data.draw(st.sampled_from(sorted(self.stored)))
        self.viewed[key] = self.views.enter_context(self.pools[which].namespace(key[0]).view(key[1]))

    @precondition(lambda self: self.viewed)
    @rule()
    def close_the_view(self):
        self.views.close()
        self.viewed.clear()

    @precondition(lambda self: not self.viewed)
    @rule(which=attachments, capacity=st.sampled_from(CAPACITIES))
    def resize(self, which, capacity):
        fits = self.pools[which].used_bytes <= capacity
        self.pools[which].resize(capacity)
        assert not (self.forget_the_evicted() and fits)

    @precondition(lambda self: len(self.stored) > 10 and not self.viewed)
    @rule(which=attachments)
    def clear(self, which):
        assert self.pools[which].clear() == sum(slot_bytes(len(block)) for block in self.stored.values())
        self.stored.clear()

    @invariant()
    def is_sound(self):
        support.assert_sound(self.pools[0])
        names = support.store_of(self.pools[0]).directory.names()
        assert len(set(names) - {"table"}) - sum("slot" in name for name in names) == len(self.stored)
        assert all(bytes(data) == self.stored[key] for key, data in self.viewed.items())


def test_the_pool_agrees_with_a_dictionary():
    limits = settings(max_examples=15, stateful_step_count=40, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(PoolAgainstDictionary, settings=limits)
