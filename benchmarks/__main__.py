"""Measure simplensq, its peers and a bare socket on a real nsqd, and judge the goals."""

import argparse
import shutil
import signal
import sys
import time
from pathlib import Path

from benchmarks import rounds, tables
from benchmarks.cases import CASES, library_of
from benchmarks.environments import BESIDE, Environments
from benchmarks.results import FULL_RUN, PARTIAL_RUN, Results, describe_setting


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all of them")
    add("--list", action="store_true", help="show the cases and their contenders")
    add(
        "--only",
        type=lambda names: set(names.split(",")),
        default=set(),
        metavar="A,B",
        help="contenders to run, such as simplensq,bare or simplensq:pipeline",
    )
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--python", default=sys.executable, help="the interpreter for every contender")
    add("--beside", type=Path, metavar="CHECKOUT", help="also run the simplensq in this folder")
    add("--json", type=Path, help="default: build/benchmarks/results.json, or partial.json")
    arguments = parser.parse_args()

    entries = {entry for case in CASES.values() for entry in case.entries}
    if unknown := (set(arguments.cases) - CASES.keys()) | (arguments.only - entries):
        parser.error(f"unknown: {', '.join(sorted(unknown))} (see --list)")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for program in () if arguments.list else ("nsqd", arguments.python):
        if not shutil.which(program):
            parser.error(f"cannot find {program}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.list:
        for case in CASES.values():
            print(f"{case.name:18}{case.title}\n{'':22}{' '.join(case.entries)}")
        return

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, to end the children.
    only, partial = arguments.only, bool(arguments.cases or arguments.only)
    environments = Environments(arguments.python, arguments.beside)
    results = Results(describe_setting(environments.version, arguments.rounds))
    print(tables.setting_list(results))
    for name in arguments.cases or CASES:
        case, started = CASES[name], time.monotonic()
        entries = [entry for entry in case.entries if not only or {entry, library_of(entry)} & only]
        if arguments.beside:
            ours = [entry for entry in entries if library_of(entry) == "simplensq"]
            entries += (entry.replace("simplensq", BESIDE) for entry in ours)
        if entries:
            results.cases[name] = rounds.measure(case, entries, arguments.rounds, environments)
            results.save(arguments.json or (PARTIAL_RUN if partial else FULL_RUN))
            print(f"\n{name}: {case.title} ({time.monotonic() - started:.0f} s)")
            print(tables.case_table(results.cases[name]), flush=True)
    print(f"\n{tables.goals_table(results, measured_only=partial)}")


if __name__ == "__main__":
    main()
