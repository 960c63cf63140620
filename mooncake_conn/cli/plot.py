"""The picture of a replay."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from ..settings import format_size


def draw(report: dict[str, Any], path: Path) -> None:
    points = report["capacities"]
    best = report["best_hit_rate"]
    unit = "bytes" if points[0]["bytes"] else "tokens"
    sizes = [point[unit] for point in points]
    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.axhline(best, color="black", linestyle=":", linewidth=1, label=f"Unlimited memory ({best:.1%})")
    axes.plot(sizes, [point["hit_rate"] for point in points], "o-", label="mooncake-conn", zorder=3)
    axes.plot(
        sizes,
        [point["lru_hit_rate"] for point in points],
        "s--",
        color="gray",
        markersize=4,
        label="Plain LRU",
    )
    axes.plot(sizes, [point["optimal_hit_rate"] for point in points], "^:", color="green", label="Best possible")
    axes.set(xscale="log", ylim=(0, best * 1.1 or 1), ylabel="Hit rate (share of blocks)")
    axes.set(
        title=f"Hit rate against capacity, {report['requests']:,} requests",
        xlabel=f"Pool capacity ({unit})",
    )
    label = format_size if unit == "bytes" else EngFormatter(places=1).format_data
    axes.set_xticks(sizes, map(label, sizes), rotation=30, horizontalalignment="right", rotation_mode="anchor")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0 if best > 0.1 else None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)
