"""The hit rate of a real pool, against LRU with as many blocks. TRACE=FILE adds a trace in Mooncake's format."""

import hashlib
import heapq
import json
import os
from pathlib import Path

import numpy as np

from mooncake_conn import Pool
from mooncake_conn.cli.simulation import lru_hits
from tests.benchmarks.figures import Report, scratch_pool
from tests.pool.support import room_for

NUM_REQUESTS = 4000
AFTER = ", after popular documents"


def span(owner, count):
    return [owner * 1000 + index for index in range(count)]


def chats(rng):
    """Half of the chats end after each turn, and people take a while to answer."""
    turns = []
    for chat in range(NUM_REQUESTS // 2):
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


def read_trace(path):
    requests = map(json.loads, Path(path).read_text().splitlines())
    return [request["hash_ids"][: request["input_length"] // 512] for request in requests]


def replay(requests, num_blocks):
    """Returns each request's hit, and how many blocks the pool came to hold."""
    with scratch_pool() as name, Pool(name, room_for(num_blocks, 8, 1 << num_blocks.bit_length())) as pool:
        space, hits = pool.namespace("replay"), []
        for ids in requests:
            payloads = [each.to_bytes(8) for each in ids]
            hashes, out = [hashlib.sha256(each).digest() for each in payloads], [bytearray(8) for _ in ids]
            count = space.get(hashes, out)
            assert out[:count] == payloads[:count]
            hits.append(count)
            space.put(hashes, payloads)
        return hits, int(pool._store.attach().table.rows.blocks().sum())


def main():
    report, rng = Report("eviction"), np.random.default_rng(0)
    workloads = {
        "chats": chats(rng),
        "popular documents": documents(rng),
        "popular documents that change": documents(rng, num_eras=8),
        "short-lived agents": short_agents(rng),
    }
    # The popular documents build up a bonus, and then another workload takes over. Only its hits count.
    for name in ("chats", "short-lived agents"):
        later = [[block + 2**60 for block in blocks] for blocks in workloads[name]]
        workloads[f"{name}{AFTER}"] = workloads["popular documents"] + later
    sizes = dict.fromkeys(workloads, (500, 1500, 5000))
    if trace := os.environ.get("TRACE"):
        workloads["trace"], sizes["trace"] = read_trace(trace), (1000, 2000, 3000, 10_000, 30_000, 100_000)
    else:
        report.skip("trace", "set TRACE to a file in Mooncake's format")
    for name, requests in workloads.items():
        start = NUM_REQUESTS if name.endswith(AFTER) else 0
        total = sum(map(len, requests[start:]))
        for size in sizes[name]:
            hits, num_blocks = replay(requests, size)
            ours = sum(hits[start:])
            chains = list(map(np.array, requests))
            lru = lru_hits(chains, num_blocks) - lru_hits(chains[:start], num_blocks)
            is_headline = (name, size) == ("trace", 3000) and Path(trace).name.startswith("conversation")
            target = ">= 1.7" if is_headline else ">= 0.98"
            detail = f"{ours / total:.1%} against {lru / total:.1%}"
            report.add(f"hits, to LRU's: {name}, {num_blocks:,} blocks", [ours / lru], target, detail=detail)


if __name__ == "__main__":
    main()
