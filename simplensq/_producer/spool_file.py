"""The spool's SQLite file. Nothing here knows about servers.

Format 1 has a row for each batch of one topic and one due time. Its ``bodies`` are each a
big-endian 32-bit length and that many bytes, and ``checksum`` is the CRC-32 of the topic and
those. Triggers keep the one row of ``totals`` up to date.

A new row's id is at least the time in microseconds, so no id comes twice, even in another file.
A row is only ever removed by its id and its checksum, so a sender removes nothing but what it read.
"""

from __future__ import annotations

import os
import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from simplensq._hints import Hint, Text
from simplensq._producer import spool_salvage
from simplensq._producer.spool_database import APPLICATION_ID, FORMAT, Damaged, Database, DiskFull
from simplensq._runtime import lazy
from simplensq._runtime.clock import monotonic
from simplensq._wire import commands
from simplensq.errors import SpoolError

if TYPE_CHECKING:
    import sqlite3
    from sqlite3 import Connection
else:
    sqlite3 = lazy.Module("sqlite3")

_T = TypeVar("_T")

STEP_SIZE, STEP_COUNT = 1 << 21, 10_000
"""The bytes and the messages that are read at a time. A crash can repeat that many."""

_ROW_OVERHEAD = 40  # Bytes that a row counts for besides its topic and its bodies.
_LATEST_DUE = 10**10  # This is in the year 2286, and no delay that can be given reaches it.
_LEAST_WAIT = 1.0  # Seconds to wait for other processes' transactions, whatever the timeout.
_VACUUM_PAGES = 4096  # So many free pages go back to the disk in one transaction.
_CLOCK_STEP = 2.0  # A file system may give one time to all changes within this many seconds.

_COLUMNS = "topic, due, count, checksum, bodies"
_TRIGGERS = "".join(
    f"""
    CREATE TRIGGER IF NOT EXISTS {table}_{event} AFTER {event} ON {table} BEGIN
        UPDATE totals SET {table} = {table} {sign} {row}.count,
            size = size {sign} (length({row}.topic) + length({row}.bodies) + {_ROW_OVERHEAD});
    END;"""
    for table in ("waiting", "refused")
    for event, sign, row in (("insert", "+", "new"), ("delete", "-", "old"))
)
_SCHEMA = f"""
    PRAGMA page_size = 4096;
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS waiting (id INTEGER PRIMARY KEY, {_COLUMNS});
    CREATE TABLE IF NOT EXISTS refused (id INTEGER PRIMARY KEY, reason, {_COLUMNS});
    CREATE TABLE IF NOT EXISTS totals (id INTEGER PRIMARY KEY, waiting, refused, size);
    INSERT OR IGNORE INTO totals VALUES (1, 0, 0, 0);
    {_TRIGGERS}
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


def _checksum(topic: str, packed: bytes) -> int:
    return zlib.crc32(packed, zlib.crc32(topic.encode()))


class Row(NamedTuple):
    topic: str
    due: float
    """When consumers may get the messages, in seconds since 1970; 0 if they have no delay."""
    count: int  # type: ignore[assignment]
    checksum: int
    packed: bytes

    @classmethod
    def of(cls, topic: str, due: float, bodies: Sequence[bytes]) -> Row:
        packed = commands.length_prefixed(bodies)
        return cls(topic, due, len(bodies), _checksum(topic, packed), packed)

    def bodies(self) -> list[bytes] | None:
        """Return the bodies, or None if the row is damaged."""
        packed, bodies, start = self.packed, [], 4
        if _checksum(self.topic, packed) != self.checksum or not 0 <= self.due < _LATEST_DUE:
            return None
        read_length, size = struct.Struct(">I").unpack_from, len(packed)
        while start < size:
            end = start + read_length(packed, start - 4)[0]
            bodies.append(packed[start:end])
            start = end + 4
        return bodies


class Stored(NamedTuple):
    """A row as it was read from the file."""

    key: int
    row: Row
    reason: str | None
    """Why it was refused, if it was."""


class Outcome(NamedTuple):
    """What is left of a waiting row after it has been sent."""

    stored: Stored
    unsent: Row | None
    refused: Sequence[tuple[str, Row]]


class SpoolStatus(NamedTuple):
    """What a spool holds.

    :ivar waiting: Messages that are still to be sent.
    :ivar refused: Messages that are set aside, because nsqd refused them or they are damaged.
    :ivar size: The bytes that count towards ``spool_limit``.
    :ivar last_refusal: Why the latest of them was set aside.
    """

    waiting: int
    refused: int
    size: int
    last_refusal: str | None


class SpoolFile:
    """Every method raises :class:`SpoolError` if the file cannot be used.

    :param timeout: Seconds to wait for other processes that have the file locked.
    """

    def __init__(self, path: str, limit: int, timeout: float) -> None:
        self.path = path
        self._database = Database(path, _SCHEMA)
        self._limit = limit
        self._timeout = max(timeout, _LEAST_WAIT)
        self._seen_empty: tuple[int, int] | None = None

    def check(self) -> None:
        """Refuse a file that is foreign or newer, or that could not be written. Never wait."""
        self._database.check_access()
        if self._database.stat():
            self._database.check_format()
        elif spool_salvage.unread(self._database):  # A process died in setting the file aside.
            self._database.create()

    def may_have_work(self) -> bool:
        """Tell whether the file has changed since nothing was waiting in it, without opening it."""
        found = self._database.stat()
        return found is not None and (found.st_ino, found.st_mtime_ns) != self._seen_empty

    def has_work(self, except_for: Collection[str | int] = ()) -> bool:
        """Tell whether messages are waiting, besides those with these topics or keys."""
        if not (found := self._database.stat()):
            return False
        is_old = found.st_mtime < time.time() - _CLOCK_STEP
        first = partial(_read, table="waiting", except_for=except_for, count=1)
        if self._recovering(self._database.run, first) or spool_salvage.unread(self._database):
            return True
        if is_old and not except_for:
            self._seen_empty = found.st_ino, found.st_mtime_ns
        return False

    def status(self) -> SpoolStatus:
        found = self._recovering(self._database.run, _status)
        while self.salvage():
            found = self._recovering(self._database.run, _status)
        return found or SpoolStatus(0, 0, 0, None)

    def append(self, rows: Sequence[Row], deadline: float) -> None:
        """Return once all the rows are on disk, or raise and keep none."""
        size = sum(len(row.topic) + len(row.packed) + _ROW_OVERHEAD for row in rows)

        def append(database: Connection) -> None:
            if (status := _status(database)).size + size > self._limit:
                reason = Text("it is full; raise ", Hint.SPOOL_LIMIT, f", now {self._limit} bytes")
                if status.refused:
                    reason = Text(
                        reason,
                        f", or discard the {status.refused} of its {sum(status[:2])} messages "
                        "that were refused: see 'simplensq spool refused'",
                    )
                raise self._database.error(reason)
            _insert(database, ((row, None) for row in rows))

        self._recovering(self._database.change, append, max(deadline, monotonic() + _LEAST_WAIT))

    def oldest(self, except_for: Collection[str | int] = ()) -> list[Stored]:
        """Return the oldest waiting rows, once it has been shown that they could be deleted.

        Rows that were sent and could not be deleted would be sent again at every try.
        """

        def read_and_rehearse(count: int, database: Connection) -> list[Stored]:
            rows = _read(database, "waiting", except_for=except_for, count=count)
            if not all(_delete(database, "waiting", stored) for stored in rows):
                raise sqlite3.DatabaseError("a row is out of its place")
            database.rollback()
            return rows

        count = STEP_COUNT
        while self._database.stat():
            try:
                return self._recovering(self._database.change, partial(read_and_rehearse, count))
            except DiskFull as error:
                if not (count := count // 2):
                    raise SpoolError(
                        Text(error, ", so it could not record what is sent")
                    ) from error
        return []

    def settle(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Replace each row by what is left of it, and return those for which there is no room.

        Doing that twice does no harm.
        """

        def settle(database: Connection, outcome: Outcome) -> None:
            stored, unsent, refused = outcome
            if _delete(database, "waiting", stored):
                if unsent:
                    statement = "INSERT INTO waiting VALUES (?,?,?,?,?,?)"
                    database.execute(statement, (stored.key, *unsent))
                _insert(database, ((row, reason) for reason, row in refused))

        # Plain deletions come first, as they make room for the others.
        ordered = sorted(outcomes, key=lambda each: bool(each.unsent or each.refused))
        return self._change_what_fits(settle, ordered)

    def refused(self) -> Iterator[list[Stored]]:
        """Yield the rows that had been set aside when this began, a step at a time."""
        self.status()  # This brings in the rows of a damaged file.
        last = self._recovering(self._database.run, partial(_last_id, table="refused")) or 0
        read, after = partial(_read, table="refused"), -1
        while rows := self._recovering(self._database.run, partial(read, after=after)):
            if not (rows := [stored for stored in rows if stored.key <= last]):
                return
            yield rows
            after = rows[-1].key

    def discard_refused(self, rows: Sequence[Stored]) -> None:
        self._change_each(lambda database, stored: _delete(database, "refused", stored), rows)

    def restore_refused(self) -> None:
        """Make the messages that were set aside wait again."""

        def restore(database: Connection, stored: Stored) -> None:
            if _delete(database, "refused", stored):
                _insert(database, [(stored.row, None)])

        for rows in self.refused():
            self._change_each(restore, rows)

    def salvage(self) -> bool:
        """Copy one step of rows from a damaged file, and tell whether one was waiting for that."""
        if paths := spool_salvage.unread(self._database):
            self._recovering(self._database.change, partial(_salvage, paths[0]))
        return bool(paths)

    def shrink(self) -> None:
        """Give the free pages back to the disk, if nothing is in the way."""

        def vacuum(database: Connection) -> bool:
            count_free = partial(_one, database, "PRAGMA freelist_count")
            if before := count_free():
                database.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
            return bool(0 < count_free() < before)

        with suppress(SpoolError):
            while self._database.run(vacuum, deadline=0):
                pass

    def _change_each(self, change: Callable[[Connection, _T], object], items: Sequence[_T]) -> None:
        if self._change_what_fits(change, items):
            raise self._database.error("its disk is full")

    def _change_what_fits(
        self, change: Callable[[Connection, _T], object], items: Sequence[_T]
    ) -> list[_T]:
        """Use one transaction or, if the disk has no room for that, several. Return the rest."""
        try:
            if items:
                self._recovering(self._database.change, lambda it: [change(it, x) for x in items])
        except DiskFull:
            if not (half := len(items) // 2):
                return [*items]
            halves = items[:half], items[half:]
            return [item for each in halves for item in self._change_what_fits(change, each)]
        return []

    def _recovering(
        self,
        method: Callable[[Callable[[Connection], Any], float], _T],
        operation: Callable[[Connection], Any],
        deadline: float | None = None,
    ) -> _T:
        """Run an operation. If the file proves damaged, run it on a new one."""
        deadline, seen = deadline or monotonic() + self._timeout, self._database.stat()
        try:
            return method(operation, deadline)
        except Damaged as damage:
            spool_salvage.set_aside(self._database, seen, damage)
        return method(operation, deadline)


def _one(database: Connection, query: str, *values: object) -> Any:
    return (database.execute(query, values).fetchall() or [[None]])[0][0]


def _last_id(database: Connection, table: str) -> int:
    return int(_one(database, f"SELECT max(id) FROM {table}") or 0)


def _status(database: Connection) -> SpoolStatus:
    reason = "SELECT reason FROM refused ORDER BY id DESC LIMIT 1"
    found = database.execute(f"SELECT waiting, refused, size, ({reason}) FROM totals").fetchone()
    if not (found and all(isinstance(total, int) for total in found[:3])):
        raise sqlite3.DatabaseError("its totals are not numbers")
    return SpoolStatus(*found)


def _select(table: str) -> str:
    return f"SELECT id, {'reason' if table == 'refused' else 'NULL'}, {_COLUMNS} FROM {table}"


def _parse(fields: tuple[Any, ...]) -> Stored | None:
    """Return None if a value has the wrong type."""
    key, reason, *row = fields
    if not all(map(isinstance, row, (str, int | float, int, int, bytes))):
        return None
    return Stored(key, Row(*row), None if reason is None else str(reason))


def _take_step(rows: Iterable[Stored], count: int = STEP_COUNT) -> list[Stored]:
    step, size = [], STEP_SIZE
    for stored in rows:
        step.append(stored)
        size, count = size - len(stored.row.packed), count - max(stored.row.count, 1)
        if size <= 0 or count <= 0:
            break
    return step


def _read(
    database: Connection,
    table: str,
    after: int = -(2**63),
    except_for: Collection[str | int] = (),
    count: int | None = None,
) -> list[Stored]:

    def parse(fields: tuple[Any, ...]) -> Stored:
        if stored := _parse(fields):
            return stored
        raise sqlite3.DatabaseError(f"row {fields[0]} has a value of the wrong type")

    # The unary plus keeps SQLite from reading a topic such as "7" as a number.
    marks = ",".join("?" * len(except_for))
    query = f"{_select(table)} WHERE id > ? AND topic NOT IN ({marks}) AND +id NOT IN ({marks})"
    values = after, *except_for, *except_for
    with closing(database.execute(f"{query} ORDER BY id", values)) as cursor:
        return _take_step(map(parse, cursor), count or STEP_COUNT)


def _insert(database: Connection, rows: Iterable[tuple[Row, str | None]]) -> None:
    """Add each row at the end of those that wait or, if it has a reason, of those refused."""
    for row, reason in rows:
        table, values = ("waiting", row) if reason is None else ("refused", (reason, *row))
        key = max(_last_id(database, table) + 1, time.time_ns() // 1000)
        database.execute(f"INSERT INTO {table} VALUES (?{',?' * len(values)})", (key, *values))


def _delete(database: Connection, table: str, stored: Stored) -> bool:
    """Delete that very row, and tell whether it was still there."""
    statement = f"DELETE FROM {table} WHERE id = ? AND checksum = ?"
    return database.execute(statement, (stored.key, stored.row.checksum)).rowcount > 0


def _salvage(path: str, database: Connection) -> None:
    """Copy some rows, and note how far that got in the same transaction."""
    if not (found := Database(path).stat()):  # Another process has finished with it.
        return
    database.execute("CREATE TABLE IF NOT EXISTS salvaged (source PRIMARY KEY, last_id)")
    for table in "waiting", "refused":
        source = f"{os.path.splitext(path)[1]} {table}"
        after = _one(database, "SELECT last_id FROM salvaged WHERE source = ?", source) or 0
        with Database(path).connect() as damaged:
            query = f"{_select(table)} WHERE id > ? ORDER BY id"
            with closing(
                spool_salvage.readable_rows(damaged, query, after, found.st_mtime)
            ) as rows:
                step = _take_step(filter(None, map(_parse, rows)))
                has_more = next(rows, None) is not None
        if step:
            _insert(database, ((stored.row, stored.reason) for stored in step))
            # Ids may be damaged too, and the next step must begin further on whatever they are.
            last_id = max(step[-1].key, step[0].key)
            if not has_more or last_id <= after:
                last_id = spool_salvage.LAST_ID
            database.execute("REPLACE INTO salvaged VALUES (?,?)", (source, last_id))
            return
    spool_salvage.mark_as_read(path)
