"""The RDY count of each connection. The rules are pure, and the clock is passed in.

``window_size`` says how many free slots each connection could use, and this module shares out
those that the subscription can afford. If a connection's slots do not fill in time, all but one
are taken back, which makes nsqd flush, and the connection is *idle*.

Connections that are short of slots wait in a queue, where those that were last found idle come
later. The slot of an idle connection is unlikely to be used soon, so it counts against
``max_in_flight`` but not against what the loop wants. When there are fewer slots than connections,
idle connections pass them on. nsqd does not acknowledge a lower RDY, so a slot that was taken back
stays *promised* for a round trip before another connection may have it.
"""

from __future__ import annotations

import math
from operator import attrgetter

from simplensq._consumer.probe import Probe
from simplensq._consumer.window_size import BATCH_TIME, JITTER, WindowSize

_SETTLE = 0.01  # Seconds that nsqd may take to obey a lower RDY.
_SETTLE_EACH = 1e-5  # Seconds more for each slot, as nsqd may be filling them first.
_IDLE_TURN = 0.025  # Seconds that an idle connection keeps a scarce slot, if no other is busy.
_IDLE_REST = 0.4  # Seconds that an idle connection may be passed over in favour of busy ones.
# Small reads cost more CPU, so backlogs on nearby nodes take turns with larger shares. Far away,
# slots that are left on a node which has run empty would be missed for too long.
_NEAR_SHARE = 0.1  # Such a share is what the connection brings in so many seconds.
_LARGEST_SHARE = 500  # Each node that runs empty keeps its share from the others for a while.
_LONGEST_GAP = 60.0  # Seconds. A longer gap between messages says no more about their rate.


class Window:
    """The slots of one connection. Only :class:`Allocator` sets its fields."""

    def __init__(self, max_rdy: int, size: WindowSize) -> None:
        self.max_rdy = max_rdy
        self.size = size
        self.probe = Probe()
        self.rdy = 0
        """The count that nsqd must be told."""
        self.in_flight = 0
        """Messages that were received and have not been acknowledged or timed out."""
        self.received = 0
        self.slots = 0
        self.promised = 0
        """The slots, and any that were taken back too recently to be sure of."""
        self.settles_at = math.inf
        """When those that were taken back stop being promised."""
        self.is_idle = False
        self.was_idle = False
        """It was idle before it last entered the queue."""
        self.is_pinned = False
        """It keeps its slot although other connections are waiting for one."""
        self.may_still_deliver = False
        """A message may have been on its way when the window was removed."""
        self.opened_at = -math.inf
        """When its present slots began to fill."""
        self.silent_since = -math.inf
        """The same, or when part of a message has come since."""
        self.queued_at = -math.inf


class Allocator:
    """Shares slots among the connections of one subscription. It is the only writer of RDY.

    Its work on each call depends on the connections that are active, not on those that are idle.
    """

    def __init__(self) -> None:
        self.round_trip = 0.0
        """The longest of any connection."""
        self.due = math.inf
        """When to call ``plan`` again, if nothing happens before."""
        self.is_blocked = False
        """Some connection cannot get a slot until a message is acknowledged."""
        self.has_been_idle = False
        """Some connection has been found empty."""
        self._least_slots, self._negligible = 1, 0.0
        # Dicts serve as ordered sets.
        self.windows: dict[Window, None] = {}
        self.short: dict[Window, None] = {}
        """They have fewer slots than their target, and would get more if the loop wanted more."""
        self._filling: dict[Window, None] = {}  # They have slots that are expected to fill.
        self._idle: dict[Window, None] = {}  # They have slots that are not.
        self._timed: dict[Window, None] = {}  # They have promises to settle, or a probe to make.
        self._changed: dict[Window, None] = {}
        self._slots = self._promised = self._expected = 0
        self._total_rate = 0.0

    def is_settled(self, now: float) -> bool:
        """Tell whether no message can be on its way."""
        return not self._slots and all(now >= w.settles_at for w in self._timed if w.promised)

    def add(self, window: Window) -> None:
        self.windows[window] = self.short[window] = None
        self.round_trip = max(self.round_trip, window.size.round_trip.seconds)

    def remove(self, window: Window, now: float) -> None:
        """Set its RDY to 0 for good. Its counts are still kept up to date."""
        if window in self.windows:
            has_been_empty = window.is_idle and not window.received
            window.may_still_deliver = window.promised > 0 and not has_been_empty
            self._set_slots(window, now, 0)
            self._promised -= window.promised
            self._total_rate -= window.size.rate
            window.rdy = window.promised = 0
            for group in self.windows, self.short, self._timed:
                group.pop(window, None)
            self._update_round_trip()

    def received(self, window: Window, now: float, count: int, age: float) -> None:
        """Note the messages of one read. ``age`` is that of the youngest, by any clock."""
        window.in_flight += count
        window.received += count
        if window not in self.windows:
            return
        size, probe = window.size, window.probe
        rate, round_trip = size.rate, size.round_trip.seconds
        if count > window.promised:
            probe.released(count - window.promised)
        probe.received(now)
        used = min(count, window.promised)
        window.promised -= used
        self._promised -= used

        elapsed, silence = min(now - window.opened_at, _LONGEST_GAP), now - window.silent_since
        window.was_idle = silence > size.patience
        size.received(now, count, age, elapsed, silence, window.promised)
        if window.is_idle:
            size.received_after_flush(now, count)
        self._total_rate = max(self._total_rate + size.rate - rate, size.rate)
        size.choose_target(now, self._total_rate)
        if size.round_trip.seconds != round_trip:
            self._update_round_trip()

        self._count_slots(window, max(window.slots - count, 0), is_idle=False)
        window.opened_at = window.silent_since = window.queued_at = now
        self.short[window] = None

    def received_part(self, window: Window, now: float) -> None:
        """Note that a message is on its way, as some of its bytes have come."""
        if window in self.windows:
            window.probe.received(now)
            window.silent_since = now
            if window.is_idle:
                self._count_slots(window, window.slots, is_idle=False)

    def acknowledged(self, window: Window, count: int) -> None:
        """Note that FIN or REQ is about to be sent for ``count`` messages."""
        window.in_flight -= count
        self._changed[window] = None

    def acknowledged_late(self, window: Window) -> None:
        """Note that nsqd will no longer count one of the messages that timed out."""
        window.probe.released(1)
        self._changed[window] = None

    def pin(self, window: Window, is_pinned: bool) -> None:
        window.is_pinned = is_pinned

    def probe(self, window: Window) -> None:
        """Probe the connection once it is idle."""
        if window.received:  # nsqd counts from zero on a new connection.
            window.probe.request()
            self._timed[window] = None

    def review(self, now: float) -> None:
        """Bring RDY up to date on connections that have not changed for a while."""
        for window in self.windows:
            window.probe.review(now)
            if not window.slots:
                window.rdy = 0  # Otherwise a timeout would free a slot that nobody asked for.
            self._changed[window] = None

    def plan(
        self,
        now: float,
        *,
        room: int,
        wanted: int,
        is_waiting: bool,
        is_quick: bool,
        least_slots: int,
        negligible: float,
    ) -> dict[Window, None]:
        """Set ``rdy`` wherever it should change, and return the windows that may have changed.

        :param room: No more messages than this may come.
        :param wanted: The loop could use this many soon, beyond those that it has.
        :param is_waiting: The loop has nothing to work on.
        :param is_quick: It could take a message from every connection, so idle ones keep a slot.
        :param least_slots: What an idle connection keeps, where there is room.
        :param negligible: Waiting so many seconds for each message would not slow the loop.
        """
        self.due, self.is_blocked, self._negligible = math.inf, False, negligible
        if least_slots > self._least_slots:
            self.short.update(self.windows)
        least = self._least_slots = least_slots
        if least > 1:
            least = max(min(least, room // (2 * len(self.windows) or 1)), 1)

        if self._slots > (room if wanted > 0 or is_quick else 0):
            for window in [*self._filling, *self._idle]:
                self._take_back(window, now)
        for window in [*self._filling]:
            if now >= window.silent_since + window.size.patience:
                self._mark_idle(window, now, least)
        if self._timed:
            self._settle_and_probe(now)
        if self.short:
            self._grant(now, room, wanted, is_waiting, is_quick, least)
        for window in self._filling:
            # A single slot needs no flush, so its deadline matters only if it changes a plan.
            is_news = self.short or window.probe.is_wanted or not self.has_been_idle
            if window.slots > least or is_news:
                self.due = min(self.due, window.silent_since + window.size.patience)
        for window in self._timed:
            self.due = min(self.due, window.settles_at, window.probe.due)

        changed, self._changed = self._changed, {}
        for window in changed:
            if window.slots:
                extra = window.probe.unsure + (window.probe.slots or 0)
                window.rdy = min(window.in_flight + window.slots + extra, window.max_rdy)
            elif window.rdy != window.in_flight:  # A full window needs no command to stay shut.
                window.rdy = 0
        return changed

    def _update_round_trip(self) -> None:
        self.round_trip = max((each.size.round_trip.seconds for each in self.windows), default=0)

    def _grant(
        self, now: float, room: int, wanted: int, is_waiting: bool, is_quick: bool, least: int
    ) -> None:
        queue = [*self.short]
        spare = wanted - self._expected
        budget = min(wanted, room)
        share = budget // (len(self.windows) - len(self._idle) or 1) or 1
        if len(queue) > 1:
            queue.sort(key=attrgetter("queued_at"))
            if room < len(self.windows) or not is_quick:
                self._put_idle_last(queue, room)
        if share < budget and any(window.size.target > share for window in queue):
            share = self._widen(share, budget)
        for window in queue:
            if window.in_flight >= window.max_rdy or room <= 0:
                self.is_blocked = not self._expected
                continue
            size = window.size
            most = max(share, least)
            if size.round_trip.least < BATCH_TIME:
                most = max(most, min(int(size.rate * _NEAR_SHARE), _LARGEST_SHARE, budget // 2))
            if size.slow_round > self._negligible and spare > 0:
                most, spare = max(most, 2), max(spare, 2 - window.slots)
            target = max(size.target, least)
            slots = min(target, most, window.max_rdy - window.in_flight)
            unpromised = max(room - self._promised, 0) + window.promised - window.slots
            more = min(slots - window.slots, spare, unpromised, room - self._slots)
            if more > 0:
                self._set_slots(window, now, window.slots + more)
                spare -= more
            if window.slots >= target:
                del self.short[window]
            elif not window.slots and spare > 0:
                if is_waiting and not self._expected:
                    self._pass_on_idle_slots(now, is_urgent=not window.was_idle)
                break
        if self._expected:
            self.is_blocked = False

    def _widen(self, share: int, budget: int) -> int:
        """Add to an equal share what the connections that need less leave over."""
        targets = [window.size.target for window in self.short | self._filling]
        small = [target for target in targets if target <= share]
        return max((budget - sum(small)) // (len(targets) - len(small)), share)

    def _put_idle_last(self, queue: list[Window], room: int) -> None:
        """Leave at least half of the time to busy connections, however many are idle."""
        visit = BATCH_TIME + _SETTLE + 3 * self.round_trip
        rest = max(_IDLE_REST, 2 * visit * len(self.windows) / max(room, 1))
        queue.sort(key=lambda window: window.queued_at + rest * window.was_idle)

    def _pass_on_idle_slots(self, now: float, is_urgent: bool) -> None:
        needed = sum(not window.promised for window in self.short) - (self._promised - self._slots)
        for window in [w for w in self._idle if not (w.is_pinned or w.probe.is_wanted)][:needed]:
            turn_ends = window.silent_since + (0 if is_urgent else _IDLE_TURN)
            if now >= turn_ends:
                self._take_back(window, now)
            else:
                self.due = min(self.due, turn_ends)

    def _mark_idle(self, window: Window, now: float, least: int) -> None:
        if window.slots > least:
            self._set_slots(window, now, least)
        self._count_slots(window, window.slots, is_idle=True)
        if not self.has_been_idle:
            self.has_been_idle, self.due = True, now
        rate = window.size.rate
        window.size.found_idle()
        self._total_rate += window.size.rate - rate
        if window.slots >= least:
            self.short.pop(window, None)

    def _take_back(self, window: Window, now: float) -> None:
        window.was_idle, window.queued_at = window.is_idle, now
        window.probe.interrupt()
        self._set_slots(window, now, 0)
        self.short[window] = None

    def _settle_and_probe(self, now: float) -> None:
        for window in [*self._timed]:
            probe = window.probe
            if now >= window.settles_at:
                self._promised -= window.promised - window.slots
                window.promised, window.settles_at = window.slots, math.inf
            if probe.is_wanted and window.is_idle and (probe.slots is None or now >= probe.due):
                seconds = BATCH_TIME + JITTER * window.size.round_trip.seconds
                probe.step(now, seconds, most=min(window.received, window.max_rdy))
                self._changed[window] = None
                if not probe.is_wanted:  # Other connections may be waiting for its slot.
                    self.due = now
            if not probe.is_wanted and window.settles_at == math.inf:
                del self._timed[window]

    def _set_slots(self, window: Window, now: float, slots: int) -> None:
        size = window.size
        if slots < window.slots:
            settling = JITTER * size.round_trip.seconds + _SETTLE + _SETTLE_EACH * window.promised
            window.settles_at, self._timed[window] = now + settling, None
            size.taken_back(now, slots)
        elif slots > window.slots:
            size.granted(now, slots)
            if not window.slots:
                window.opened_at = window.silent_since = now
            if slots > window.promised:
                self._promised += slots - window.promised
                window.promised = slots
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
