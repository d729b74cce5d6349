"""The spool's SQLite file. Nothing here knows about servers.

Format 1 has a row for each batch of one topic and one due time. Its ``bodies`` are each a
big-endian 32-bit length and that many bytes, and ``checksum`` is the CRC-32 of the topic and
those. Triggers keep the one row of ``totals`` up to date.

No connection outlasts one operation, and no operation overlaps ``os.fork()``, because SQLite's
record of its locks is wrong in a child.
"""

from __future__ import annotations

import os
import struct
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from simplensq import process, threads
from simplensq.errors import SpoolError
from simplensq.wire import commands

if TYPE_CHECKING:
    import sqlite3

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"sNSQ", "big")
_PAGE_SIZE = 4096
_ROW_OVERHEAD = 40  # Bytes that a row counts for besides its topic and its bodies.
_LATEST_DUE = 10**10  # This is in the year 2286, and no delay that can be given reaches it.
_BUSY_TIMEOUT = 30  # Seconds to wait for other processes' transactions.

# SQLite's file header: the magic, the schema's change count, the user version, the application id.
_HEADER = struct.Struct(">16s24xI16xI4xI")
_MAGIC = b"SQLite format 3\0"
# The first table's root is page 3. While that table is empty, the page is a leaf with no cells.
_WAITING_ROOT, _EMPTY_LEAF = 2 * _PAGE_SIZE, b"\x0d\0\0\0\0"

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
    PRAGMA page_size = {_PAGE_SIZE};
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS waiting (id INTEGER PRIMARY KEY, {_COLUMNS});
    CREATE TABLE IF NOT EXISTS refused (id INTEGER PRIMARY KEY, reason, {_COLUMNS});
    CREATE TABLE IF NOT EXISTS totals (id INTEGER PRIMARY KEY, waiting, refused, size);
    INSERT OR IGNORE INTO totals VALUES (1, 0, 0, 0);
    {_TRIGGERS}
    PRAGMA application_id = {_APPLICATION_ID};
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


class _Access:
    """Lets one thread of the process at a time have a spool open.

    Closing any descriptor of a file releases the process's locks on it, SQLite's included.
    """

    def __init__(self) -> None:
        self.after_fork()
        process.reset_after_fork(self)
        if sys.platform != "win32":
            os.register_at_fork(
                before=lambda: self.lock.acquire(), after_in_parent=lambda: self.lock.release()
            )

    def after_fork(self) -> None:
        self.lock = threading.RLock()


_access = _Access()


class SpoolFile:
    """Every method raises :class:`SpoolError` if the file cannot be used."""

    def __init__(self, path: str, limit: int) -> None:
        self.path = path
        self._limit = limit

    def check(self) -> None:
        """Refuse a file that is foreign, newer or damaged, or that could not be written."""
        with self._explained():
            folder = os.path.dirname(self.path)
            if not os.path.isdir(folder):
                raise self._error("its folder does not exist; create that first")
            for path in filter(os.path.exists, (folder, self.path)):
                if not os.access(path, os.R_OK | os.W_OK):
                    raise self._error(f"this user may not write to {path}")
        if not self.is_known_empty():
            with self._open() as database:
                (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise self._damaged(" ".join(verdict.split()))
            self.status()

    def is_known_empty(self) -> bool:
        """Tell that nothing is waiting without loading SQLite, which would slow a short process."""
        with _access.lock, self._explained():
            start = self._read_start()
            if not self._has_schema(start):
                return True
            is_settled = not os.path.exists(self.path + "-journal")
            return is_settled and start.startswith(_EMPTY_LEAF, _WAITING_ROOT)

    def status(self) -> SpoolStatus:
        with _access.lock, self._explained():
            if not self._has_schema(self._read_start()):
                return SpoolStatus(0, 0, 0, None)
        with self._open() as database:
            reason = "SELECT reason FROM refused ORDER BY id DESC LIMIT 1"
            query = f"SELECT waiting, refused, size, ({reason}) FROM totals"
            found = database.execute(query).fetchone()
        if not (found and all(isinstance(total, int) for total in found[:3])):
            raise self._damaged("its totals are not numbers")
        return SpoolStatus(*found)

    def append(self, row: Row) -> None:
        """Return once the row is on disk. One statement does it all, so no interrupt splits it."""
        room = self._limit - len(row.topic) - len(row.packed) - _ROW_OVERHEAD
        statement = f"INSERT INTO waiting ({_COLUMNS}) SELECT ?,?,?,?,? FROM totals WHERE size <= ?"
        with self._open() as database:
            if not database.execute(statement, (*row, room)).rowcount:
                raise self._error(f"it is full; raise spool_limit, now {self._limit} bytes")

    def oldest(self, size: int, count: int) -> dict[int, Row]:
        """Return the oldest rows by id, until they have ``size`` bytes or ``count`` messages."""
        rows, query = {}, f"SELECT id, {_COLUMNS} FROM waiting ORDER BY id"
        with self._open() as database, closing(database.execute(query)) as cursor:
            for key, *fields in cursor:
                row = rows[key] = Row(*fields)
                if not all(map(isinstance, row, (str, int | float, int, int, bytes))):
                    raise self._damaged(f"row {key} has a value of the wrong type")
                size, count = size - len(row.packed), count - row.count
                if size <= 0 or count <= 0:
                    break
        return rows

    def settle(
        self, keys: Sequence[int], unsent: Sequence[Row], refused: Sequence[tuple[str, Row]]
    ) -> None:
        """Replace the oldest rows by what is left of them, which must not be more rows."""
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("DELETE FROM waiting WHERE id <= ?", (keys[-1],))
            database.executemany(
                "INSERT INTO waiting VALUES (?,?,?,?,?,?)",
                [(keys[index], *row) for index, row in enumerate(unsent)],
            )
            database.executemany(
                "INSERT INTO refused VALUES (NULL,?,?,?,?,?,?)",
                [(reason, *row) for reason, row in refused],
            )
            is_drained = database.execute("SELECT waiting FROM totals").fetchone() == (0,)
            database.execute("COMMIT")
            if is_drained:
                database.executescript("PRAGMA incremental_vacuum")

    def restore_refused(self) -> None:
        """Make the messages that were set aside wait again."""
        with self._open() as database:
            database.executescript(f"""
                BEGIN IMMEDIATE;
                INSERT INTO waiting ({_COLUMNS}) SELECT {_COLUMNS} FROM refused ORDER BY id;
                DELETE FROM refused;
                COMMIT;
            """)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            threads.import_module("sqlite3")
        except ImportError as error:
            raise self._error(f"this Python has no sqlite3 module ({error})") from error
        import sqlite3

        with _access.lock, self._explained():
            if not self._has_schema(self._read_start()):
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
                os.chmod(self.path, 0o600)
            try:
                database = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT, isolation_level=None)
                with closing(database):
                    database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = 0")
                    if database.execute("PRAGMA schema_version").fetchall() == [(0,)]:
                        database.executescript(_SCHEMA)
                    yield database
            except sqlite3.OperationalError as error:
                raise self._error(f"{error}; check its disk and its permissions") from error
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                # SQLite's own message is not text if it quotes a damaged schema.
                raise self._damaged(str(error)) from error

    def _read_start(self) -> bytes:
        with suppress(FileNotFoundError):
            if os.path.exists(self.path) and not os.path.isfile(self.path):
                raise self._error("it is not a regular file")
            with open(self.path, "rb") as file:
                return file.read(_WAITING_ROOT + len(_EMPTY_LEAF))
        return b""

    def _has_schema(self, start: bytes) -> bool:
        """Tell a spool from a file that has yet to become one, and refuse anything else."""
        magic, changes, version, application = _HEADER.unpack_from(start.ljust(100, b"\0"))
        if magic == _MAGIC and application == _APPLICATION_ID:
            if version > FORMAT:
                raise self._error(f"its format is {version}, not {FORMAT}; upgrade simplensq")
            return True
        is_blank = magic == _MAGIC and not (changes or version or application)
        # After a power cut, SQLite uses the journal to undo a first page that was never written.
        is_torn = not any(start[:100]) and os.path.exists(self.path + "-journal")
        if start and not is_blank and not is_torn:
            raise self._error("it is not a simplensq spool, and was left untouched")
        return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error(error.strerror or str(error)) from error

    def _damaged(self, detail: str) -> SpoolError:
        return self._error(f"it is damaged ({detail}), and was left untouched; move it away")

    def _error(self, reason: str) -> SpoolError:
        return SpoolError(f"spool {self.path}: {reason}")
