"""The two judgements that take time: "is it subscribed?" and "is the queue empty?"."""

from __future__ import annotations

import math
from collections.abc import Collection

from simplensq.consuming.link import Link
from simplensq.consuming.roster import Roster
from simplensq.errors import ConnectError

_GRACE = 0.3  # How long the slower servers may hold up subscribe(), once one has answered.
_AFTER_PING = 0.01  # nsqd answers commands and sends messages on separate threads.


class StartWatch:
    """Decides when ``subscribe`` returns."""

    def __init__(self, roster: Roster, timeout: float, now: float) -> None:
        self._roster = roster
        self._started_at = now
        self._deadline = self.due = now + timeout
        self._joined = -1

    def verdict(self, now: float) -> bool | Exception:
        """Return True once subscribed, False until then, or the error to raise."""
        roster = self._roster
        if roster.failure:
            return roster.failure
        if not roster.is_reachable():
            self._joined, self.due = -1, self._deadline
            return now >= self._deadline and roster.why_unreachable()
        if len(roster.joined) > self._joined:
            self._joined = len(roster.joined)
            self.due = min(now + max(_GRACE, now - self._started_at), self._deadline)
        return now >= self.due or roster.is_settled(self._started_at)


class IdleWatch:
    """Decides when ``idle_timeout`` has run out. Silence alone does not show an empty queue.

    Once the loop has waited that long, every lookupd is asked again, every lost node is dialled
    again, and every other must show that it is alive and has nothing to send.
    """

    def __init__(self, roster: Roster, idle_timeout: float, timeout: float) -> None:
        self._roster = roster
        self._idle_timeout = idle_timeout
        self._timeout = timeout
        self._pinged: dict[Link, float] = {}
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._state = (False, 0)
        self._checked_at: float | None = None
        while self._pinged:
            self._pinged.popitem()[0].lane.pinned_until = -math.inf
        self.due = math.inf

    def verdict(self, now: float, links: Collection[Link]) -> bool | Exception:
        """Call while the loop waits. Return True if it is idle, False if not yet, or an error."""
        roster = self._roster
        outage = self._outage()
        state = (outage is None, len(roster.joined))
        if self._since is None or state != self._state:
            self.reset()
            self._since, self._state = now, state
        self.due = self._since + self._idle_timeout
        if now < self.due:
            return False
        self.due = now + 0.02
        if self._checked_at is None:
            self._checked_at = now
            roster.hurry(now)
            self.due = now
            return False
        if not roster.is_settled(self._checked_at):
            return False
        if outage:
            return ConnectError(f"no nsqd could be reached for {now - self._since:.1f} s: {outage}")
        return sum(self._is_empty(link, now) for link in links) == len(links)

    def _is_empty(self, link: Link, now: float) -> bool:
        """A node has nothing if it answers a ping, and sends no message, while it has a slot."""
        lane = link.lane
        if link not in self._pinged and lane.slots:
            self._pinged[link] = self.due = now
            lane.pinned_until = now + self._timeout
            link.ping(lane.pinned_until)
        if link.heard_at <= self._pinged.get(link, math.inf):
            return False
        lane.pinned_until = min(lane.pinned_until, link.heard_at + _AFTER_PING)
        return now >= lane.pinned_until

    def _outage(self) -> str | None:
        roster = self._roster
        if not roster.is_reachable():
            return str(roster.why_unreachable())
        censuses = [listing.nodes for listing in roster.discovery.answers()]
        if roster.entries or None in censuses:
            return None
        # A node that is down and a topic that was deleted look alike in a lookup.
        alive = {address for census in censuses for address in census or ()}
        if roster.joined and alive.isdisjoint(target.address for target in roster.joined):
            return "lookupd no longer lists any nsqd that had the topic"
        return None if alive else "lookupd lists no nsqd; see nsqd's --lookupd-tcp-address"
