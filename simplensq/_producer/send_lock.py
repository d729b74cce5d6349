"""The lock that lets one client at a time send a spool's messages."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress

from simplensq._producer.spool_database import open_beside
from simplensq._runtime import hooks
from simplensq.errors import SpoolError

if sys.platform == "win32":
    import msvcrt

    def _set_lock(descriptor: int, is_locked: bool) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK, 1)
        except OSError as error:  # The errno for a lock that is held depends on the C runtime.
            raise BlockingIOError(*error.args) from error
else:
    import fcntl

    def _set_lock(descriptor: int, is_locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)


class SendLock:
    """A lock on an empty file beside the spool. The system releases it if its holder dies.

    It only prevents duplicates, so removing the file loses nothing.
    """

    def __init__(self, spool_path: str) -> None:
        self._spool_path, self._path = spool_path, spool_path + "-lock"
        self._file: io.FileIO | None = None
        hooks.reset_after_fork(self)

    def after_fork(self) -> None:
        """Close the child's descriptor, which would keep the lock if the parent died."""
        if file := self._file:
            self._file = None
            file.close()

    def acquire(self) -> bool:
        """Take the lock if it is free, and tell whether it was."""
        try:
            file = self._open()
            try:
                _set_lock(file.fileno(), True)
            except OSError as error:
                file.close()
                if isinstance(error, BlockingIOError):
                    return False
                raise
        except FileNotFoundError:  # The spool or the lock has just been removed.
            return False
        except OSError as error:
            raise SpoolError(f"spool lock {self._path}: {error.strerror}") from error
        self._file = file
        self.touch()
        return True

    def touch(self) -> None:
        """Show those who wait for the lock that its holder is not suspended."""
        with suppress(OSError):
            os.utime(self._path)

    def touched_at(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._path).st_mtime_ns
        return None

    def release(self) -> None:
        if file := self._file:
            self._file = None
            with file:
                _set_lock(file.fileno(), False)

    def _open(self) -> io.FileIO:
        try:
            return open_beside(self._spool_path, "-lock")
        except PermissionError:  # Another user has left it.
            os.remove(self._path)
            return open_beside(self._spool_path, "-lock")
