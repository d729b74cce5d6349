"""The whole life of a spool, run once for each of its operations, with that operation going wrong.

``python -m tests.producer.spool_life FAULT FIRST STEP FOLDER NOWHERE FLAKY SOUND`` prints a line
of JSON for each life. ``FAULT`` is "fail" or "die". The topic of a life is its number.
"""

import itertools
import json
import logging
import os
import sqlite3
import sys
import traceback
from contextlib import suppress
from functools import partial

import simplensq
from simplensq._producer import spool, spool_file

DIED, NO_FAULT = 3, 4
CALLS = [
    ([b"early"], 0),
    ([b"early %d" % n for n in range(20)] + [b"late %d" % n for n in range(5)], 0),
    ([b"late a", b"bad", b"late b"], 0),
    ([b"late and delayed"], 600),
]


def sabotage(number, fault):
    """Make the statement with this number go wrong. Return a function that tells whether it has."""
    count = itertools.count(1)

    def counted(method):
        def call(database, *arguments):
            is_trivial = method is sqlite3.Connection.execute and arguments[0].startswith("PRAGMA")
            if not is_trivial and next(count) == number:
                if fault == "die":
                    os._exit(DIED)
                raise sqlite3.OperationalError("disk I/O error")
            return method(database, *arguments)

        return call

    names = ("execute", "executescript", "commit")
    methods = {name: counted(getattr(sqlite3.Connection, name)) for name in names}
    sqlite3.connect = partial(sqlite3.connect, factory=type("", (sqlite3.Connection,), methods))
    return lambda: next(count) > number


def live(number, fault, path, nowhere, flaky, sound):
    has_struck = sabotage(number, fault)
    with open(f"{path}.accepted", "wb", buffering=0) as accepted, suppress(simplensq.SpoolError):
        with simplensq.Client(nowhere, spool=path, timeout=0.001) as nsq:
            for bodies, delay in CALLS:
                with suppress(simplensq.PublishError):
                    nsq.publish_many(str(number), bodies, delay=delay)
                    accepted.write(b"\n".join(bodies) + b"\n")
        once = simplensq.Backoff(initial=0.001, attempts=0)
        for address in flaky, sound:
            with suppress(simplensq.PublishError):
                simplensq.Client(address, spool=path, reconnect=once).spool.flush()
    os._exit(0 if has_struck() else NO_FAULT)


def main(fault, first, step, folder, *addresses):
    logging.disable()
    spool.Spool.wake = lambda self: None  # With one thread, each number is the same operation.
    spool_file.STEP_COUNT = 26
    for number in itertools.count(int(first), int(step)):
        path = f"{folder}/{number}.db"
        if not os.fork():
            try:
                live(number, fault, path, *addresses)
            finally:
                traceback.print_exc()
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.wait()[1])
        print(json.dumps([number, code]), flush=True)
        if code not in (0, DIED):
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
