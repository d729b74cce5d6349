"""A node's connection to one nsqlookupd, over which it announces its topics and channels."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import quote

from simplensq._net.addresses import Address
from simplensq.testing.embedded import _http as http
from simplensq.testing.embedded._stream import CONNECTION_ERRORS, Stream

LOOKUPD_TCP_PORT = 4160

_TIMEOUT = 1.0
_RECONNECT_INTERVAL = 0.25
_PING_INTERVAL = 15.0
# The server is down, or it is not an nsqlookupd.
_FAILURES = (*CONNECTION_ERRORS, ValueError, TypeError, KeyError)


class LookupPeer:
    def __init__(self, address: Address, registrations: Callable[[], Iterable[str]]) -> None:
        self._address = address
        self._registrations = registrations
        self._stream: Stream | None = None
        self._http_port = 0

    async def run(self, identity: Mapping[str, object], tried: asyncio.Event) -> None:
        """Stay registered until cancelled. Set ``tried`` when the first attempt has ended."""
        while True:
            try:
                async with await Stream.connect(self._address, _TIMEOUT) as stream:
                    await self._register(stream, identity)
                    tried.set()
                    stream.set_deadline(math.inf)
                    while True:
                        await _read_reply(stream)
            except _FAILURES:
                tried.set()
            finally:
                self._stream = None
            await asyncio.sleep(_RECONNECT_INTERVAL)

    def send(self, command: str) -> None:
        """Send a command if connected. A new connection registers every name again."""
        if self._stream:
            self._stream.write(f"{command}\n".encode())

    async def channels(self, topic: str, timeout: float) -> list[str]:
        """Return the channels of ``topic`` on any node, or none if nsqlookupd does not answer."""
        if self._stream:
            url = f"http://{self._address._replace(port=self._http_port)}/channels"
            with contextlib.suppress(*_FAILURES):
                answer = await http.get_json(f"{url}?topic={quote(topic)}", timeout)
                return [str(channel) for channel in answer["channels"]]
        return []

    async def keep_pinging(self) -> None:
        while True:
            await asyncio.sleep(_PING_INTERVAL)
            self.send("PING")

    async def _register(self, stream: Stream, identity: Mapping[str, object]) -> None:
        body = http.to_json(identity)
        stream.write(b"  V1IDENTIFY\n" + len(body).to_bytes(4, "big") + body)
        self._http_port = json.loads(await _read_reply(stream))["http_port"]
        self._stream = stream
        commands = list(self._registrations())
        for command in commands:
            self.send(command)
        for _ in commands:
            await _read_reply(stream)


async def _read_reply(stream: Stream) -> bytes:
    return await stream.read(int.from_bytes(await stream.read(4), "big"))
