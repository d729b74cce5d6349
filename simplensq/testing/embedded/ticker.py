"""A repeating timer on the running loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Ticker:
    """Calls ``action`` every ``interval`` seconds until it is cancelled."""

    def __init__(self, interval: float, action: Callable[[], None]) -> None:
        self._interval = interval
        self._action = action
        self._arm()

    def cancel(self) -> None:
        self._timer.cancel()

    def _arm(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def _tick(self) -> None:
        self._arm()
        self._action()
