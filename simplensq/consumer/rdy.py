"""The RDY count of each connection. The rules are pure, and the clock is passed in.

nsqd sends on a connection while its in-flight count is below RDY. The difference is the number
of *free slots*. nsqd keeps what it sends in an output buffer, and flushes that when it is full,
on a timer of 25 ms, or when the last free slot is used. So the free slots decide how many messages
come in one read, and how long the first of them waits.

**Size.** A connection gets as many free slots as messages arrive in a few milliseconds. That is one
slot for a trickle, and thousands for a backlog. If the slots do not fill in time, all but one are
taken back, which makes nsqd flush, and the connection is *idle*. With many busy connections, the
timers alone would cause more reads than that, so the connections are then read together.

**Sharing.** Connections that are short of slots wait in a queue, where those that were last found
idle come later. The slot of an idle connection is unlikely to be used soon, so it counts against
``max_in_flight`` but not against what the loop wants. When there are fewer slots than connections,
idle connections pass them on. nsqd does not acknowledge a lower RDY, so a slot that was taken back
stays *promised* for a moment before another connection may have it.

**nsqd's own count.** It can be higher than ours, and with one free slot any difference stops
delivery. A message that has timed out counts until nsqd notices, so RDY allows for it for a while.
To find any other difference, a silent connection is *probed*: RDY goes up in steps, and comes down
again. If that brings a message, the connection must be replaced, as nothing else resets the count.
"""

from __future__ import annotations

import math
from operator import attrgetter
from typing import NamedTuple

from simplensq.wire.commands import LATEST_SCAN

BATCH_TIME = 0.0032  # Seconds of arrivals that make one read.
FLUSH_TIMER = 0.025  # nsqd flushes this often anyway.
SETTLE = 0.01  # Seconds that nsqd may take to obey a lower RDY, and as many again per 1000 slots.
IDLE_TURN = 0.025  # Seconds that an idle connection keeps a scarce slot, if no other is busy.
IDLE_REST = 0.4  # Seconds that an idle connection may be passed over in favour of busy ones.
LONGEST_CAP = 0.25  # Seconds that a size may stay capped after its slots did not fill.
BACKLOG_SHARE = 500  # Backlogs take turns with this many slots, as small reads cost more.

_LONGEST_STRETCH = FLUSH_TIMER / BATCH_TIME
_MEMORY = 8  # The arrival rate is averaged over this many reads.
_FEW = 8  # Fewer slots than this fill unevenly, so they get more time.
_MANY = 16  # So many that come at once show a backlog, although slots are left.
_PROBE_GROWTH = 8


def growth(delay: float) -> float:
    """Return by what factor fetching may grow in one round trip of ``delay`` seconds.

    Each step costs a round trip. That is long if nsqd is far away or other threads hold the GIL.
    """
    return min(max(delay / 0.004, 4), 16)


class Demand(NamedTuple):
    """What the subscription can take, beyond what it has received."""

    room: int
    """No more messages than this may come."""
    wanted: int
    """The loop could use this many soon."""
    is_waiting: bool
    """The loop has nothing to work on."""
    is_quick: bool
    """The loop could take a message from every connection, so idle ones may keep their slots."""
    least_slots: int
    """What an idle connection keeps, where there is room."""


class Window:
    """The flow control of one connection. Only :class:`Allocator` changes it."""

    def __init__(self, max_rdy: int, round_trip: float) -> None:
        self.max_rdy = max_rdy
        self.round_trip = round_trip
        self.rdy = 0
        """The count that nsqd must be told."""
        self.in_flight = 0
        """Messages that were received and have not been acknowledged or timed out."""
        self.slots = 0
        self.promised = 0
        """The slots, and any that were taken back too recently to be sure of."""
        self.is_idle = False
        self.is_miscounted = False
        """There is a sign that nsqd counts more in flight than we do."""
        self.is_pinned = False
        """It keeps its slot although other connections are waiting for one."""
        self.may_still_deliver = False
        """A message may have been on its way when the window was removed."""
        self.received = 0
        self.opened_at = -math.inf
        """When its present slots began to fill."""
        self.probed_at = -math.inf
        """When a message or a probe last showed that nsqd could send."""
        self.wants_probe = False

        self._size = 0.0  # How many messages arrive in BATCH_TIME, plus the delay.
        self._target = 1
        self._patience = 0.0
        self._quick_fills = 0
        self._filled = self._to_fill = 0  # nsqd's timer can split one fill into several reads.
        self._asked_at = self._queued_at = -math.inf
        self._was_idle = False
        self._settles_at = math.inf
        self._unsure = 0  # Messages that nsqd may count as in flight, and we do not.
        self._unsure_until = -math.inf
        self._probe_slots: int | None = None
        self._probe_step_ends = math.inf
        self._flushed_at = -math.inf
        self._cap = 1
        self._capped_until = -math.inf
        self._cap_time = 0.0

    @property
    def has_backlog(self) -> bool:
        """Tell whether messages are waiting: its slots have filled at once, twice running."""
        return self._quick_fills > 1

    def _measure(self, now: float, count: int, delay: float) -> None:
        """Update the size from ``count`` messages that came in one read."""
        elapsed, batch_time = min(now - self.opened_at, 60), BATCH_TIME + 2 * delay
        memory = _MEMORY * batch_time
        self._size = (self._size * memory + count * batch_time) / (memory + elapsed)
        if not self._filled:
            self._to_fill = min(self.slots, _MANY)
        self._filled += count
        if elapsed > 1.5 * delay + 0.0001:
            self._quick_fills = self._filled = 0
        elif self._filled >= self._to_fill:
            self._quick_fills += 1
            if self.has_backlog:
                self._size = max(self._size, min(growth(delay) * self._filled, self.max_rdy))
            self._filled = 0
        if self.is_idle and now < self._flushed_at + BATCH_TIME + delay:
            self._cap_size(now, count)

    def _cap_size(self, now: float, count: int) -> None:
        """Ask for no more than ``count`` for a while, as these messages waited in vain for more.

        The publisher may be waiting for replies to them. Then this happens again as soon as the
        cap is lifted, and each cap lasts longer than the one before.
        """
        if now >= self._capped_until:
            is_repeat = now < self._capped_until + 2 * self._patience
            self._cap_time = min(4 * self._cap_time, LONGEST_CAP) if is_repeat else BATCH_TIME
            self._cap, self._capped_until = count, now + self._cap_time


class Allocator:
    """Shares slots among the connections of one subscription. It is the only writer of RDY.

    Its work on each call depends on the connections that are active, not on those that are idle.
    """

    def __init__(self) -> None:
        self.delay = 0.0
        """Seconds from deciding to ask for messages until they have been read, at most."""
        self.due = math.inf
        """When to call ``plan`` again, if nothing happens before."""
        self.next_read_at = -math.inf
        """No connection is worth reading before this."""
        self.is_blocked = False
        """Some connection cannot get a slot until a message is acknowledged."""
        self.has_been_idle = False
        """Some connection has been found empty."""
        self._least_slots = 1
        self._round_trip = self.lag = 0.0
        # Dicts serve as ordered sets.
        self.windows: dict[Window, None] = {}
        self._queue: dict[Window, None] = {}  # They have fewer slots than their target.
        self._filling: dict[Window, None] = {}  # They have slots that are expected to fill.
        self._idle: dict[Window, None] = {}  # They have slots that are not.
        self._timed: dict[Window, None] = {}  # They have promises to settle, or a probe to make.
        self._changed: dict[Window, None] = {}
        self._slots = self._promised = self._expected = 0
        self._total_size = 0.0

    @property
    def is_short(self) -> bool:
        """Tell whether some connection would get more slots if the loop wanted more."""
        return bool(self._queue)

    def add(self, window: Window) -> None:
        self.windows[window] = self._queue[window] = None
        self._round_trip = max(self._round_trip, window.round_trip)

    def remove(self, window: Window, now: float) -> None:
        """Set its RDY to 0 for good. Its counts are still kept up to date."""
        if window in self.windows:
            has_been_empty = window.is_idle and not window.received
            window.may_still_deliver = window.promised > 0 and not has_been_empty
            self._set_slots(window, now, 0)
            self._promised -= window.promised
            self._total_size -= window._size
            window.rdy = window.promised = 0
            for group in self.windows, self._queue, self._timed:
                group.pop(window, None)
            self._update_round_trip()

    def received(self, window: Window, now: float, count: int) -> None:
        window.in_flight += count
        window.received += count
        if window not in self.windows:
            return
        if window._probe_slots is not None:
            window.is_miscounted = True
        if count > window.promised:  # nsqd has freed the slots of messages that timed out.
            window._unsure = max(window._unsure - (count - window.promised), 0)
        window.probed_at, window.wants_probe, window._probe_slots = now, False, None
        if now - window._asked_at < window.round_trip:  # A busy process makes handshakes look slow.
            window.round_trip = now - window._asked_at
            self._update_round_trip()
        window._asked_at = -math.inf
        delay = window.round_trip + 2 * self.lag
        window._was_idle = now > window.opened_at + window._patience
        self._total_size -= window._size
        window._measure(now, count, delay)
        self._total_size += window._size

        # With several busy connections, the subscription as a whole still reads every BATCH_TIME.
        size = window._size
        stretch = 1 if window.has_backlog else min(self._total_size / size, _LONGEST_STRETCH)
        target = math.ceil(size * stretch) if size * stretch >= 2 else 1
        if now < window._capped_until:
            target = min(target, window._cap)
        window._target = target
        batches = 2 * stretch + (target < _FEW) if target > 1 else 1
        window._patience = batches * BATCH_TIME + 1.5 * delay

        used = min(count, window.promised)
        window.promised -= used
        self._promised -= used
        self._count_slots(window, max(window.slots - count, 0), is_idle=False)
        window.opened_at = window._queued_at = now
        self._queue[window] = None
        if len(self._filling) > _LONGEST_STRETCH and self.lag < BATCH_TIME:
            # The least slots are for messages that must not wait, and the others must not run out.
            collecting = self._expected - self._least_slots * len(self._filling)
            if collecting > 2 * self._total_size:
                self.next_read_at = now + BATCH_TIME

    def acknowledged(self, window: Window, count: int) -> None:
        """Note that FIN or REQ is about to be sent for ``count`` messages."""
        window.in_flight -= count
        self._changed[window] = None

    def allow_for(self, window: Window, now: float) -> None:
        """Note that nsqd may still count a message that we have dropped."""
        window._unsure += 1
        window._unsure_until = now + LATEST_SCAN

    def acknowledged_late(self, window: Window) -> None:
        """Note that nsqd will no longer count one of the messages that timed out."""
        window._unsure = max(window._unsure - 1, 0)
        self._changed[window] = None

    def mark_miscounted(self, window: Window) -> None:
        """Note a sign that nsqd may count more in flight than we do."""
        window.is_miscounted = True

    def probe(self, window: Window) -> None:
        """Probe the connection once it is idle. ``wants_probe`` is set until that is over."""
        if window.received:  # nsqd counts from zero on a new connection.
            window.wants_probe = True
            self._timed[window] = None

    def review(self, window: Window, now: float) -> None:
        """Bring RDY up to date on a connection that has not changed for a while."""
        if now > window._unsure_until:
            window._unsure = 0
        if not window.slots:
            window.rdy = 0  # Otherwise a timeout would free a slot that nobody asked for.
        self._changed[window] = None

    def plan(self, now: float, demand: Demand, lag: float) -> dict[Window, None]:
        """Set ``rdy`` wherever it should change, and return the windows that may have changed.

        :param lag: Seconds that a turn of the I/O loop takes.
        """
        self.lag, self.delay = lag, self._round_trip + 2 * lag
        self.due, self.is_blocked = math.inf, False
        least = demand.least_slots
        if least > self._least_slots:
            self._queue.update(self.windows)
        self._least_slots = least
        if least > 1:
            least = max(min(least, demand.room // (2 * len(self.windows) or 1)), 1)

        if self._slots > (demand.room if demand.wanted > 0 or demand.is_quick else 0):
            for window in [*self._filling, *self._idle]:
                self._take_back(window, now)
        for window in [w for w in self._filling if now >= w.opened_at + w._patience]:
            self._mark_idle(window, now, least)
        if self._timed:
            self._settle_and_probe(now)
        if self._queue:
            self._grant(now, demand, least)
        for window in self._filling:
            # A single slot needs no flush, so its deadline matters only if it changes a plan.
            is_news = self._queue or window.wants_probe or not self.has_been_idle
            if window.slots > least or is_news:
                self.due = min(self.due, window.opened_at + window._patience)
        for window in self._timed:
            self.due = min(self.due, window._settles_at)

        changed, self._changed = self._changed, {}
        for window in changed:
            if window.slots:
                unsure = window._unsure + (window._probe_slots or 0)
                window.rdy = min(window.in_flight + window.slots + unsure, window.max_rdy)
            elif window.rdy != window.in_flight:  # A full window needs no command to stay shut.
                window.rdy = 0
        return changed

    def _update_round_trip(self) -> None:
        self._round_trip = max((window.round_trip for window in self.windows), default=0)

    def _grant(self, now: float, demand: Demand, least: int) -> None:
        queue = [*self._queue]
        spare = demand.wanted - self._expected
        share = min(demand.wanted, demand.room) // (len(self.windows) - len(self._idle) or 1) or 1
        if spare > 0 and not demand.is_quick:
            spare += len(self._idle) // 2  # The search for a message speeds up as it goes.
        if len(queue) > 1:
            queue.sort(key=attrgetter("_queued_at"))
            if demand.room < len(self.windows) or not demand.is_quick:
                self._put_idle_last(queue, demand.room)
        for window in queue:
            if window.in_flight >= window.max_rdy or demand.room <= 0:
                self.is_blocked = not self._expected
                continue
            most = max(share, least, BACKLOG_SHARE if window.has_backlog else 1)
            target = min(max(window._target, least), window.max_rdy - window.in_flight, most)
            unpromised = max(demand.room - self._promised, 0) + window.promised - window.slots
            more = min(target - window.slots, spare, unpromised, demand.room - self._slots)
            if more > 0:
                self._set_slots(window, now, window.slots + more)
                spare -= more
            if window.slots >= target:
                del self._queue[window]
            elif not window.slots and spare > 0:
                if demand.is_waiting and not self._expected:
                    self._pass_on_idle_slots(now, is_urgent=not window._was_idle)
                break
        if self._expected:
            self.is_blocked = False

    def _put_idle_last(self, queue: list[Window], room: int) -> None:
        """Leave at least half of the time to busy connections, however many are idle."""
        visit = BATCH_TIME + SETTLE + 3 * self.delay
        rest = max(IDLE_REST, 2 * visit * len(self.windows) / max(room, 1))
        queue.sort(key=lambda window: window._queued_at + rest * window._was_idle)

    def _pass_on_idle_slots(self, now: float, is_urgent: bool) -> None:
        needed = sum(not window.promised for window in self._queue) - (self._promised - self._slots)
        for window in [w for w in self._idle if not (w.is_pinned or w.wants_probe)][:needed]:
            turn_ends = window.opened_at + (0 if is_urgent else IDLE_TURN)
            if now >= turn_ends:
                self._take_back(window, now)
            else:
                self.due = min(self.due, turn_ends)

    def _mark_idle(self, window: Window, now: float, least: int) -> None:
        if window.slots > least:
            window._flushed_at = now
            self._set_slots(window, now, least)
        self._count_slots(window, window.slots, is_idle=True)
        window._target, window._quick_fills = 1, 0
        if not self.has_been_idle:
            self.has_been_idle, self.due = True, now
        self._total_size -= window._size / 2
        window._size /= 2
        if window.slots >= least:
            self._queue.pop(window, None)

    def _take_back(self, window: Window, now: float) -> None:
        window._was_idle = window.is_idle
        window._queued_at, window._probe_slots = now, None
        self._set_slots(window, now, 0)
        self._queue[window] = None

    def _settle_and_probe(self, now: float) -> None:
        for window in [*self._timed]:
            if now >= window._settles_at:
                self._promised -= window.promised - window.slots
                window.promised, window._settles_at = window.slots, math.inf
            if window.wants_probe and window.is_idle:
                self._step_probe(window, now)
            if not window.wants_probe and window._settles_at == math.inf:
                del self._timed[window]

    def _step_probe(self, window: Window, now: float) -> None:
        """Add more and more slots, then none, so that nsqd flushes whatever they brought."""
        extra = window._probe_slots
        if extra is None or now >= window._probe_step_ends:
            if extra is None:
                window._probe_slots = 1
            elif extra == 0:
                window.probed_at, window.wants_probe, window._probe_slots = now, False, None
                self.due = now
                return
            elif extra >= min(window.received, window.max_rdy):
                window._probe_slots = 0
            else:
                window._probe_slots = extra * _PROBE_GROWTH
            window._probe_step_ends = now + BATCH_TIME + 1.5 * self.delay
            self._changed[window] = None
        self.due = min(self.due, window._probe_step_ends)

    def _set_slots(self, window: Window, now: float, slots: int) -> None:
        if slots < window.slots:
            window._settles_at = now + 1.5 * self.delay + SETTLE * (1 + window.promised / 1000)
            self._timed[window] = None
        elif slots > window.promised:
            if not window.promised:
                window._asked_at = now
            self._promised += slots - window.promised
            window.promised = slots
        if slots and not window.slots:
            window.opened_at = now
            window._patience = window._patience or BATCH_TIME + 1.5 * self.delay
        self._count_slots(window, slots, is_idle=window.is_idle and slots > 0)

    def _count_slots(self, window: Window, slots: int, is_idle: bool) -> None:
        """Set a window's slots, and keep the groups and the totals in step."""
        if window.is_idle:
            del self._idle[window]
        elif window.slots:
            del self._filling[window]
            self._expected -= window.slots
        self._slots += slots - window.slots
        window.slots, window.is_idle = slots, is_idle
        if is_idle:
            self._idle[window] = None
        elif slots:
            self._filling[window] = None
            self._expected += slots
        self._changed[window] = None
