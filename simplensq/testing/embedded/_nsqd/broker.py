"""Creating and deleting the topics and channels of one node, and telling nsqlookupd."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator

from simplensq._net import addresses
from simplensq._wire import names
from simplensq.testing.embedded._nsqd.client import Client
from simplensq.testing.embedded._nsqd.lookup_peer import LOOKUPD_TCP_PORT, LookupPeer
from simplensq.testing.embedded._nsqd.options import Options
from simplensq.testing.embedded._nsqd.queues import Channel, Topic


class Broker:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.topics: dict[str, Topic] = {}
        self.clients: list[Client] = []
        self.started_at = time.time()
        self.lookupds = [
            LookupPeer(addresses.tcp(address, LOOKUPD_TCP_PORT), self._registrations)
            for address in dict.fromkeys(options.lookupd_tcp_address)
        ]

    async def open_topic(self, name: str) -> Topic:
        """Return a topic. A new one starts with the durable channels that nsqlookupd knows."""
        if name in self.topics:
            return self.topics[name]
        timeout = self.options.http_client_request_timeout
        answers = await asyncio.gather(*(each.channels(name, timeout) for each in self.lookupds))
        if name not in self.topics:  # Another client may have created it meanwhile.
            self.topics[name] = Topic(name, self.options)
            self._announce(f"REGISTER {name}")
            for channel in sorted(set().union(*answers)):
                if names.is_valid(channel) and not channel.endswith(names.EPHEMERAL):
                    self.open_channel(self.topics[name], channel)
        return self.topics[name]

    def open_channel(self, topic: Topic, name: str) -> Channel:
        if name not in topic.channels:
            topic.channels[name] = Channel(topic.name, name, self.options)
            self._announce(f"REGISTER {topic.name} {name}")
            topic.distribute()
        return topic.channels[name]

    def delete_topic(self, topic: Topic) -> None:
        for channel in list(topic.channels.values()):
            self._drop(topic, channel)
        del self.topics[topic.name]
        self._announce(f"UNREGISTER {topic.name}")

    def delete_channel(self, channel: Channel) -> None:
        topic = self.topics.get(channel.topic)
        if topic is None or topic.channels.get(channel.name) is not channel:
            return
        self._drop(topic, channel)
        if topic.ephemeral and not topic.channels:
            self.delete_topic(topic)

    def unsubscribe(self, client: Client, channel: Channel) -> None:
        """Remove a consumer. Its messages stay in flight until they time out."""
        channel.clients.remove(client)
        if channel.ephemeral and not channel.clients:
            self.delete_channel(channel)

    def shut_down(self) -> None:
        for topic in self.topics.values():
            topic.shut_down()
        self.topics = {name: topic for name, topic in self.topics.items() if not topic.ephemeral}

    def _drop(self, topic: Topic, channel: Channel) -> None:
        channel.empty()
        channel.shut_down()
        del topic.channels[channel.name]
        self._announce(f"UNREGISTER {topic.name} {channel.name}")

    def _announce(self, command: str) -> None:
        for lookupd in self.lookupds:
            lookupd.send(command)

    def _registrations(self) -> Iterator[str]:
        for topic in self.topics.values():
            yield f"REGISTER {topic.name}"
            yield from (f"REGISTER {topic.name} {channel}" for channel in topic.channels)
