"""The pool's hits, against LRU's with as many blocks. TRACE=FILE adds a trace that `replay` can read."""

import hashlib
import heapq
import os
import tempfile
from pathlib import Path

import numpy as np

from mooncake_conn import Pool
from mooncake_conn.cli.simulation import SimulatedPool, lru_hits, pool_hits
from mooncake_conn.cli.traces import read_trace
from mooncake_conn.pool.segments.stamp import tenant_of
from tests.benchmarks.figures import Report, scratch_pool
from tests.pool.support import room_for

NUM_REQUESTS = 4000
SIZES = (500, 1500, 5000)


def span(owner, count):
    return [owner * 1000 + index for index in range(count)]


def chats(rng, num_requests=NUM_REQUESTS):
    """Half of the chats end after each turn, and people take a while to answer."""
    turns = []
    for chat in range(num_requests // 2):
        time, length = chat + rng.random(), 0
        for _ in range(rng.geometric(0.5)):
            length += rng.integers(2, 12)
            heapq.heappush(turns, (time, [0, *span(chat + 1, length)]))
            time += rng.exponential(150)
    return [blocks for _, blocks in sorted(turns)]


def documents(rng, num_eras=1):
    """Questions on 1,000 documents of Zipf popularity. In each era other documents are the popular ones."""
    weights = 1 / np.arange(1, 1001) ** 0.9
    ranks = rng.choice(1000, NUM_REQUESTS, p=weights / weights.sum())
    chosen = ranks + 1000 * (np.arange(NUM_REQUESTS) * num_eras // NUM_REQUESTS)
    return [span(each, 5 + each % 20) + span(10**6 + index, 1) for index, each in enumerate(chosen.tolist())]


def short_agents(rng):
    """Each agent takes ten quick steps and never returns, so frequency says nothing of the future."""
    steps = [
        (agent + step * 8 * rng.uniform(0.9, 1.1), span(agent, 6 + 2 * step))
        for agent in range(400)
        for step in range(10)
    ]
    return [blocks for _, blocks in sorted(steps)]


def sessions_in_turn():
    """Fifty sessions of 20 blocks come back in a fixed order, and need twice the smallest pool."""
    return [span(1 + number % 50, 20) for number in range(NUM_REQUESTS // 2)]


def keys_of(requests):
    """Each request's ids as keys, which are mixed because the table's buckets follow their low bits."""
    chains = []
    for ids in filter(None, requests):
        keys = np.array(ids, np.uint64) + np.uint64(12345)
        for factor in (0x9FB21C651E98DF25, 0xD6E8FEB86659FD93):
            keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(factor)
        chains.append(keys ^ (keys >> np.uint64(32)))
    return chains


def real_pool(chains, num_blocks):
    """Returns the hits of a pool with real segments, and how many blocks it came to hold."""
    with scratch_pool() as name, Pool(name, room_for(num_blocks, 8, 1 << num_blocks.bit_length())) as pool:
        space, num_hits = pool.namespace("replay"), 0
        for keys in chains:
            payloads = [each.to_bytes(8) for each in keys.tolist()]
            hashes, out = [hashlib.sha256(each).digest() for each in payloads], [bytearray(8) for _ in keys]
            count = space.get(hashes, out)
            assert out[:count] == payloads[:count]
            num_hits += count
            space.put(hashes, payloads)
        return num_hits, int(pool._store.attach().table.rows.blocks().sum())


def compare(report, name, chains, size, *, earlier=(), target=">= 0.98"):
    """The hits of the `earlier` requests do not count."""
    ours, lru = (hits([*earlier, *chains], size) - hits(earlier, size) for hits in (pool_hits, lru_hits))
    total = sum(map(len, chains))
    detail = f"{ours / total:.1%} against {lru / total:.1%}"
    report.add(f"hits, to LRU's: {name}, {size:,} blocks", [ours / lru], target, detail=detail)


def hits_by_request(requests, size):
    """`requests` pairs each chain with its salt."""
    with tempfile.TemporaryDirectory() as folder:
        pool = SimulatedPool(folder, size)
        return [pool.serve(keys, tenant_of(salt)) for keys, salt in requests]


def compare_salts(report, name, chains, size):
    """A session is known by its first block, so a salt for each changes no hash."""
    salts = [str(keys[0]) for keys in chains]
    ours = sum(hits_by_request(zip(chains, salts, strict=True), size))
    name = f"hits with {len(set(salts)):,} salts, to none: {name}, {size:,} blocks"
    report.add(name, [ours / pool_hits(chains, size)], ">= 0.98")


def compare_floods(report, rng):
    """Half as much as the pool holds comes between any two of a quiet tenant's requests."""
    quiet = keys_of(short_agents(rng)[:200])
    size = 4 * len(set(np.concatenate(quiet).tolist()))
    alone = sum(hits_by_request([(keys, "quiet") for keys in quiet], size))
    for name, salt_of in {"one salt": lambda _: "loud", "a new salt each": str}.items():
        requests = []
        for number, keys in enumerate(quiet):
            one_offs = range(10**6 + 10 * number, 10**6 + 10 * number + 10 * (number >= 50))
            requests += [(keys, "quiet"), *((*keys_of([span(n, size // 20)]), salt_of(n)) for n in one_offs)]
        report.add(
            f"a quiet tenant's hits in a flood, to alone: {name}",
            [sum(hits_by_request(requests, size)) / alone],
            ">= 0.95",
        )


def main():
    report, rng = Report("eviction"), np.random.default_rng(0)
    workloads = {
        "chats": keys_of(chats(rng)),
        "popular documents": keys_of(documents(rng)),
        "popular documents that change": keys_of(documents(rng, num_eras=8)),
        "short-lived agents": keys_of(short_agents(rng)),
    }
    for name, chains in workloads.items():
        for size in SIZES:
            compare(report, name, chains, size)
    popular = workloads["popular documents"]
    in_turn = keys_of(sessions_in_turn())
    # The pool has learnt one workload, and then another takes over.
    for name in ("chats", "short-lived agents"):
        later = [keys ^ np.uint64(0x5555) for keys in workloads[name]]
        for size in SIZES:
            compare(report, f"{name} after documents", later, size, earlier=popular)
        compare(report, f"{name} after sessions in turn", later, SIZES[0], earlier=in_turn)
    num_hits, num_blocks = real_pool(popular, SIZES[0])
    report.add("hits of a real pool, to replay's: popular documents", [num_hits / pool_hits(popular, num_blocks)])
    num_hits, num_blocks = real_pool(in_turn, SIZES[0])
    hit_rate = 100 * num_hits / sum(map(len, in_turn))
    detail = f"{num_blocks} blocks, with which LRU has {lru_hits(in_turn, num_blocks)} hits"
    report.add("hit rate of a real pool: sessions in turn", [hit_rate], ">= 35", "%", detail)
    compare_floods(report, rng)
    compare_salts(report, "chats", keys_of(each[1:] for each in chats(rng, 200_000)), 1500)
    compare_salts(report, "short-lived agents", workloads["short-lived agents"], 500)

    trace = os.environ.get("TRACE")
    if not trace:
        report.skip("trace", "set TRACE to a file that `replay` can read")
        return
    chains = list(filter(len, read_trace(trace, None).requests))
    for size in (1000, 2000, 3000, 10_000, 30_000):
        is_headline = size == 3000 and Path(trace).name.startswith("conversation")
        compare(report, "trace", chains, size, target=">= 1.8" if is_headline else ">= 0.98")


if __name__ == "__main__":
    main()
