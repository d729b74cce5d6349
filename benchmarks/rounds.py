"""Interleaved rounds of one case, so that the machine's moods fall on every contender alike."""

from collections.abc import Sequence
from statistics import median

from benchmarks import servers
from benchmarks.cases import Case, library_of
from benchmarks.environments import Environments
from benchmarks.errors import Unable
from benchmarks.results import Outcome
from benchmarks.trials import Figures, Trial


def measure(
    case: Case, entries: Sequence[str], rounds: int, environments: Environments
) -> dict[str, Outcome]:
    """Return each entry's medians, or the reason why one of its runs failed."""
    runs: dict[str, list[Figures]] = {entry: [] for entry in entries}
    failures: dict[str, str] = {}
    with servers.start(case) as nodes:
        counts = dict.fromkeys(entries, case.count)
        warm_ups = 0 if case.seconds is None else 1
        for number in range(warm_ups + min(rounds, case.most_rounds)):
            turn = number % len(entries)
            for entry in [*entries[turn:], *entries[:turn]]:
                if entry in failures:
                    continue
                try:
                    python = environments.python(library_of(entry))
                    figures = Trial(case, entry, python, nodes, counts[entry]).run()
                except Unable as reason:
                    failures[entry] = str(reason)
                    continue
                counts[entry] = case.count_for(figures.get("rate", 0))
                if number >= warm_ups:
                    runs[entry].append(figures)
    return {
        entry: Outcome(unable=failures[entry]) if entry in failures else _medians(runs[entry])
        for entry in entries
    }


def _medians(runs: list[Figures]) -> Outcome:
    return Outcome({name: median(run[name] for run in runs) for name in runs[0]}, runs)
