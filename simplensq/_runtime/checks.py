"""Checks for arguments, with messages that name the argument."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from datetime import timedelta

_T = TypeVar("_T")

LONGEST = 10**9
"""Seconds (31 years). No duration may be longer, so each fits every timer that it meets."""


def seconds(name: str, value: float, *, least: float = 0.0) -> float:
    """Return ``value`` if it is a duration of ``least`` seconds or more."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not least <= value <= LONGEST:
        raise ValueError(f"{name} must be from {least:g} to {LONGEST} seconds, not {value}")
    return value


def delay(name: str, value: float | timedelta) -> float:
    """Return the seconds of a delay that is given as a number or a ``timedelta``."""
    if (type(value) is int or type(value) is float) and 0 <= value <= LONGEST:
        return value  # This may be called for each message.
    if not isinstance(value, int | float):
        # At exit, ``datetime`` cannot be imported, and total_seconds() crashes Python 3.13.0.
        if not hasattr(value, "total_seconds"):
            kind = type(value).__name__
            raise TypeError(f"{name} must be a number of seconds or a timedelta, not {kind}")
        value = value.days * 86_400 + value.seconds + value.microseconds / 1e6
    return seconds(name, value)


def timeout(name: str, value: float) -> float:
    """Return ``value`` if it is a duration long enough to wait for."""
    return seconds(name, value, least=0.001)


def rate(name: str, value: float) -> float:
    """Return ``value`` if it is a number of messages a second."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of messages a second, not {type(value).__name__}")
    if not 1 / LONGEST <= value <= LONGEST:
        raise ValueError(f"{name} must be above 0 and at most {LONGEST} a second, not {value}")
    return value


def integer(name: str, value: int, *, least: int = 1, most: int | None = None) -> int:
    """Return ``value`` if it is a whole number from ``least`` to ``most``."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return value


def flag(name: str, value: bool) -> bool:
    """Return ``value`` if it is True or False."""
    instance(name, value, bool, "True or False")
    return value


def choice(name: str, value: _T, choices: Sequence[object]) -> _T:
    """Return ``value`` if it is one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def instance(name: str, value: object, kind: type | tuple[type, ...], wording: str) -> None:
    """Refuse a ``value`` of the wrong type, without quoting it: it may be a secret."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wording}, not {type(value).__name__}")


class NotRun(TypeError):
    """A function of the user's returned something that would do its work later."""


FATAL = (KeyboardInterrupt, SystemExit, NotRun)
"""These are not the fault of a message, and the loop cannot go on. Any other fails a message."""


def has_run(name: str, result: object) -> None:
    """Refuse a ``result`` that is an awaitable or a generator: the work in it has not been done."""
    if isinstance(result, Awaitable | Generator | AsyncGenerator):
        if isinstance(result, Coroutine):
            result.close()  # Python would otherwise warn about the same mistake again.
        raise NotRun(
            f"{name} returned a {type(result).__name__} and so has not done its work; "
            "use a plain function, or call asyncio.run() inside one"
        )


def function(name: str, value: object, wording: str = "callable") -> None:
    """Refuse a ``value`` that cannot be called, or that a call would not run."""
    import inspect

    if not callable(value):
        raise TypeError(f"{name} must be {wording}, not {type(value).__name__}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(value) for is_lazy in lazy):
        raise TypeError(f"{name} must be a plain function: calling this one would not run it")
