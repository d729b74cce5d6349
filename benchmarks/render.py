"""Write the documentation's tables and chart from the results of a run."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import tables
from benchmarks.cases import CASES
from benchmarks.environments import ROOT, VARIABLES, Environments
from benchmarks.results import FULL_RUN, Results

PANELS = [
    ("drain", "rate", "Drain a backlog", "messages/s, more is better"),
    ("drain", "cpu_us", "CPU to drain it", "µs per message, less is better"),
    ("steady-100", "p50_ms", "Latency at 100 messages/s", "median ms, less is better"),
    ("publish", "rate", "Confirmed publish", "messages/s, more is better"),
]


def figures(results: Results) -> str:
    blocks = [
        ".. Written by `python -m benchmarks.render`.",
        tables.setting_list(results),
        ".. rubric:: Goals",
        tables.goals_table(results),
    ]
    for name, outcomes in results.cases.items():
        blocks += [f".. rubric:: {CASES[name].title} (``{name}``)", tables.case_table(outcomes)]
    return "\n\n".join(blocks) + "\n"


def draw(results: Results, path: Path) -> None:
    panels = []
    for case, name, title, unit in PANELS:
        entries = [entry for entry in CASES[case].entries if ":" not in entry]
        values = {entry: results.figure(case, entry, name) for entry in entries}
        bars = [(entry, value, tables.number(value)) for entry, value in values.items() if value]
        panels.append({"title": title, "unit": unit, "bars": bars})
    python = Environments(sys.executable).python("chart")
    command = [python, "-m", "benchmarks.chart", path.resolve()]
    subprocess.run(
        command, input=json.dumps(panels), text=True, env=VARIABLES, cwd=ROOT, check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.render", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FULL_RUN)
    parser.add_argument("--tables", type=Path, default=ROOT / "docs" / "performance-figures.inc")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "performance.svg")
    arguments = parser.parse_args()
    if not arguments.results.exists():
        parser.error(f"there is no {arguments.results}; run `python -m benchmarks` first")
    results = Results.load(arguments.results)
    arguments.tables.write_text(figures(results), encoding="utf-8")
    draw(results, arguments.chart)


if __name__ == "__main__":
    main()
