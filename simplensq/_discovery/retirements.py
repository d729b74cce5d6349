"""Which nodes an operator has taken a topic away from.

nsqlookupd shows a tombstone only until the topic is deleted from the node, and nsqadmin does both
at once. So a retirement has to be worked out from successive listings, and remembered.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from simplensq._net.addresses import Address
from simplensq._wire.names import EPHEMERAL

if TYPE_CHECKING:
    from simplensq._http.records import Producer

_MOST_TOPICS = 10_000  # Retired topics that are remembered for each node; the oldest go first.


class _Seen(NamedTuple):
    producer: Producer
    retired: list[str]


class Retirements:
    """A topic is retired from a node from its tombstone or deletion until the node has it again.

    :param forgets_deleted: Start afresh with a topic that has been deleted from every node.
    """

    def __init__(self, forgets_deleted: bool = False) -> None:
        self._forgets_deleted = forgets_deleted
        self._seen: dict[str, dict[Address, _Seen]] = {}

    def update(
        self, lookupd: str, nodes: Iterable[tuple[Address, Producer]]
    ) -> set[tuple[Address, str]]:
        """Take one lookupd's next listing, and return each node and topic that is retired."""
        before, seen = self._seen.get(lookupd, {}), {}
        for address, producer in nodes:
            earlier, retired = before.get(address) or _Seen(producer, [])
            # A node that has reconnected may have lost its data, or may still be registering.
            is_same_run = earlier.remote_address == producer.remote_address != ""
            had = (name for name in earlier.topics if is_same_run and not name.endswith(EPHEMERAL))
            live = set(producer.topics)
            gone = dict.fromkeys(chain(retired, had, producer.tombstoned))
            seen[address] = _Seen(producer, [t for t in gone if t not in live][-_MOST_TOPICS:])
        if self._forgets_deleted and seen:
            deleted = set.intersection(*(set(each.retired) for each in seen.values()))
            deleted.difference_update(*(each.producer.tombstoned for each in seen.values()))
            for each in seen.values():
                each.retired[:] = [topic for topic in each.retired if topic not in deleted]
        self._seen[lookupd] = seen
        return {(address, topic) for address, each in seen.items() for topic in each.retired}
