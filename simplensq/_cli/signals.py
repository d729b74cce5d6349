"""Ctrl-C, SIGTERM and SIGHUP raise an exception, which can be postponed to the end of a step."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Reaction = Callable[[], object]
_postponements: list[Postponement] = []


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class Postponement:
    def __init__(self, on_first: _Reaction, on_second: _Reaction | None) -> None:
        self.on_first = on_first
        self.on_second = on_second
        self.pending: Interrupted | None = None
        self.signal_count = itertools.count(1)
        """It counts in one step, as one signal's handler can interrupt another's."""


def install() -> None:
    """Raise ``Interrupted`` from now on, except for a signal that ``nohup`` or a shell ignores."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _handle)


@contextmanager
def postponed(
    on_first: _Reaction = lambda: None, on_second: _Reaction | None = None
) -> Iterator[Postponement]:
    """Call ``on_first`` at a signal, and raise ``Interrupted`` when the block ends.

    Another signal calls ``on_second`` or, if there is none, raises at once.
    """
    postponement = Postponement(on_first, on_second)
    _postponements.append(postponement)
    try:
        yield postponement
    finally:
        _postponements.pop()
    if postponement.pending:
        raise postponement.pending


def _handle(number: int, frame: FrameType | None) -> None:
    postponement = _postponements[-1] if _postponements else None
    if postponement and next(postponement.signal_count) == 1:
        postponement.pending = Interrupted(number)
        postponement.on_first()
    elif postponement and postponement.on_second:
        postponement.on_second()
    else:
        raise Interrupted(number)
