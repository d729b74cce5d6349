"""One class for each server, and one method for each of its HTTP calls."""

from __future__ import annotations

import functools
import re
import ssl
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from simplensq._http import answers
from simplensq._http.records import Producer, Stats
from simplensq._net import addresses
from simplensq._net.http import Endpoint
from simplensq._runtime import checks
from simplensq._runtime.logs import log
from simplensq._wire import names
from simplensq.errors import NSQError, ServerError

_T = TypeVar("_T")
_A = TypeVar("_A", bound="_Admin")


class _Admin:
    """The calls that both servers have."""

    _program: ClassVar[str]
    _default_port: ClassVar[int]

    url: str
    """The server's base URL, without any user name or password."""

    def __init__(
        self,
        address: str,
        *,
        timeout: float = 5,
        tls: ssl.SSLContext | None = None,
        token: str | None = None,
        ip: str | None = None,
    ) -> None:
        checks.instance("tls", tls, (ssl.SSLContext, type(None)), "an ssl.SSLContext or None")
        url = addresses.http(address, self._default_port)
        token = addresses.check_token("token", token, [url])
        self._endpoint = Endpoint(url, checks.timeout("timeout", timeout), tls, token, ip)
        self.url = self._endpoint.url

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def ping(self) -> None:
        """Raise an ``NSQError`` unless the server is up and healthy."""
        self._call("GET", "/ping", answers.pong)

    def info(self) -> dict[str, Any]:
        """Return the server's information about itself, which always includes ``version``."""
        return self._call("GET", "/info", answers.info)

    def create_topic(self, topic: str) -> None:
        """Create the topic, unless it exists."""
        self._command("/topic/create", topic=topic)

    def delete_topic(self, topic: str) -> None:
        """Delete the topic and its channels from this server."""
        self._command("/topic/delete", topic=topic)

    def create_channel(self, topic: str, channel: str) -> None:
        """Create the channel, unless it exists. On nsqd, the topic must exist already."""
        self._command("/channel/create", topic=topic, channel=channel)

    def delete_channel(self, topic: str, channel: str) -> None:
        """Delete the channel from this server."""
        self._command("/channel/delete", topic=topic, channel=channel)

    def _command(self, path: str, **named: str) -> None:
        self._call("POST", path, answers.done, **_checked(**named))

    def _call(self, method: str, path: str, decode: Callable[[bytes], _T], **query: str) -> _T:
        try:
            status, body = self._endpoint.request(method, path, query)
            answers.check(status, body)
            return decode(body)
        except NSQError as error:
            subject = "".join(f" {query[key]!r}" for key in ("topic", "channel") if key in query)
            error._at(f"{self._program} at {self.url}, {method} {path}{subject}")
            raise


class NsqdAdmin(_Admin):
    """The HTTP interface of one nsqd. Threads may share it, and it needs no closing.

    :param address: ``host``, ``host:port`` or an ``http(s)://`` URL. The port defaults to 4151.
    :param timeout: Seconds allowed for each call.
    :param tls: For an ``https://`` URL, a context to use in place of the system's roots.
    :param token: Sent as a Bearer token, for a proxy in front of the server.
    :param ip: The IP address to use, if the host name has several. TLS still verifies the name.
    """

    _program = "nsqd"
    _default_port = addresses.NSQD_HTTP_PORT

    def stats(self, topic: str | None = None, channel: str | None = None) -> Stats:
        """Return the state of every topic and channel, or only of those named."""
        named = {"topic": topic, "channel": channel}
        query = _checked(**{kind: name for kind, name in named.items() if name is not None})
        return self._call(
            "GET", "/stats", answers.stats, format="json", include_mem="false", **query
        )

    def config(self, name: str) -> Any:
        """Return a setting, such as ``max_msg_size``. Durations come in nanoseconds."""
        checks.instance("name", name, str, "a str")
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ValueError(f"{name!r} is not the name of a setting, such as 'max_msg_size'")
        return self._call("GET", f"/config/{name}", answers.option)

    def empty_topic(self, topic: str) -> None:
        """Discard the messages that the topic has not yet copied to its channels."""
        self._command("/topic/empty", topic=topic)

    def pause_topic(self, topic: str) -> None:
        """Hold new messages in the topic, away from its channels."""
        self._command("/topic/pause", topic=topic)

    def unpause_topic(self, topic: str) -> None:
        """Let messages flow to the channels again."""
        self._command("/topic/unpause", topic=topic)

    def empty_channel(self, topic: str, channel: str) -> None:
        """Discard the channel's messages, in-flight and deferred ones included."""
        self._command("/channel/empty", topic=topic, channel=channel)

    def pause_channel(self, topic: str, channel: str) -> None:
        """Hold messages in the channel, away from its consumers."""
        self._command("/channel/pause", topic=topic, channel=channel)

    def unpause_channel(self, topic: str, channel: str) -> None:
        """Let messages flow to the consumers again."""
        self._command("/channel/unpause", topic=topic, channel=channel)


class LookupdAdmin(_Admin):
    """The HTTP interface of one nsqlookupd. Its commands change its registry, and no nsqd.

    It takes the same arguments as :class:`NsqdAdmin`. The port defaults to 4161.
    """

    _program = "nsqlookupd"
    _default_port = addresses.LOOKUPD_HTTP_PORT

    def lookup(self, topic: str) -> list[Producer]:
        """Return the nodes that have the topic. The list is empty if the topic is unknown."""
        return self._producers("/lookup", **_checked(topic=topic))[0]

    def nodes(self) -> list[Producer]:
        """Return every registered nsqd, with its topics."""
        return self._producers("/nodes")[0]

    def topics(self) -> list[str]:
        """Return the names of all known topics."""
        return self._call("GET", "/topics", functools.partial(answers.name_list, key="topics"))

    def channels(self, topic: str) -> list[str]:
        """Return the names of the topic's known channels."""
        decode = functools.partial(answers.name_list, key="channels")
        return self._call("GET", "/channels", decode, **_checked(topic=topic))

    def tombstone(self, topic: str, node: Producer | str) -> None:
        """Hide one nsqd, given as a ``Producer`` or its ``http_address``, from the topic's lookups.

        It stays hidden for nsqlookupd's ``--tombstone-lifetime``, by default 45 seconds.
        """
        text = node.http_address if isinstance(node, Producer) else node
        host, port = addresses.tcp(text, addresses.NSQD_HTTP_PORT)
        # nsqlookupd compares text: the host in the case advertised, and with no brackets.
        start = text.lower().find(host.lower())
        advertised = f"{text[start : start + len(host)]}:{port}"
        query = _checked(topic=topic)
        self._call("POST", "/topic/tombstone", answers.done, node=advertised, **query)

    def _producers(self, path: str, **query: str) -> tuple[list[Producer], list[str]]:
        """Return the nodes with a usable address, and what is wrong with each of the others."""
        try:
            usable, faults = self._call("GET", path, answers.producers, **query)
        except ServerError as error:
            if error.code != "TOPIC_NOT_FOUND":
                raise
            return [], []
        if faults:
            _warn_once(self.url, len(faults), faults[0])
        return usable, faults


def make_admin(
    kind: type[_A],
    url: str,
    ip: str | None,
    timeout: float,
    tls: ssl.SSLContext | None,
    token: str | None = None,
) -> _A:
    """Make the object for one server of a cluster, in which only some servers may use HTTPS."""
    tls = tls if url.startswith("https") else None
    return kind(url, timeout=timeout, tls=tls, token=token, ip=ip)


def _checked(**named: str) -> dict[str, str]:
    return {kind: names.check(kind, name) for kind, name in named.items()}


@functools.lru_cache(maxsize=256)
def _warn_once(url: str, count: int, fault: str) -> None:
    log.warning(
        "nsqlookupd at %s lists %d node(s) with an unusable address (%s); "
        "see nsqd's --broadcast-address",
        url,
        count,
        fault,
    )
