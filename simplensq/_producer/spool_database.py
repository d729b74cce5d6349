"""Using the spool's SQLite file safely. Nothing here knows what its tables hold.

The file has a rollback journal, and not a write-ahead log. A log needs fewer syncs, but it holds
accepted messages outside the file, and those are lost if someone moves or copies the file alone.
The journal stays between transactions and is made large in advance, so that rows can still be
deleted when the disk is full.

No connection outlasts one operation, so each operation finds the file that now has the name. None
overlaps ``os.fork()``, because SQLite's record of its locks is wrong in a child.
"""

from __future__ import annotations

import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from simplensq._runtime import hooks, lazy
from simplensq._runtime.clock import monotonic, sleep
from simplensq.backoff import chance
from simplensq.errors import SpoolError

if TYPE_CHECKING:
    import sqlite3
    from sqlite3 import Connection
else:
    sqlite3 = lazy.Module("sqlite3")

_T = TypeVar("_T")

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"sNSQ", "big")

_JOURNAL_SIZE = 384 << 10  # Bytes. This lets the largest batch be replaced by what is left of it.
_LOCK_POLL = 0.01  # The most seconds between two tries for a lock. A transaction takes about that.
_SETTINGS = """
    PRAGMA journal_mode = PERSIST;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA secure_delete = OFF;
"""
# SQLite reports these as it reports trouble with the disk, but only damage causes them here.
_DAMAGE = ("no such", "table ", "Could not decode", "unsupported file format")


class Damaged(SpoolError):
    """The file is a spool, and part of it cannot be read."""


class DiskFull(SpoolError):
    pass


class _Locked(SpoolError):
    pass


class _Access:
    """Lets one thread of the process at a time have a spool open, and holds up a fork meanwhile."""

    def __init__(self) -> None:
        self.after_fork()
        hooks.reset_after_fork(self)
        if sys.platform != "win32":
            os.register_at_fork(
                before=lambda: self.lock.acquire(), after_in_parent=lambda: self.lock.release()
            )

    def after_fork(self) -> None:
        self.lock = threading.RLock()


_access = _Access()


def create(path: str, like: os.stat_result, mode: int | None = None) -> None:
    """Create a file unless it exists, with the owner and the mode of another."""
    try:
        descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    except FileExistsError:
        return
    try:
        if sys.platform != "win32":
            with suppress(OSError):  # Only root may give a file away.
                os.fchown(descriptor, like.st_uid, like.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(like.st_mode) if mode is None else mode)
    finally:
        os.close(descriptor)


def open_beside(spool_path: str, suffix: str) -> io.FileIO:
    """Open a file beside the spool. It gets the spool's owner, so that root does no harm."""
    create(spool_path + suffix, like=os.stat(spool_path))
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
    return io.FileIO(os.open(spool_path + suffix, flags), "r+")


class Database:
    """Every method raises :class:`SpoolError` if the file cannot be used.

    :param schema: The statements that make an empty file a spool.
    """

    def __init__(self, path: str, schema: str = "") -> None:
        self.path = path
        self._schema = schema

    def check_access(self) -> None:
        """Refuse a path at which this user could not keep a private file."""
        with self.explained():
            folder = os.path.dirname(self.path)
            if not os.path.isdir(folder):
                raise self.error("its folder does not exist; create that first")
            for path in filter(os.path.exists, (folder, self.path)):
                if not os.access(path, os.R_OK | os.W_OK):
                    raise self.error(f"this user may not write to {path}")
            is_empty = (found := self.stat()) and not found.st_size and sys.platform != "win32"
            if found and is_empty and os.geteuid() not in (0, found.st_uid):
                raise self.error("it is empty and another user owns it; remove it")

    def check_format(self) -> None:
        """Refuse a foreign or newer file. One that is locked or damaged is dealt with in use."""
        with suppress(_Locked, Damaged), self.connect() as database:
            self._is_spool(database)

    def stat(self) -> os.stat_result | None:
        with self.explained(), suppress(FileNotFoundError):
            if not stat.S_ISREG((found := os.stat(self.path)).st_mode):
                raise self.error("it is not a regular file")
            return found
        return None

    def create(self, like: os.stat_result | None = None) -> None:
        """Make an empty file, unless there is one. Root makes it for the owner of the folder."""
        with _access.lock, self.explained():
            create(self.path, like or os.stat(os.path.dirname(self.path)), mode=0o600)

    def move_away(self, seen: os.stat_result, new_path: str) -> bool:
        """Rename the file that was ``seen``, and make an empty one. Return False if it has gone.

        Another process may do the same at that moment, and then the new file is renamed too.
        """
        with _access.lock, self.explained(), suppress(FileNotFoundError):
            if os.path.samestat(seen, os.stat(self.path)):
                os.rename(self.path, new_path)
                self.create(like=seen)
                return True
        return False

    def run(self, operation: Callable[[Connection], _T], deadline: float) -> _T | None:
        """Call ``operation`` on a connection. Return None if there is no spool yet."""

        def attempt() -> _T | None:
            if not self.stat():
                return None
            with self.connect() as database:
                if not self._is_spool(database):
                    return None
                database.executescript(_SETTINGS)
                return operation(database)

        return self._when_unlocked(attempt, deadline)

    def change(self, operation: Callable[[Connection], _T], deadline: float) -> _T:
        """Call ``operation`` in a transaction, and return once that is on disk."""

        def attempt() -> _T:
            if not self.stat():
                self.create()
            before = self.stat()
            with self.connect() as database:
                if not self._is_spool(database):
                    os.chmod(self.path, 0o600)
                    database.executescript(self._schema)
                database.executescript(f"{_SETTINGS} BEGIN EXCLUSIVE")
                self._reserve_journal()
                result = operation(database)
                database.commit()
            if not (before and (after := self.stat()) and os.path.samestat(before, after)):
                raise _Locked(f"spool {self.path}: it keeps being moved or removed")
            return result

        return self._when_unlocked(attempt, deadline)

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        try:
            lazy.import_module("sqlite3")
        except ImportError as error:
            raise self.error(f"this Python has no sqlite3 module ({error})") from error

        with _access.lock, self.explained():
            try:
                connection = sqlite3.connect(self.path, timeout=0, isolation_level=None)
                with closing(connection) as database, ExitStack() as ending:
                    ending.callback(database.rollback)  # A cursor in a traceback would keep a lock.
                    yield database
            except (sqlite3.OperationalError, sqlite3.DataError) as error:
                raise self._classify(str(error)) from error
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                # SQLite's own message is not text if it quotes a damaged schema.
                raise self.damaged(str(error)) from error

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(error.strerror or str(error)) from error

    def damaged(self, detail: str) -> Damaged:
        return Damaged(f"it is damaged ({detail})")._at(f"spool {self.path}")

    def error(self, reason: str) -> SpoolError:
        return SpoolError(reason)._at(f"spool {self.path}")

    def _when_unlocked(self, attempt: Callable[[], _T], deadline: float) -> _T:
        """Wait here and not in SQLite, so that other threads and forks go on meanwhile."""
        while True:
            try:
                return attempt()
            except _Locked:
                if monotonic() >= deadline:
                    raise
            sleep(_LOCK_POLL * chance())

    def _is_spool(self, database: Connection) -> bool:
        """Tell a spool from a file that has yet to become one, and refuse anything else."""

        # With the first of these, SQLite reads the header even of a file that was cut short.
        database.executescript("PRAGMA writable_schema = ON; BEGIN")
        try:
            application, version, changes = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version")
            )
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            application = version = changes = -1
        database.executescript("PRAGMA writable_schema = OFF")
        if application == APPLICATION_ID and version > FORMAT:
            raise self.error(f"its format is {version}, not {FORMAT}; upgrade simplensq")
        if application != APPLICATION_ID and (application or version or changes):
            raise self.error("it is not a simplensq spool, and was left untouched")
        return bool(application)

    def _reserve_journal(self) -> None:
        """Call this in a transaction that has yet to write. SQLite ignores a journal of zeros."""
        with suppress(OSError), open_beside(self.path, "-journal") as journal:
            if (missing := _JOURNAL_SIZE - journal.seek(0, os.SEEK_END)) > 0:
                journal.write(bytes(missing))

    def _classify(self, reason: str) -> SpoolError:
        place = f"spool {self.path}"
        if "locked" in reason:
            return _Locked(f"{place}: another process, such as a backup, keeps it locked")
        if reason.startswith(_DAMAGE):
            return self.damaged(reason)
        if "full" in reason:
            return DiskFull(f"{place}: its disk is full")
        # SQLite calls a file read-only if it has been moved since it was opened.
        if "readonly" in reason and (os.access(self.path, os.W_OK) or not self.stat()):
            return _Locked(f"{place}: it keeps being moved or removed")
        return self.error(f"{reason}; check its disk and its permissions")
