"""The question that a subscription puts to each lookupd: where are my topics?"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from simplensq.consuming.link import Target
from simplensq.consuming.options import Options
from simplensq.errors import NSQError
from simplensq.net.addresses import Address
from simplensq.net.discovery import reachable
from simplensq.settings import Settings
from simplensq.wire import names

if TYPE_CHECKING:
    from simplensq.admin import LookupdAdmin, Producer


class Listing(NamedTuple):
    targets: set[Target]
    nodes: set[Address] | None
    """Every nsqd, if that was needed to tell an empty queue from an outage."""


class Lookup:
    def __init__(self, settings: Settings, options: Options) -> None:
        self._settings = settings
        self._options = options
        self._asked_before: set[tuple[str, str]] = set()

    def __call__(self, admin: LookupdAdmin) -> Listing:
        options, topics = self._options, self._options.topics
        nodes = admin.nodes() if topics.patterns or options.all_nodes else None
        found = [
            (node, topic) for node in nodes or () for topic in node.topics if topics.matches(topic)
        ]
        for topic in topics.names:
            holders = nodes or [] if options.all_nodes else self._holders(admin, topic)
            found += ((node, topic) for node in holders)
        if not found and nodes is None and options.idle_timeout is not None:
            with suppress(NSQError):
                nodes = admin.nodes()
        return Listing(
            {Target(reachable(node, self._settings), topic) for node, topic in found},
            None if nodes is None else {reachable(node, self._settings) for node in nodes},
        )

    def _holders(self, admin: LookupdAdmin, topic: str) -> list[Producer]:
        holders = admin.lookup(topic)
        is_first = (admin.url, topic) not in self._asked_before
        self._asked_before.add((admin.url, topic))
        channel = self._options.channel
        if is_first and not holders and names.EPHEMERAL not in topic + channel:
            # The nsqd that creates the topic then creates this channel with it. Otherwise
            # the first messages would go only to whichever channel found the topic first.
            with suppress(NSQError):
                admin.create_channel(topic, channel)
                holders = admin.lookup(topic)
        return holders
