"""A large pool under the default limits, and the cost of a request beside that in a pool a tenth as large."""

import resource
import statistics
import time

from mooncake_conn import Pool
from mooncake_conn.pool.segments import mapping
from tests.pool import support
from tests.pool.support import chain, get, put

DEFAULT_DESCRIPTORS, DEFAULT_MAPPINGS = 1024, 65_530
CHAIN_BLOCKS, SIZE = 100, 64


def fill(pool, num_chains):
    for name in range(num_chains):
        assert put(pool, chain(name, CHAIN_BLOCKS), SIZE) == CHAIN_BLOCKS, f"chain {name} was not stored"
        if (name + 1) % 500 == 0:
            print(f"  {(name + 1) * CHAIN_BLOCKS:,} blocks stored")
    num_read = sum(get(pool, chain(name, CHAIN_BLOCKS), SIZE) for name in range(num_chains))
    assert num_read == num_chains * CHAIN_BLOCKS, f"only {num_read} blocks were read back"


def seconds_for_requests(pool, names):
    start = time.process_time()
    for name in names:
        hashes = chain(f"new {name}", CHAIN_BLOCKS)
        assert put(pool, hashes, SIZE) == get(pool, hashes, SIZE) == CHAIN_BLOCKS
    return time.process_time() - start


def run(folder, num_blocks):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, DEFAULT_DESCRIPTORS), hard))
    mapping.MAX_KEPT_MAPPINGS = min(mapping.MAX_KEPT_MAPPINGS, DEFAULT_MAPPINGS // 3)  # On a host that allows more.
    print(f"scale: {num_blocks:,} blocks, with at most {DEFAULT_DESCRIPTORS:,} descriptors")

    def open_for(count):
        return Pool(f"scale-{count}", support.room_for(count, SIZE, 1 << count.bit_length()), directory=folder)

    with open_for(num_blocks) as large, open_for(num_blocks // 10) as small:
        fill(large, num_blocks // CHAIN_BLOCKS)
        num_mappings = len(support.mapped_files(""))
        assert num_mappings < DEFAULT_MAPPINGS, f"{num_mappings} mappings"
        print(f"  all read back, with {support.num_descriptors()} descriptors and {num_mappings:,} mappings open")
        fill(small, num_blocks // 10 // CHAIN_BLOCKS)
        # Rounds alternate, so that a busy machine slows both alike.
        rounds = [range(start, start + 20) for start in range(0, 140, 20)]
        ratio = statistics.median(
            seconds_for_requests(large, each) / seconds_for_requests(small, each) for each in rounds
        )
        print(
            f"  an evicting put and a get take {ratio:.2f} times the CPU time that they take in a tenth of the blocks"
        )
        support.assert_sound(large)
        print("  audit clean")
