"""Flow control: the RDY count of each connection. Pure; the clock is passed in.

nsqd sends while a connection's in-flight count is below RDY, and keeps what it sends in a
buffer until that is full, a timer fires, or *in-flight reaches RDY*. So a large RDY is fast
and late, and RDY 1 is prompt and slow. Each connection, here a lane, switches between the two:

* A **narrow** lane has one free slot, so nsqd flushes each message at once. The free slot
  must follow every answer down: one slot too many, and the next message waits for the timer.
* A **wide** lane has its share of all that the loop can use.

A lane widens when its messages have been queueing. Their *lag*, our clock minus nsqd's stamp,
shows that: it is steady while we keep up and drifts when we do not, whatever the offset
between the clocks. A lane narrows when its free slots have gone unused for a round trip and a
millisecond, which also flushes the tail of a burst. A steady trickle needs no RDY at all.

Lowering RDY is never acknowledged, so a slot taken from one lane still counts as that lane's
*credit* for a short while before another lane may have it. When there are fewer slots than
lanes, they go round: wide lanes first, but each narrow one twice a second, or as often as
leaves half of the time to the wide ones.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

DRY = 0.0008  # Seconds of silence, on top of the round trip, that mean "nothing is waiting".
DRIFT = 0.001  # Seconds of change in lag that mean "messages are queueing".
BURST = 16  # So many messages in one read mean the same.
PROBE = 0.004  # More silence, for a single slot: it needs no flush, so there is no hurry.
SETTLE = 0.01  # How long nsqd may take to heed a lower RDY; as long again per 200 slots.
TURN = 0.025  # How long an idle lane keeps a scarce slot, when no lane is busy.
REST = 0.4  # How long a narrow lane may be passed over in favour of wide ones.
SHUT = 0.25  # How long a full lane keeps its RDY. Later, a timeout at nsqd would refill it.


class Demand(NamedTuple):
    """What the loop can take, beyond what it has been sent already."""

    room: int
    """The hard limit."""
    wanted: int
    """How many it could use soon."""
    hungry: bool
    """It is waiting for a message now."""
    brisk: bool
    """It is quick enough for a spare message from each narrow lane."""


class Lane:
    """What flow control knows about one connection."""

    def __init__(self, max_rdy: int, round_trip: float) -> None:
        self.max_rdy = max_rdy
        self.rdy = 0
        """What nsqd must be told, *before* any answer that ``in_flight`` already allows for."""
        self.in_flight = 0
        """Messages received and not answered. Its owner keeps this up to date."""
        self.slots = 0
        """How many more messages have been asked for."""
        self.credit = 0
        """How many more may come: the slots, and any taken back too lately to be sure of."""
        self.wide = True  # Until it is seen to be empty.
        self.pinned_until = -math.inf
        """Until then it keeps its slot, though others wait for one."""
        self._round_trip = round_trip
        self.patience = DRY + 1.5 * round_trip
        self._baseline: float | None = None
        self._quiet_since = -math.inf
        self._served_at = -math.inf
        self._asked_at: float | None = None
        self._settles_at = math.inf
        self._overdrawn = False
        self.has_delivered = False
        self._grant = 0

    def arrived(self, now: float, count: int, lag: float) -> None:
        """Note ``count`` new messages, the last of which has this ``lag``."""
        if self._asked_at is not None and now - self._asked_at < self._round_trip:
            self._round_trip = now - self._asked_at
            self.patience = DRY + 1.5 * self._round_trip
        self._asked_at = None
        self.has_delivered = True
        self._quiet_since = now
        self._overdrawn = count > self.credit
        self.slots = max(self.slots - count, 0)
        self.credit = max(self.credit - count, 0)
        if self._baseline is None:
            self._baseline = lag
        if count >= BURST or abs(lag - self._baseline) > DRIFT:
            self.wide = True

    def _review(self, now: float) -> None:
        if now >= self._settles_at:
            self.credit, self._settles_at = self.slots, math.inf
        if self.slots:
            self._served_at = now
            if self.wide and now >= self._turn_ends(busy=True):
                self.wide, self._baseline = False, None

    def _claims_slot(self, now: float, demand: Demand) -> bool:
        """Tell whether the lane needs a first slot. One whose answers will free some does not."""
        return self.in_flight < self.max_rdy and (
            demand.hungry
            or (demand.brisk and (self.in_flight < (self.rdy or 1) or now > self._served_at + REST))
        )

    def _turn_ends(self, busy: bool) -> float:
        patience = self.patience + PROBE if self.slots == 1 else self.patience
        return self._quiet_since + (patience if busy else max(patience, TURN))

    def _set_slots(self, now: float, slots: int) -> None:
        if slots < self.slots:
            self._settles_at = now + self.patience + SETTLE * (1 + self.credit / 200)
        elif slots and not self.slots:
            self._quiet_since = self._served_at = now
            self._asked_at = None if self.credit else now
        self.slots = slots
        self.credit = max(self.credit, slots)
        if slots:
            self.rdy = self.in_flight + slots
        elif self.rdy > self.in_flight or self._overdrawn or now > self._served_at + SHUT:
            self.rdy = 0
        self._overdrawn = False


def plan(lanes: Collection[Lane], now: float, demand: Demand) -> float:
    """Set the ``rdy`` of every lane; return when to plan again if nothing happens before."""
    busy = False
    unpromised = demand.room
    sweep = 0.0  # How long one slot takes to visit every narrow lane.
    for lane in lanes:
        lane._review(now)
        busy |= lane.wide
        unpromised -= lane.credit
        sweep += 0 if lane.wide else 2 * lane.patience + PROBE + SETTLE
    rest = max(REST, 2 * sweep / max(demand.room, 1))

    def precedence(lane: Lane) -> float:
        if lane.slots and (now < lane._turn_ends(busy) or now < lane.pinned_until):
            return -math.inf
        if lane.credit and not lane.slots:  # Were it given its slot back, no other could have it.
            return math.inf
        return max(lane._served_at, -1e9) + (0 if lane.wide else rest)

    queue = sorted(lanes, key=precedence)
    scarce = _deal(queue, now, demand)

    due = math.inf
    for lane in queue:
        extra = min(max(lane._grant - lane.credit, 0), max(unpromised, 0))
        unpromised -= extra
        lane._set_slots(now, min(lane._grant, lane.credit + extra))
        if lane._settles_at < due:
            due = lane._settles_at
        if lane.slots and (lane.wide or scarce) and now < (ends := lane._turn_ends(busy)) < due:
            due = ends
    return due


def _deal(queue: Sequence[Lane], now: float, demand: Demand) -> bool:
    """Give each lane a first slot, then share out the rest. Tell whether any lane went short."""
    room, wanted, scarce = demand.room, demand.wanted, False
    wide = [lane for lane in queue if lane.wide]
    # Each lane found empty lets one more new one be tried, so a first sweep of many is quick.
    scouts = len(queue) - len(wide)
    for lane in queue:
        lane._grant = 0
        if not lane._claims_slot(now, demand):
            continue
        if lane.wide and wanted <= 0:
            if lane.has_delivered or scouts <= 0:
                continue
            scouts -= 1
        if room <= 0:
            scarce = True
            continue
        lane._grant = 1
        room -= 1
        wanted -= lane.wide
    if wide and (spare := min(room, wanted)) > 0:
        _level(wide, spare)
    return scarce


def _level(lanes: list[Lane], spare: int) -> None:
    """Raise the least loaded lanes to one RDY, which then holds steady as messages flow."""
    lanes.sort(key=attrgetter("in_flight"))
    total = spare + sum(lane.in_flight + lane._grant for lane in lanes)
    while (load := lanes[-1].in_flight + lanes[-1]._grant) > (level := total // len(lanes)):
        total -= load
        lanes.pop()
    for lane in lanes:
        more = min(min(level, lane.max_rdy) - lane.in_flight - lane._grant, spare)
        if more > 0:
            lane._grant += more
            spare -= more
