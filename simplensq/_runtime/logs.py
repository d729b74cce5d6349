"""The ``simplensq`` logger.

It has no handler of its own, so Python writes its warnings and errors to standard error unless
the program configures logging. Importing ``logging`` is a sixth of a short publisher's whole run,
so that waits until there is a warning or until the program has imported it.

A log handler may publish. What is logged during that call would come back to the handler, without
end or into its lock, so warnings and errors go straight to standard error and the rest is dropped.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from simplensq._runtime import hosts, lazy
from simplensq._runtime.clock import monotonic

if TYPE_CHECKING:
    from logging import Logger

_BURST = 10  # Records of one kind that may come at once.
_INTERVAL = 10.0  # Seconds between records of one kind after that.


on_load: list[Callable[[], object]] = []
"""These are called before the first record, so the command line need not import logging early."""


@cache
def _logger() -> Logger:
    logger: Logger = lazy.import_module("logging").getLogger("simplensq")
    while on_load:
        on_load.pop()()
    return logger


@cache
def _logger_without_handlers() -> Logger:
    logger: Logger = lazy.import_module("logging").Logger("simplensq", "WARNING")
    return logger


class _LazyLogger:
    def __getattr__(self, method: str) -> Any:
        if method in ("debug", "info") and not hasattr(sys.modules.get("logging"), "shutdown"):
            return _ignore  # The program has not imported logging, or not yet all of it.
        is_nested = hosts.is_in_log_handler()
        try:
            return getattr(_logger_without_handlers() if is_nested else _logger(), method)
        except ImportError:  # Python is exiting.
            return _print


def _ignore(*args: object, **options: object) -> None:
    pass


def _print(template: str, *args: object, **options: object) -> None:
    print(template % args if args else template, file=sys.stderr)


log = cast("Logger", _LazyLogger())


class RateLimitedLog:
    """Logs what can happen once for each message, without flooding the log.

    Records are of one kind if they have the same template and the same type of exception. Those
    beyond the rate are logged at DEBUG level, and the next one within it says how many there were.
    """

    def __init__(self) -> None:
        self._kinds: dict[object, tuple[float, int]] = {}  # When the burst is whole again; skips.

    def warning(self, template: str, *args: object) -> None:
        self._log("warning", template, args, None)

    def error(self, template: str, *args: object, cause: BaseException | None = None) -> None:
        self._log("error", template, args, cause)

    def _log(
        self, level: str, template: str, args: tuple[object, ...], cause: BaseException | None
    ) -> None:
        now, kind = monotonic(), (template, type(cause))
        refilled_at, skipped = self._kinds.get(kind, (now, 0))
        if refilled_at - now > (_BURST - 1) * _INTERVAL:
            self._kinds[kind] = refilled_at, skipped + 1
            level = "debug"
        else:
            self._kinds[kind] = max(refilled_at, now) + _INTERVAL, 0
            if skipped:
                template += f" ({skipped} more like this were logged at DEBUG level)"
        getattr(log, level)(template, *args, exc_info=cause, stacklevel=3)  # Name the caller.
