"""Draw panels of lines, from JSON on standard input, to the file named.

This runs in an environment of its own, the only one that has matplotlib.
"""

import json
import sys

from matplotlib import pyplot
from matplotlib.axes import Axes

COLOURS = {"simplensq": "#1f6fb2", "bare": "#b0b0b0", "pynsq": "#d1762c", "nsq-py": "#4c9a52"}
LABELS = {"bare": "bare socket"}


def draw_panel(axes: Axes, title: str, x: str, lines: dict[str, list[tuple[int, float]]]) -> None:
    for entry, points in lines.items():
        style = {"color": COLOURS[entry], "linewidth": 2.5 if entry == "simplensq" else 1.3}
        axes.loglog(*zip(*points, strict=True), "o-", label=LABELS.get(entry, entry), **style)
    rates = [rate for rate, _ in lines["simplensq"]]
    axes.set_xticks(rates, [f"{rate:,}" for rate in rates])
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.set_title(title, loc="left", weight="bold")
    axes.set_xlabel(x)
    axes.grid(color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    pyplot.rcParams["svg.hashsalt"] = "simplensq"  # The same figures give the same file.
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    for axes, panel in zip(panels, json.load(sys.stdin), strict=True):
        draw_panel(axes, **panel)
    panels[0].legend(frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
