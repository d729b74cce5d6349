"""Telling each waiting loop whether to go on, to end or to raise. It runs on the pump."""

from __future__ import annotations

import math
from collections.abc import Sequence

from simplensq.consuming.appetite import Appetite
from simplensq.consuming.inbox import Inbox, Seat
from simplensq.consuming.link import Link
from simplensq.consuming.options import Options
from simplensq.consuming.roster import Roster
from simplensq.consuming.watches import IdleWatch
from simplensq.logs import log

_STALL = 1.0


class Usher:
    def __init__(
        self, options: Options, inbox: Inbox, appetite: Appetite, roster: Roster, timeout: float
    ) -> None:
        self._options = options
        self._inbox = inbox
        self._appetite = appetite
        self._roster = roster
        self._idle: IdleWatch | None = None
        if options.idle_timeout is not None:
            self._idle = IdleWatch(roster, options.idle_timeout, timeout)
        self._stalled_at: float | None = None
        self._has_warned = False

    def attend(self, now: float, seats: Sequence[Seat], links: Sequence[Link]) -> float:
        """Wake the loops for which there is news; return when to look again."""
        inbox = self._inbox
        waiting = [seat for seat in seats if seat.wants]
        if not waiting:
            return self._reset()
        if inbox.stopped or self._appetite.limit_reached():
            self._dismiss(waiting, False)
        elif inbox.count:
            for seat in waiting[: inbox.count]:
                seat.wake(True)
        elif self._roster.failure:
            self._dismiss(waiting, self._roster.failure)
        elif not self._appetite.allowance(now):
            self._dismiss([seat for seat in waiting if seat.batch], None)
            self._reset()
            return max(self._appetite.throttle.resumes_at, now + 0.02)
        elif links and not any(link.lane.credit for link in links):
            return self._attend_stall(now, waiting, links)
        elif self._idle and sum(not seat.batch for seat in waiting) >= min(
            inbox.quorum, len(seats)
        ):
            self._stalled_at = None
            if not (verdict := self._idle.verdict(now, links)):
                return self._idle.due
            self._dismiss(waiting, verdict if isinstance(verdict, Exception) else False)
        return self._reset()

    def _attend_stall(self, now: float, waiting: Sequence[Seat], links: Sequence[Link]) -> float:
        """Nothing can come until something is answered."""
        stalled_at = self._stalled_at or now
        self._reset()
        self._stalled_at = stalled_at
        self._dismiss([seat for seat in waiting if seat.batch], None)
        if now < stalled_at + _STALL:
            return now + 0.001  # Other threads may be answering, and each answer frees a slot.
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "the loop is stalled: %d unanswered messages fill max_in_flight (%d) or nsqd's "
                "--max-rdy-count; finish or requeue each message",
                sum(link.lane.in_flight for link in links),
                self._options.max_in_flight,
            )
        return math.inf

    def _dismiss(self, seats: Sequence[Seat], verdict: bool | Exception | None) -> None:
        for seat in seats:
            # A part batch is handed over first; its loop hears the verdict when it comes back.
            seat.wake(None if seat.batch else verdict)

    def _reset(self) -> float:
        self._stalled_at = None
        if self._idle:
            self._idle.reset()
        return math.inf
