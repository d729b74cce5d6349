"""The ``simplensq`` logger.

It has no handler of its own, so Python writes its warnings and errors to standard error unless
the program configures logging. Importing ``logging`` is a sixth of a short publisher's whole run,
so that waits until there is a warning or until the program has imported it.
"""

from __future__ import annotations

import sys
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from logging import Logger

_BURST = 10  # Records of one kind that may come at once.
_INTERVAL = 10.0  # Seconds between records of one kind after that.


@cache
def _logger() -> Logger:
    import logging

    return logging.getLogger("simplensq")


class _LazyLogger:
    def __getattr__(self, method: str) -> Any:
        if method in ("debug", "info") and "logging" not in sys.modules:
            return _ignore
        return getattr(_logger(), method)


def _ignore(*args: object, **options: object) -> None:
    pass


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
        getattr(log, level)(template, *args, exc_info=cause)
