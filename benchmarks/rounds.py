"""Interleaved rounds of one case, so that changes in load affect every contender alike."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

from benchmarks import servers
from benchmarks.cases import Case, library_of
from benchmarks.environments import BESIDE, ROOT, Environments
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
        counts: dict[str, int] = {}
        for number in range(min(rounds, case.most_rounds)):
            turn = number % len(entries)
            for entry in [*entries[turn:], *entries[:turn]]:
                if entry in failures:
                    continue
                try:
                    root = environments.beside if entry.startswith(BESIDE) else ROOT
                    name = entry.replace(BESIDE, "simplensq")
                    python = environments.python(library_of(entry))
                    trial = partial(Trial, case, name, python, root, nodes)
                    figures = trial(counts.get(entry) or _first_count(case, trial)).run()
                except Unable as reason:
                    failures[entry] = str(reason)
                else:
                    runs[entry].append(figures)
                    counts[entry] = case.count_for(figures.get("rate", 0))
    return {
        entry: Outcome(unable=failures[entry]) if entry in failures else _medians(runs[entry])
        for entry in entries
    }


def _first_count(case: Case, trial: Callable[[int], Trial]) -> int:
    """Warm up, with runs that grow until one is long enough to size the real ones by."""
    count = case.count
    while case.seconds is not None:
        wanted = case.count_for(trial(count).run()["rate"])
        if wanted <= 8 * count:
            return wanted
        count *= 6
    return count


def _medians(runs: list[Figures]) -> Outcome:
    return Outcome({name: median(run[name] for run in runs) for name in runs[0]}, runs)
