"""For `status`: what the pool would hit at other capacities, and what to do about that."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from ..errors import printable
from ..pool.eviction.shadow_caches import CAPACITY_RATIOS, OWN_SIZE
from ..pool.eviction.shadow_file import shadows_bytes
from ..pool.slots.allocator import Slots
from ..settings import Settings, format_size
from .output import MAX_TEXT, counted

MIN_REQUESTS = 50
LEAST_GAIN = 0.02  # Less of the hit rate than this is not worth memory, and may be the sample's luck.
_NAMES = dict(zip(CAPACITY_RATIOS, ("A quarter of", "Half", "", "Twice", "Four times"), strict=True))


def read_sizing(slots: Slots, settings: Settings) -> dict[str, Any]:
    """Return a pool's fields `sizing` and `sizing_advice`. The hit rates are None while they are not known."""
    capacity = slots.table.capacity
    caches = slots.shadows.read()
    rates: Sequence[float | None] = [None] * len(CAPACITY_RATIOS)
    if not shadows_bytes(capacity):
        advice = "The pool is too small to measure what more memory would hit."
    elif caches is None:
        advice = "The pool's shadow caches cannot be read now, so there is no sizing."
    elif caches.num_requests < MIN_REQUESTS:
        advice = "The pool has seen too little traffic for sizing, which needs about 100 requests."
    elif not caches.has_filled:
        rates = caches.hit_rates()
        # The pool itself may be full, of blocks from before the caches started.
        seen = counted(caches.num_requests, "request")
        advice = f"Keep this capacity for now: the last {seen} all fit in it, so more would not have helped."
    else:
        rates = caches.hit_rates()
        advice = _recommend(caches.hit_rates(), capacity, settings)
    sizing = [{"capacity_ratio": ratio, "hit_rate": rate} for ratio, rate in zip(CAPACITY_RATIOS, rates, strict=True)]
    return {"sizing": sizing, "sizing_advice": advice}


def draw_sizing(pool: dict[str, Any]) -> Iterator[RenderableType]:
    yield ""
    points = pool["sizing"]
    if points[OWN_SIZE]["hit_rate"] is not None:
        sizes = [format_size(int(pool["capacity_bytes"] * point["capacity_ratio"])) for point in points]
        sizes[OWN_SIZE] += " (now)"
        rates = [f"{point['hit_rate']:.0%}".rjust(len(size)) for point, size in zip(points, sizes, strict=True)]
        yield "At a capacity of  " + "  ".join(sizes)
        yield "it would hit      " + "  ".join(rates)
    yield printable(pool["sizing_advice"], MAX_TEXT)


def _recommend(rates: list[float], capacity: int, settings: Settings) -> str:
    """Name the least capacity that hits about as often as the largest."""
    if max(rates) < LEAST_GAIN:
        return "Hardly any prompt would hit even with four times the memory, so do not add any."
    best = next(index for index, rate in enumerate(rates) if rate > max(rates) - LEAST_GAIN)
    if best == OWN_SIZE or (best > OWN_SIZE and rates[best] < rates[OWN_SIZE] + LEAST_GAIN):
        return "Keep this capacity: more memory would gain little."
    ratio = CAPACITY_RATIOS[best]
    resize = settings.command(f"resize {format_size(int(capacity * ratio)).replace(' ', '')}")
    if best < OWN_SIZE:
        return f"{_NAMES[ratio]} the memory would hit about as often. To free the rest, run {resize}."
    change = f"from {rates[OWN_SIZE]:.0%} to {rates[best]:.0%}"
    return f"{_NAMES[ratio]} the memory would raise the hit rate {change}. If the host has it, run {resize}."
