"""Write the manual's tables and chart, and the table of goals, from the results of a run."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import tables
from benchmarks.cases import CASES, STEADY_RATES
from benchmarks.environments import ROOT, VARIABLES, Environments
from benchmarks.results import FULL_RUN, Results

NOTICE = ".. Written by `python -m benchmarks.render`."
PANELS = {"cpu_us": "CPU for each message (µs)", "p50_ms": "Median latency (ms)"}
STEADY_PATHS = ("20", "80", "320", "600")
HEADLINES = [
    ("Drain a backlog, messages a second", "drain", "rate"),
    ("Drain a backlog, µs of CPU for each", "drain", "cpu_us"),
    ("Drain at a round trip of 80 ms, messages a second", "path-80", "rate"),
    ("Drain beside 4 busy threads, messages a second", "busy", "rate"),
    ("Drain with max_in_flight=1, messages a second", "one-in-flight", "rate"),
    ("Steady 100/s, median latency in ms", "steady-100", "p50_ms"),
    ("Steady 100/s, µs of CPU for each", "steady-100", "cpu_us"),
    ("Steady 3,000/s, median latency in ms", "steady-3000", "p50_ms"),
    ("Steady 3,000/s, µs of CPU for each", "steady-3000", "cpu_us"),
    ("Confirmed publishes a second", "publish", "rate"),
    ("A process that publishes once, ms", "once", "process_ms"),
]


def figures(results: Results) -> str:
    lookupd = tables.number(results.figure("once", "simplensq:lookupd", "process_ms") or 0)
    blocks = [
        NOTICE,
        tables.headline_table(results, HEADLINES),
        f"The last row is for a direct nsqd. Through nsqlookupd, simplensq takes {lookupd} ms.",
        tables.setting_list(results),
    ]
    return "\n\n".join(blocks) + "\n"


def draw(results: Results, path: Path) -> None:
    def line(entry: str, name: str) -> list[tuple[int, float]]:
        points = ((rate, results.figure(f"steady-{rate}", entry, name)) for rate in STEADY_RATES)
        return [(rate, value) for rate, value in points if value]

    def by_path(entry: str) -> list[tuple[int, float]]:
        points = (
            (int(name), results.figure(f"path-{name}", entry, "rate")) for name in STEADY_PATHS
        )
        return [(milliseconds, value) for milliseconds, value in points if value]

    entries = CASES[f"steady-{STEADY_RATES[0]}"].entries
    panels = [
        {
            "title": title,
            "x": "Messages a second",
            "lines": {each: line(each, name) for each in entries},
        }
        for name, title in PANELS.items()
    ]
    lines = {entry: by_path(entry) for entry in CASES[f"path-{STEADY_PATHS[0]}"].entries}
    panels.append({"title": "Backlog (messages a second)", "x": "Round trip (ms)", "lines": lines})
    python = Environments(sys.executable).python("chart")
    command = [python, "-m", "benchmarks.chart", path.resolve()]
    subprocess.run(
        command, input=json.dumps(panels), text=True, env=VARIABLES, cwd=ROOT, check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.render", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FULL_RUN)
    parser.add_argument("--tables", type=Path, default=ROOT / "docs" / "performance-figures.inc")
    parser.add_argument("--goals", type=Path, default=ROOT / "benchmarks" / "goals.rst")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "performance.svg")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        parser.error(f"there is no {arguments.results}; run `python -m benchmarks` first")
    results = Results.load(arguments.results)
    arguments.tables.write_text(figures(results), encoding="utf-8")
    arguments.goals.write_text(f"{NOTICE}\n\n{tables.goals_table(results)}\n", encoding="utf-8")
    draw(results, arguments.chart)


if __name__ == "__main__":
    main()
