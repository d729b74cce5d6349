"""The clock for every deadline, timer and pause."""

import select
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

# freezegun replaces each module's reference to ``time.monotonic`` with a clock that stands still
# on some threads and runs on others. It does not look inside a partial.
# On Windows before Python 3.13, ``time.monotonic`` moves in steps of 15.6 ms. That is too coarse
# for flow control, which measures round trips.
monotonic: Callable[[], float] = partial(
    time.perf_counter if sys.platform == "win32" else time.monotonic
)


def sleep(seconds: float) -> None:
    """Pause, even in a ``__del__`` while Python exits. Windows then refuses ``time.sleep``."""
    if sys.platform == "win32" and sys.is_finalizing():
        silent, other_end = socket.socketpair()  # Python 3.15 refuses to wait on a lock too.
        with silent, other_end:
            select.select([silent], [], [], seconds)
    else:
        time.sleep(seconds)
