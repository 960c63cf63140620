"""Draws build/bench/speed.png from the figures of the last runs."""

import statistics

from matplotlib.figure import Figure

from tests.benchmarks.figures import RESULTS, load_figures

# A title, the benchmark, and each bar's label with its figure. Every figure is our speed over the other side's.
PANELS = [
    (
        "Checked blocks in 32 pieces, against one thread of numpy copying them",
        "pool",
        {
            f"{call}, {size}": f"{call}, {size}"
            for call in ("get", "put into a full pool")
            for size in ("64 KiB", "352 KiB", "2 MiB")
        },
    ),
    (
        "2 MiB blocks, against Mooncake Store",
        "mooncake_store",
        {
            "get, against TCP": "get: ours / Mooncake Store over TCP",
            "put, against TCP": "put: ours / Mooncake Store over TCP",
            "get, against same-host mode": "get: ours / Mooncake Store's same-host mode",
        },
    ),
    (
        "First token of a 16,384-token hit on vLLM, against other connectors",
        "long_prompt",
        {
            peer: f"off a boundary: {peer} / ours"
            for peer in ("MooncakeStoreConnector", "LMCacheMPConnector", "fs offloading tier")
        },
    ),
]


def draw(axes, title, bars):
    medians = [statistics.median(samples) for samples in bars.values()]
    lows, highs = ([pick(samples) for samples in bars.values()] for pick in (min, max))
    axes.barh(list(bars), medians, color=["#2b6cb0" if each >= 1 else "#a0aec0" for each in medians])
    axes.hlines(range(len(bars)), lows, highs, color="black", linewidth=1)
    for row, (median, high) in enumerate(zip(medians, highs, strict=True)):
        axes.annotate(f"{median:.2f}x", (high, row), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlim(0, max(*highs, 1) * 1.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main():
    panels = []
    for title, benchmark, names in PANELS:
        figures = load_figures(benchmark)
        if bars := {label: figures[name]["samples"] for label, name in names.items() if name in figures}:
            panels.append((title, bars))
    if panels:
        heights = [len(bars) for _, bars in panels]
        figure = Figure((9, 0.8 * len(panels) + 0.3 * sum(heights)), layout="constrained")
        for (axes,), panel in zip(
            figure.subplots(len(panels), squeeze=False, height_ratios=heights), panels, strict=True
        ):
            draw(axes, *panel)
        axes.set_xlabel("Our speed over the other side's: median and range. Above 1, we are faster.")
        figure.savefig(RESULTS / "speed.png", dpi=110)
        print(f"\nThe plot is in {RESULTS / 'speed.png'}")


if __name__ == "__main__":
    main()
