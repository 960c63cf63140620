"""How every benchmark measures: the sides take turns in one run, and a figure is a ratio with its spread."""

import json
import operator
import os
import secrets
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import delete_pool

RESULTS = Path(__file__).resolve().parents[2] / "build" / "bench"
_COMPARISONS = {">=": operator.ge, "<=": operator.le}


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(sides, repeats):
    """Calls each side, which returns what it measured, in a rotating order. Returns the samples by name."""
    names = list(sides)
    samples = {name: [] for name in names}
    for repeat in range(repeats):
        for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
            samples[name].append(sides[name]())
    return samples


def ratios(numerators, denominators):
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def in_ms(ours, theirs):
    return f"{statistics.median(ours) * 1000:.2f} ms against {statistics.median(theirs) * 1000:.2f}"


def load_figures(benchmark):
    """The figures of a benchmark's last run, by name."""
    file = RESULTS / f"{benchmark}.json"
    return json.loads(file.read_text()) if file.exists() else {}


class Report:
    """Prints figures as they come, and keeps them in build/bench/NAME.json for the plot."""

    def __init__(self, name):
        self._file, self._figures = RESULTS / f"{name}.json", {}
        print(f"\n== {name} (load average {os.getloadavg()[0]:.1f}; median, and range of the repeats)", flush=True)

    def add(self, name, samples, target=None, unit="x", detail=""):
        """`target` is like ">= 0.65"."""
        median, verdict = statistics.median(samples), ""
        if target:
            sign, bound = target.split()
            verdict = f"{'meets' if _COMPARISONS[sign](median, float(bound)) else 'MISSES'} {target}"
        spread = f"({min(samples):.3g} to {max(samples):.3g}, n={len(samples)})"
        print(f"{name:<62} {median:>7.3g} {unit:<4} {spread:<27} {verdict:<16} {detail}".rstrip(), flush=True)
        self._figures[name] = {"samples": samples, "unit": unit, "target": target, "detail": detail}
        RESULTS.mkdir(parents=True, exist_ok=True)
        self._file.write_text(json.dumps(self._figures, indent=1))

    def add_medians(self, runs):
        """Reports each figure again, with one sample for each run: its median. The detail is the middle run's."""
        for name in runs[0]:
            figures = [run[name] for run in runs if name in run]
            figures.sort(key=lambda figure: statistics.median(figure["samples"]))
            middle = figures[len(figures) // 2]
            medians = [statistics.median(figure["samples"]) for figure in figures]
            self.add(name, medians, middle["target"], middle["unit"], middle["detail"])

    def skip(self, name, reason):
        print(f"{name:<62} skipped: {reason}", flush=True)


@contextmanager
def scratch_pool():
    """The name of a new pool, whose files are removed afterwards."""
    name = f"bench-{secrets.token_hex(6)}"
    try:
        yield name
    finally:
        delete_pool(name)
