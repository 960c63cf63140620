"""Kills and stops processes that share a pool, fills a large pool, and soaks two servers. Exits with 1 on a fault."""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import chaos, engines, scale


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--signals", type=int, default=10_000, help="least kills and stops (default: %(default)s)")
    parser.add_argument("--reads", type=int, default=1_000_000, help="least verified reads (default: %(default)s)")
    parser.add_argument("--blocks", type=int, default=200_000, help="in the large pool, or 0 (default: %(default)s)")
    parser.add_argument("--requests", type=int, default=2000, help="to the servers, or 0 (default: %(default)s)")
    parser.add_argument("--minutes", type=int, default=60, help="fail after this long (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if (options.blocks and options.blocks < 1000) or options.minutes < 1:
        parser.error("use at least 1000 blocks and 1 minute")

    # Exiting unwinds the `with` blocks, which end the children and delete the files.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"FAILED: not finished in {options.minutes} minutes"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("FAILED: terminated"))
    signal.alarm(60 * options.minutes)
    sys.stdout.reconfigure(line_buffering=True)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="mooncake-conn-stress-", dir="/dev/shm") as folder:
        if options.signals or options.reads:
            chaos.run(Path(folder), options.signals, options.reads, options.seed)
        if options.blocks:
            scale.run(Path(folder), options.blocks)
        if options.requests:
            engines.run(Path(folder), options.requests, options.seed)
    print(f"PASSED in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
