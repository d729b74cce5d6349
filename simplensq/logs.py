"""The ``simplensq`` logger.

Importing ``logging`` is a sixth of a short publisher's whole run. Until the program has imported
it, no handler can exist and no record would go anywhere, so nothing is lost by waiting for that.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from logging import Logger


@cache
def _logger() -> Logger:
    import logging

    logger = logging.getLogger("simplensq")
    logger.addHandler(logging.NullHandler())
    return logger


class _Log:
    def __getattr__(self, method: str) -> Any:
        return getattr(_logger(), method) if "logging" in sys.modules else _ignore


def _ignore(*args: object, **options: object) -> None:
    pass


log = cast("Logger", _Log())
