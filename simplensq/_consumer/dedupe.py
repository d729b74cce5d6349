"""Recognising repeats of messages that were finished a short while ago.

All threads use it with no lock. A race can only make it forget a key early, and never skip a
message that is not a repeat.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType

from simplensq._runtime import checks
from simplensq._runtime.logs import RateLimitedLog
from simplensq.message import Message

MAX_KEYS = 100_000
MAX_SIZE = 32 << 20  # Bytes. So much is always remembered, and twice as much at most.

_MOST_PARTS = 1000  # The size of a key with more parts than this is that of its first ones.


class Dedupe:
    """It keeps whole keys, never digests: a false match would lose a message."""

    def __init__(self, key: Callable[[Message], Hashable]) -> None:
        self._key = key
        self._log = RateLimitedLog()
        self.finished = _Recent()
        """The key of each message that is finished goes here. None is ignored."""
        self._expired = _Recent()  # From an id to its key, as only the id may be finished.

    def is_repeat(self, message: Message) -> bool:
        """Tell whether to skip it. A message with no key, or whose key fails, is never skipped."""
        try:
            key = self._key(message)
            if key in self.finished.newer or key in self.finished.older:
                return True
        except checks.FATAL:
            raise
        except BaseException as error:
            self._log.error("dedupe failed on %s, so it is not skipped", message.id, cause=error)
        else:
            message._key = key
        return False

    def expired(self, message: Message) -> None:
        if message._key is not None:
            self._expired.put(message.id, message._key)

    def finished_late(self, message_id: str) -> None:
        expired = self._expired
        self.finished.put(expired.newer.get(message_id, expired.older.get(message_id)))


class _Recent:
    """A mapping in two halves. When the newer one is full, the older one is forgotten."""

    def __init__(self) -> None:
        self.newer: dict[Hashable, Hashable] = {}
        self.older: dict[Hashable, Hashable] = {}
        self._size = 0

    def put(self, name: Hashable, value: Hashable = None) -> None:
        if (key := name if value is None else value) is None:
            return
        self.newer[name] = value
        self._size += len(key) if type(key) is str else _size_of(key)
        if len(self.newer) >= MAX_KEYS or self._size > MAX_SIZE:
            self.older, self.newer, self._size = self.newer, {}, 0


def _size_of(key: object) -> int:
    """Return the bytes that a key keeps alive, such as those of a body inside a tuple."""
    if type(key) in (bytes, int):
        return sys.getsizeof(key)
    parts = [key]
    for part in parts:
        if len(parts) < _MOST_PARTS and not isinstance(part, type | ModuleType | FunctionType):
            parts += part if isinstance(part, Message) else gc.get_referents(part)
    return sum(sys.getsizeof(part) for part in parts if not isinstance(part, type))
