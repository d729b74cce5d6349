"""Break a cluster and its workers, and check that each message gets its right outcome."""

import argparse
import sys

from tests.chaos.bugs import BUGS
from tests.chaos.run import run
from tests.chaos.workers_run import run_workers


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--only", choices=["cluster", "workers"], help="run one of the two parts")
    parser.add_argument("--rounds", type=int, default=4, help="turns of each fault of the workers")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--messages", type=int, default=1_000_000, help="at least this many")
    parser.add_argument(
        "--backend", default="auto", choices=["auto", "binary", "docker", "embedded"]
    )
    parser.add_argument("--calm", action="store_true", help="inject no fault")
    parser.add_argument("--bugs", nargs="+", choices=BUGS, help="break the client on purpose")
    given = parser.parse_args(arguments)
    common = {name: vars(given)[name] for name in ("seed", "backend", "calm", "bugs")}
    outcomes = []
    if given.only != "workers":
        outcomes.append(run(messages=given.messages, **common))
    if given.only != "cluster":
        outcomes.append(run_workers(rounds=given.rounds, **common))
    print("\n\n".join(outcome.report() for outcome in outcomes))
    return 1 if any(any(outcome.failures()) for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
