"""Ctrl-C, SIGTERM and SIGHUP raise an exception, which can be postponed to the end of a step."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_postponements: list[Postponement] = []


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class Postponement:
    def __init__(self, on_signal: Callable[[], object]) -> None:
        self.on_signal = on_signal
        self.pending: Interrupted | None = None


def install() -> None:
    """Raise ``Interrupted`` from now on, except for a signal that ``nohup`` or a shell ignores."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _handle)


@contextmanager
def postponed(on_signal: Callable[[], object] = lambda: None) -> Iterator[Postponement]:
    """Call ``on_signal`` at the first signal, and raise ``Interrupted`` when the block ends."""
    postponement = Postponement(on_signal)
    _postponements.append(postponement)
    try:
        yield postponement
    finally:
        _postponements.pop()
    if postponement.pending:
        raise postponement.pending


def _handle(number: int, frame: FrameType | None) -> None:
    if not _postponements or _postponements[-1].pending:
        raise Interrupted(number)
    _postponements[-1].pending = Interrupted(number)
    _postponements[-1].on_signal()
