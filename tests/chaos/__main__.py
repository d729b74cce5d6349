"""Move numbered messages through a cluster under faults, and check that none is lost."""

import argparse
import sys

from tests.chaos.bugs import BUGS
from tests.chaos.run import run


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--messages", type=int, default=1_000_000, help="at least this many")
    parser.add_argument(
        "--backend", default="auto", choices=["auto", "binary", "docker", "embedded"]
    )
    parser.add_argument("--calm", action="store_true", help="inject no fault")
    parser.add_argument("--bugs", nargs="+", choices=BUGS, help="break the client on purpose")
    outcome = run(**vars(parser.parse_args(arguments)))
    print(outcome.report())
    return 1 if any(outcome.failures()) else 0


if __name__ == "__main__":
    sys.exit(main())
