"""Reading what can be read of a damaged spool.

A damaged file is first renamed to ``PATH.salvaging-N``, so that a new spool can take its place at
once. When its rows have been copied there, it is renamed to ``PATH.damaged-N`` and left alone.
"""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from simplensq._producer.spool_database import Damaged, Database
from simplensq._runtime import lazy
from simplensq._runtime.logs import log

if TYPE_CHECKING:
    import sqlite3
    from sqlite3 import Connection
else:
    sqlite3 = lazy.Module("sqlite3")

_UNREAD, _READ = ".salvaging-", ".damaged-"
LAST_ID = 2**63 - 1
_CLOCK_STEP = 10_000  # Microseconds by which a file's time may lag the clock.


def set_aside(database: Database, seen: os.stat_result | None, damage: Damaged) -> None:
    """Put an empty file in the place of the one that was ``seen``, unless that has been done."""
    serial = time.time_ns()
    if seen and database.move_away(seen, f"{database.path}{_UNREAD}{serial}"):
        log.error(
            "%s. Its readable messages will be sent, and it is kept as %s",
            *(damage, f"{database.path}{_READ}{serial}"),
        )


def unread(database: Database) -> list[str]:
    """Return the paths of the damaged files whose rows have yet to be copied."""
    folder, prefix = os.path.split(database.path + _UNREAD)
    with database.explained():
        names = sorted(name for name in os.listdir(folder) if name.startswith(prefix))
    return [os.path.join(folder, name) for name in names if name[len(prefix) :].isdigit()]


def mark_as_read(path: str) -> None:
    os.rename(path, _READ.join(path.rsplit(_UNREAD, 1)))


def readable_rows(
    database: Connection, query: str, after: int, changed_at: float
) -> Generator[tuple[Any, ...], None, None]:
    """Yield each row that can be read.

    :param query: It selects the rows whose ids are above a number, in order.
    :param changed_at: When the file was last written. Its ids are times shortly before that.
    """

    def read_first(above: int) -> list[tuple[Any, ...]] | None:
        with _passing_over_damage():
            rows = database.execute(f"{query} LIMIT 1", (above,)).fetchall()
            if not rows or (isinstance(rows[0][0], int) and rows[0][0] > above):
                return rows
        return None

    database.executescript("PRAGMA writable_schema = ON")  # SQLite then skips what it cannot parse.
    while True:
        # A bad page hides a range of ids. Step over it, and then search back for where it ends.
        bad = start = after
        for start in _ids_to_try(after, latest=int(changed_at * 1e6) + _CLOCK_STEP):
            if (rows := read_first(start)) is not None:
                break
            bad = start
        while start - bad > 1:
            if (found := read_first(middle := (bad + start) // 2)) is None:
                bad = middle
            else:
                start, rows = middle, found
        if not rows:
            return
        yield rows[0]
        after = first = rows[0][0]
        # Reading on in the file's own order is not misled by an id that is damaged.
        with _passing_over_damage(), closing(database.execute(query, (start,))) as cursor:
            for row in islice(cursor, 1, None):
                yield row
                after = max(row[0], first) if isinstance(row[0], int) else after
            return


def _ids_to_try(after: int, latest: int) -> list[int]:
    """Return ids from ``after`` on, which lie close together near it and near ``latest``."""
    distances = {int(1.1**power) for power in range(458)}
    ids = {after, LAST_ID, *(after + d for d in distances), *(latest - d for d in distances)}
    return sorted(each for each in ids if after <= each <= LAST_ID)


@contextmanager
def _passing_over_damage() -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if "locked" in str(error):
            raise
