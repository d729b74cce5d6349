"""How long the I/O thread takes to react, and keeping that short beside busy threads.

A thread that wants the GIL waits in a queue. Its wait times out every 5 ms, and it then joins the
back of the queue. If those timeouts fall just before each switch, two busy threads pass the GIL
between them, and the I/O thread can go without it for more than a second.

Linux lets a thread ask for its own timeouts to be a little late, which is called timer slack. With
that, the I/O thread keeps its place in the queue. The slack also delays its timers, so it is used
only while other threads are busy. No thread of the user's is changed.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from simplensq import threads

GIL_CONTENTION = 0.02  # A turn takes this many seconds only if it waits for other threads.

_NO_CONTENTION = 0.002
_LONGEST = 0.2
_SLACK_NS = 5_000_000


class Lag:
    """It belongs to one I/O thread."""

    def __init__(self) -> None:
        self.mean = 0.0
        """The seconds from a wake-up to the end of its turns, waits for the GIL included."""
        self._has_slack = False

    def record(self, seconds: float) -> None:
        seconds = min(seconds, _LONGEST)
        # Waits for the GIL are uneven: a few short ones do not show that they are over.
        self.mean += (seconds - self.mean) / (16 if seconds < self.mean else 4)
        needs_slack = seconds > GIL_CONTENTION or (self._has_slack and self.mean > _NO_CONTENTION)
        if needs_slack != self._has_slack:
            self._has_slack = needs_slack
            _set_timer_slack(_SLACK_NS if needs_slack else 0)


def _set_timer_slack(nanoseconds: int) -> None:
    """Set it for this thread, if the system allows that. Zero restores the default."""
    if sys.platform != "linux" or threads.is_green():
        return
    with suppress(OSError):
        thread_id = os.path.basename(os.readlink("/proc/thread-self"))
        descriptor = os.open(f"/proc/{thread_id}/timerslack_ns", os.O_WRONLY)
        try:
            os.write(descriptor, b"%d" % nanoseconds)  # ``open`` would give up the GIL more often.
        finally:
            os.close(descriptor)
