"""Recognising repeats of messages that were finished a short while ago."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from simplensq import process
from simplensq.consuming.message import Message
from simplensq.logs import log

MAX_KEYS = 100_000
MAX_SIZE = 32 << 20


class Dedupe:
    """Keeps whole keys, never digests: a false match would lose a message."""

    def __init__(self, key: Callable[[Message], Hashable]) -> None:
        self._key = key
        self._yielded = _Recent()  # Message id to key.
        self._finished = _Recent()  # Key to itself.
        self.after_fork()
        process.reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def is_repeat(self, message: Message) -> bool:
        """Tell whether to skip it. A message with no key, or whose key fails, is never skipped."""
        try:
            key = self._key(message)
            hash(key)
        except Exception:
            log.exception("dedupe found no key for %s, so it is not skipped", message.id)
            return False
        if key is None:
            return False
        with self._lock:
            if key in self._finished.items:
                return True
            self._yielded.put(message.id, key)
        return False

    def finished(self, message_id: str) -> None:
        with self._lock:
            if (key := self._yielded.pop(message_id)) is not None:
                self._finished.put(key, key)


class _Recent:
    """A mapping that forgets its oldest values when they are too many or too large."""

    def __init__(self) -> None:
        self.items: OrderedDict[Hashable, tuple[Hashable, int]] = OrderedDict()
        self._size = 0

    def put(self, name: Hashable, value: Hashable) -> None:
        self.pop(name)
        size = sys.getsizeof(value)
        self.items[name] = value, size
        self._size += size
        while len(self.items) > MAX_KEYS or (self._size > MAX_SIZE and self.items):
            self.pop(next(iter(self.items)))

    def pop(self, name: Hashable) -> Hashable:
        value, size = self.items.pop(name, (None, 0))
        self._size -= size
        return value
