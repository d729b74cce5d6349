"""What ``Delivery`` asks of a policy that can hold the loop back."""

from __future__ import annotations

import math
from collections.abc import Iterable

from simplensq._consumer.buffer import Entry, Turn


class Rule:
    """Each rule states a ceiling and knows no other. This one lets everything through.

    The I/O thread calls these methods, and only on the rules that are in use.
    """

    due = math.inf
    """If it is holding the loop back, when it next lets more through."""

    def ceiling(self, turn: Turn) -> float:
        """Return the most messages that readers may take soon, including those in the buffer."""
        return math.inf

    def let_through(self, entries: list[Entry]) -> list[Entry]:
        """Return those of these new messages that need not be withheld until a reader waits."""
        return entries

    def release(self, turn: Turn, withheld: Iterable[Entry], count: int) -> Iterable[Entry]:
        """Return which of these may go to the waiting readers, who get the first ``count``."""
        return withheld
