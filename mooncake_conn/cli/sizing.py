"""For `status` and `doctor`: what the pool would hit at other capacities, and what to do about that."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from ..errors import printable
from ..pool.eviction.hit_density import CAPACITY_RATIOS, OWN_SIZE, Sizing
from ..pool.slots.allocator import Slots
from ..settings import Settings, format_size
from .output import MAX_TEXT

MIN_REQUESTS = 100
NEAR = 0.02  # A smaller difference of hit rates may be an error of the estimate.
LEAST_GAIN = 0.05  # Less of the hit rate than this is not worth twice the memory.
OVERLOAD_GAIN = 0.15  # examples/alerts.yml has this too.

_NAMES = dict(zip(CAPACITY_RATIOS, ("A quarter of", "Half", "", "Twice", "Four times"), strict=True))


def read_sizing(slots: Slots, settings: Settings) -> dict[str, Any]:
    """Return a pool's recent hit rate, and its sizing. The rates are None while they are not known."""
    sizing = slots.policy.density.sizing()
    report = {
        "recent_requests": sizing.num_requests if sizing else 0,
        "recent_hit_rate": sizing.hit_rate if sizing else None,
        "sizing": [{"capacity_ratio": ratio, "hit_rate": None} for ratio in CAPACITY_RATIOS],
        "sizing_advice": f"The pool has seen too little traffic for sizing, which needs {MIN_REQUESTS} requests.",
        "overloaded": False,
    }
    if not sizing or sizing.num_requests < MIN_REQUESTS:
        return report
    points = zip(CAPACITY_RATIOS, sizing.hit_rates, strict=True)
    return report | {
        "sizing": [{"capacity_ratio": ratio, "hit_rate": rate} for ratio, rate in points],
        "sizing_advice": _recommend(sizing, slots.table.capacity, settings),
        "overloaded": sizing.best_hit_rate - sizing.hit_rate >= OVERLOAD_GAIN,
    }


def draw_sizing(pool: dict[str, Any]) -> Iterator[RenderableType]:
    yield ""
    points = pool["sizing"]
    if points[OWN_SIZE]["hit_rate"] is not None:
        sizes = [format_size(int(pool["capacity_bytes"] * point["capacity_ratio"])) for point in points]
        sizes[OWN_SIZE] += " (now)"
        rates = [f"{point['hit_rate']:.1%}".rjust(len(size)) for point, size in zip(points, sizes, strict=True)]
        yield "At a capacity of  " + "  ".join(sizes)
        yield "it would hit      " + "  ".join(rates)
    if pool["overloaded"]:
        yield "Overloaded: the prompts that return need more than the pool holds."
    yield printable(pool["sizing_advice"], MAX_TEXT)


def _recommend(sizing: Sizing, capacity: int, settings: Settings) -> str:
    """Name the least capacity that hits about as often as any would."""

    def resize(ratio: float) -> str:
        return settings.command(f"resize {format_size(int(capacity * ratio)).replace(' ', '')}")

    def enlarge(name: str, ratio: float, rate: float) -> str:
        change = f"from {sizing.hit_rate:.0%} to {rate:.0%}"
        return f"{name} the memory would raise the hit rate {change}. If the host has it, run {resize(ratio)}."

    rates = sizing.hit_rates
    if sizing.best_hit_rate < NEAR:
        return "Hardly any prompt would hit even with eight times the memory. `replay` can try larger sizes."
    if sizing.best_hit_rate - rates[-1] >= 2 * LEAST_GAIN:
        return enlarge("About eight times", 8, sizing.best_hit_rate)
    least = next(index for index, rate in enumerate(rates) if rate > rates[-1] - NEAR)
    ratio = CAPACITY_RATIOS[least]
    if least < OWN_SIZE:
        return f"{_NAMES[ratio]} the memory would hit about as often. To free the rest, run {resize(ratio)}."
    enough = next(index for index, rate in enumerate(rates) if rate > rates[-1] - LEAST_GAIN)
    for index in range(enough, OWN_SIZE, -1):
        if rates[index] - sizing.hit_rate >= LEAST_GAIN * (index - OWN_SIZE):
            return enlarge(_NAMES[CAPACITY_RATIOS[index]], CAPACITY_RATIOS[index], rates[index])
    return "Keep this capacity: more memory would gain little."
