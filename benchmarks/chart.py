"""Draw four panels of bars, given as JSON on standard input, to the file named.

This runs in an environment of its own, the only one that has matplotlib.
"""

import json
import sys

from matplotlib import pyplot
from matplotlib.axes import Axes

COLOURS = {"simplensq": "#1f6fb2", "bare": "#d9d9d9"}
PEER_COLOUR = "#8c959f"
LABELS = {"bare": "bare socket"}


def draw_panel(axes: Axes, title: str, unit: str, bars: list[tuple[str, float, str]]) -> None:
    for row, (entry, value, text) in enumerate(bars):
        bar = axes.barh(row, value, height=0.7, color=COLOURS.get(entry, PEER_COLOUR))
        axes.bar_label(bar, [text], padding=4, weight="bold" if entry == "simplensq" else "normal")
    axes.set_yticks(range(len(bars)), [LABELS.get(entry, entry) for entry, _, _ in bars])
    axes.set_title(title, loc="left", weight="bold", pad=20)
    axes.text(0, 1.03, unit, transform=axes.transAxes, color="#57606a")
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.margins(x=0.2)
    axes.invert_yaxis()


def main() -> None:
    pyplot.rcParams["svg.hashsalt"] = "simplensq"  # The same figures give the same file.
    figure, grid = pyplot.subplots(2, 2, figsize=(9, 5.6), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08, w_pad=0.1, h_pad=0.1)
    for axes, panel in zip(grid.flat, json.load(sys.stdin), strict=True):
        draw_panel(axes, **panel)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
