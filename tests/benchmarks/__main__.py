"""Runs the benchmarks named, or all, each in its own process. Then draws build/bench/speed.png."""

import subprocess
import sys

BENCHMARKS = (
    "pool",
    "mooncake_store",
    "engine",
    "peers",
    "fan_out",
    "sglang",
    "chat",
    "eviction",
    "scheduler",
    "scale",
    "tiers",
    "tier_scale",
    "weights",
)

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {', '.join(sorted(unknown))}. Choose from: {' '.join(BENCHMARKS)}")
failed = [name for name in (*names, "plot") if subprocess.call([sys.executable, "-m", f"tests.benchmarks.{name}"])]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
