"""Recognising repeats of messages that were finished a short while ago."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType

from simplensq._consumer.ioloop import IOLoop
from simplensq._runtime.logs import RateLimitedLog
from simplensq.message import Message

MAX_KEYS = 100_000
MAX_SIZE = 32 << 20

_MOST_PARTS = 1000


class Dedupe:
    """Keeps whole keys, never digests: a false match would lose a message."""

    def __init__(self, key: Callable[[Message], Hashable], ioloop: IOLoop) -> None:
        self._key = key
        self._ioloop = ioloop
        self._log = RateLimitedLog()
        self._yielded = _Recent()  # Message id to key.
        self._finished = _Recent()  # Key to itself.

    def is_repeat(self, message: Message) -> bool:
        """Tell whether to skip it. A message with no key, or whose key fails, is never skipped."""
        try:
            key = self._key(message)
            hash(key)
        except Exception as error:
            self._log.error("dedupe failed on %s, so it is not skipped", message.id, cause=error)
            return False
        if key is None:
            return False
        return not self._ioloop.call_locked(self._add_if_new, message.id, key, _size_of(key))

    def finished(self, message_id: str) -> None:
        self._ioloop.call_locked(self._move_to_finished, message_id)

    def _add_if_new(self, message_id: str, key: Hashable, size: int) -> bool:
        if is_new := key not in self._finished.items:
            self._yielded.put(message_id, key, size)
        return is_new

    def _move_to_finished(self, message_id: str) -> None:
        key, size = self._yielded.pop(message_id)
        if key is not None:
            self._finished.put(key, key, size)


class _Recent:
    """A mapping that forgets its oldest values when they are too many or too large."""

    def __init__(self) -> None:
        self.items: OrderedDict[Hashable, tuple[Hashable, int]] = OrderedDict()
        self._size = 0

    def put(self, name: Hashable, value: Hashable, size: int) -> None:
        self.pop(name)
        self.items[name] = value, size
        self._size += size
        while len(self.items) > MAX_KEYS or (self._size > MAX_SIZE and self.items):
            self.pop(next(iter(self.items)))

    def pop(self, name: Hashable) -> tuple[Hashable, int]:
        value, size = self.items.pop(name, (None, 0))
        self._size -= size
        return value, size


def _size_of(key: object) -> int:
    """Return the bytes that a key keeps alive, such as those of a body inside a tuple."""
    if type(key) in (str, bytes, int):
        return sys.getsizeof(key)
    parts = [key]
    for part in parts:
        if len(parts) < _MOST_PARTS and not isinstance(part, type | ModuleType | FunctionType):
            parts += part if isinstance(part, Message) else gc.get_referents(part)
    return sum(sys.getsizeof(part) for part in parts if not isinstance(part, type))
