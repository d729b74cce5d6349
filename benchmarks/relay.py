"""A relay that behaves like a network path, in a process of its own.

``python -m benchmarks.relay ADDRESS ROUTE`` prints the address that it listens on, and exits when
its standard input closes. ``ROUTE`` is the JSON of a `Route`.
"""

import json
import sys
import time

from benchmarks.routes import CHANGE_AFTER
from tests.support.paths import Path
from tests.support.relay import Relay


def main() -> None:
    first, later = (Path(*each) for each in json.loads(sys.argv[2]))
    relay = Relay(sys.argv[1], path=first)
    print(relay.address, flush=True)
    while not relay.accepted:
        time.sleep(0.005)
    time.sleep(CHANGE_AFTER)
    relay.path = later
    sys.stdin.read()


if __name__ == "__main__":
    main()
