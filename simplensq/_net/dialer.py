"""Turning an address into a ready connection, or into an error that says why not."""

from __future__ import annotations

import math
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from simplensq._hints import Hint, Text
from simplensq._net import sockets
from simplensq._net.addresses import Address
from simplensq._net.resolver import Resolver
from simplensq._net.transport import Transport
from simplensq._runtime import lazy
from simplensq._runtime.clock import monotonic
from simplensq._settings import Settings
from simplensq._wire import handshake, names
from simplensq._wire.refusals import AuthFailed, OutputBufferRefused, TLSNeeded
from simplensq.errors import ConnectError, NSQError, TLSError
from simplensq.events import Events

if TYPE_CHECKING:
    import ssl

    from simplensq._wire import tls as wire_tls
else:
    ssl, wire_tls = lazy.Module("ssl"), lazy.Module("simplensq._wire.tls")

FAILURES = (OSError, EOFError, NSQError)
"""What using a connection can raise. :meth:`Dialer.diagnose` explains each."""

NEW_TOPIC_ADVICE = "if the topic is new, check every nsqlookupd: nsqd waits 5 s for one that hangs"

# The largest buffer and the quickest flush that nsqd allows unless told otherwise.
_OUTPUT_BUFFER = {"output_buffer_size": 65_536, "output_buffer_timeout": 25}
_NSQD_HEARTBEAT_INTERVAL = 30


class NoReply(TimeoutError):
    """nsqd accepted a new connection, and then did not reply to a publish or a SUB."""


def is_outage(error: NSQError) -> bool:
    """Tell whether a later attempt may succeed. A refusal would only be repeated."""
    return isinstance(error, ConnectError) and not isinstance(error, TLSError)


def combine(errors: Sequence[NSQError]) -> NSQError:
    """Return one error for several servers: a refusal if there is one, as it says the most."""
    if refusal := next((error for error in errors if not is_outage(error)), None):
        return refusal
    reasons = list(dict.fromkeys(map(Text, errors)))
    if len(reasons) == 1:
        return errors[0]
    more = f" | and {len(reasons) - 3} more" if len(reasons) > 3 else ""
    return ConnectError(Text(Text.joined(" | ", reasons[:3]), more))


class Dialer:
    """Opens connections for one client, from any thread, and remembers what each node needs."""

    def __init__(
        self, settings: Settings, events: Events, resolver: Resolver | None = None
    ) -> None:
        self.settings = settings
        self.events = events
        self.resolver = resolver or Resolver()
        self._system_context: ssl.SSLContext | None = None
        self._needs_tls: set[Address] = set()
        self._limits_buffer: set[Address] = set()
        self._secret_has_worked = False

    def publisher(self, address: Address, deadline: float, patience: float = math.inf) -> Transport:
        """Connect with heartbeats off, so that an idle connection needs no attention.

        :param patience: Give up before the deadline if the node is silent for this long.
        """
        identity = {"heartbeat_interval": -1}
        return self._retry(
            address, lambda: self._connect(address, deadline, identity, None, patience)
        )

    def subscriber(
        self, address: Address, deadline: float, topic: str, channel: str, sample_rate: int
    ) -> Transport:
        """Connect and join a channel."""
        identity = {"sample_rate": sample_rate}
        # nsqd checks an interval that is asked for against --max-heartbeat-interval, and does
        # not check its own default.
        if (interval := self.settings.heartbeat_interval) != _NSQD_HEARTBEAT_INTERVAL:
            identity["heartbeat_interval"] = round(interval * 1000)
        return self._retry(
            address, lambda: self._connect(address, deadline, identity, (topic, channel))
        )

    def adapt(self, address: Address, error: Exception) -> bool:
        """Change how the node is connected to, if that avoids ``error``. Tell whether it does."""
        if isinstance(error, TLSNeeded) and self.settings.tls is None:
            self._needs_tls.add(address)
            return True
        if isinstance(error, OutputBufferRefused):
            self._limits_buffer.add(address)
            return True
        return False

    def diagnose(self, address: Address, error: Exception) -> NSQError:
        """Turn one of ``FAILURES`` into an error that names the node, the cause and the fix."""
        result: NSQError
        if isinstance(error, AuthFailed) and self._secret_has_worked:
            result = ConnectError(
                "E_AUTH_FAILED for a secret that worked before; its auth server may be down"
            )
        elif isinstance(error, NSQError):  # Its class may be one that only ``adapt`` needs.
            public = next(k for k in type(error).__mro__ if k.__module__ == NSQError.__module__)
            result = public(*error.args)
            vars(result).update(vars(error))
        else:
            result = ConnectError(self._describe(address, error))
        return result._at(f"nsqd {address}")

    def _retry(self, address: Address, connect: Callable[[], Transport]) -> Transport:
        """Connect again after each kind of refusal that ``adapt`` can avoid."""
        adapted_to: set[type[Exception]] = set()
        while True:
            try:
                return connect()
            except Exception as error:  # Also a lack of threads or memory, which may pass.
                if type(error) in adapted_to or not self.adapt(address, error):
                    raise self.diagnose(address, error) from error
                adapted_to.add(type(error))

    def _connect(
        self,
        address: Address,
        deadline: float,
        identity: Mapping[str, object],
        subscription: tuple[str, str] | None,
        patience: float = math.inf,
    ) -> Transport:
        settings = self.settings
        identity = {**settings.identity, **identity}
        if subscription and address not in self._limits_buffer:
            identity |= _OUTPUT_BUFFER
            # An ephemeral channel keeps many slots free, so only nsqd's timer flushes it. That is
            # too slow for replies, which come on ephemeral topics. With deflate, output that is
            # not buffered would wait in nsqd's compressor.
            is_ephemeral = all(name.endswith(names.EPHEMERAL) for name in subscription)
            if is_ephemeral and not identity["deflate"]:
                identity["output_buffer_size"] = -1
        tls = self._tls(address)
        if sys.is_finalizing():  # The snappy library refuses to start then.
            identity["snappy"] = False
        if identity["snappy"]:
            lazy.import_module("snappy")
        connect_by = min(deadline, monotonic() + patience)
        sock = sockets.connect(self.resolver.routes(address, connect_by), connect_by)
        connection = Transport(address, sock, settings.max_message_size)
        authenticated = False

        def secret() -> bytes | None:
            nonlocal authenticated
            exposed = tls is None and not sockets.is_local(self.resolver.name(address), sock)
            if settings.secret and exposed and settings.tls is None:
                raise TLSNeeded(Text(Hint.SECRET, " would cross the network in plain text"))
            authenticated = True
            return settings.secret

        try:
            negotiation = handshake.negotiate(connection.stream, identity, tls, secret)
            connection.terms = connection.run_handshake(negotiation, deadline, patience)
            self._secret_has_worked |= authenticated
            if subscription:
                joining = handshake.subscribe(connection.stream, *subscription)
                try:
                    connection.run_handshake(joining, deadline)
                except TimeoutError:
                    raise NoReply from None
        except BaseException:
            connection.close()
            raise
        return connection

    def _tls(self, address: Address) -> wire_tls.TLS | None:
        wanted = self.settings.tls
        if not wanted and address not in self._needs_tls:
            return None
        name = self.resolver.name(address)
        if isinstance(wanted, ssl.SSLContext):
            return wire_tls.TLS(wanted, name)
        self._system_context = self._system_context or ssl.create_default_context()
        return wire_tls.TLS(self._system_context, name)

    def _describe(self, address: Address, error: Exception) -> str:
        discovered = address not in self.resolver.members(*self.settings.nsqds)
        advertised = Text(
            "lookupd advertises this address: see --broadcast-address or ", Hint.ADDRESS_MAP
        )
        if isinstance(error, socket.gaierror):
            advice = advertised if discovered else "check its spelling"
            return Text(f"the name does not resolve ({error}); ", advice)
        if isinstance(error, ConnectionRefusedError | FileNotFoundError):
            refused = "connection refused; is nsqd running?"
            return Text(refused, " If so, ", advertised) if discovered else refused
        if isinstance(error, NoReply):
            return f"no answer in time, although it accepted the connection; {NEW_TOPIC_ADVICE}"
        if isinstance(error, TimeoutError):
            return "no answer in time; it may be frozen, overloaded or behind a firewall"
        if isinstance(error, EOFError):
            return "it closed the connection"
        return str(error) or repr(error)
