"""Results as reStructuredText simple tables, which read as well on a terminal."""

from collections.abc import Sequence

from benchmarks.cases import EVERYONE
from benchmarks.goals import GOALS
from benchmarks.results import Outcome, Results

COLUMNS = {
    "rate": "msg/s",
    "process_ms": "ms",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "core_percent": "% of a core",
    "slowdown": "Time / ideal",
    "threads": "Threads",
    "cpu_us": "CPU µs/msg",
    "nsqd_us": "nsqd µs/msg",
    "link_share": "Share of the link",
    "peak_mib": "Peak MiB",
    "count": "Messages",
}


def number(value: float) -> str:
    """Format to three significant digits, without an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.7f}".rstrip("0").rstrip(".")


def case_table(outcomes: dict[str, Outcome]) -> str:
    able = {entry: outcome.medians for entry, outcome in outcomes.items() if not outcome.unable}
    names = [name for name in COLUMNS if any(name in medians for medians in able.values())]
    rows = [
        [entry, *(number(medians[name]) if name in medians else "" for name in names)]
        for entry, medians in able.items()
    ]
    table = _table(["Client", *(COLUMNS[name] for name in names)], rows) if rows else ""
    notes = "\n".join(
        f"- {entry} is unable: ``{outcome.unable}``"
        for entry, outcome in outcomes.items()
        if outcome.unable
    )
    return f"{table}\n\n{notes}".strip()


def headline_table(results: Results, rows: Sequence[tuple[str, str, str]]) -> str:
    """Each row is a title, a case and the name of a figure."""

    def cells(case: str, name: str) -> list[str]:
        values = (results.figure(case, entry, name) for entry in EVERYONE)
        return [number(value) if value else "" for value in values]

    return _table(["Work", *EVERYONE], [[title, *cells(case, name)] for title, case, name in rows])


def goals_table(results: Results, *, measured_only: bool = False) -> str:
    rows = []
    for goal in GOALS:
        value = goal.reading(results)
        if value is not None or not measured_only:
            measured = "" if value is None else number(value)
            rows.append([goal.title, f"{goal.bound} {goal.limit}", measured, goal.verdict(value)])
    return _table(["Goal", "Target", "Measured", "Verdict"], rows) if rows else ""


def setting_list(results: Results) -> str:
    return "\n".join(f":{name}: {value}" for name, value in results.setting.items())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "  ".join(map(str.ljust, cells, widths)).rstrip()

    rule = line(["=" * width for width in widths])
    return "\n".join([rule, line(header), rule, *map(line, rows), rule])
