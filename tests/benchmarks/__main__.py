"""Runs the benchmarks named, or all, each in its own process. Then draws build/bench/speed.png."""

import argparse
import subprocess
import sys

from tests.benchmarks.figures import Report, load_figures

BENCHMARKS = (
    "pool",
    "saves",
    "mooncake_store",
    "engine",
    "peers",
    "long_prompt",
    "fan_out",
    "waiting",
    "sglang",
    "routing",
    "eviction",
    "scheduler",
    "scale",
    "tiers",
    "tier_scale",
    "weights",
)


def run(name):
    return subprocess.call([sys.executable, "-m", f"tests.benchmarks.{name}"]) == 0


def run_repeatedly(name, num_runs):
    """Returns whether every run succeeded. The figures that stay on file are then the runs' medians."""
    runs = []
    for _ in range(num_runs):
        if not run(name):
            return False
        runs.append(load_figures(name))
    if num_runs > 1:
        Report(name).add_medians(runs)
    return True


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=" ".join(BENCHMARKS))
parser.add_argument("--runs", type=int, default=1, help="report the median of so many runs")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {', '.join(sorted(unknown))}. Choose from: {' '.join(BENCHMARKS)}")
failed = [name for name in options.names or BENCHMARKS if not run_repeatedly(name, options.runs)]
if not run("plot"):
    failed.append("plot")
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
