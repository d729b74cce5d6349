"""How long to wait before trying again."""

from __future__ import annotations

import os

from simplensq._runtime import checks

_GROWTH = 1.5


def chance() -> float:
    """Return a number from 0 up to 1, without using a generator that the program may seed."""
    return int.from_bytes(os.urandom(4), "big") / 2**32


def jittered(seconds: float) -> float:
    """Shorten a wait by up to a quarter, so that many clients do not act in step."""
    return seconds * (1 - chance() / 4)


class Backoff:
    """Waits from ``initial`` to ``maximum`` seconds, each 1.5 times as long as the one before.

    Each is shortened by a random part of up to a quarter.

    As a client's ``reconnect``, ``attempts`` is how many times it tries to connect again to a lost
    node. ``None`` is for ever.
    """

    __slots__ = ("attempts", "initial", "maximum")

    def __init__(
        self, *, initial: float = 0.1, maximum: float = 15, attempts: int | None = None
    ) -> None:
        self.initial = checks.timeout("initial", initial)
        self.maximum = checks.seconds("maximum", maximum, least=initial)
        self.attempts = None if attempts is None else checks.integer("attempts", attempts, least=0)

    def __repr__(self) -> str:
        return f"Backoff(initial={self.initial}, maximum={self.maximum}, attempts={self.attempts})"

    def delay(self, failures: int) -> float:
        """Return the wait after this many failures in a row."""
        return jittered(min(self.initial * _GROWTH ** min(failures - 1, 100), self.maximum))

    def exhausted(self, failures: int) -> bool:
        """Tell whether to give up after this many failures in a row."""
        return self.attempts is not None and failures > self.attempts
