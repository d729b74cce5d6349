"""The exceptions of simplensq. Bad arguments raise the built-in ``TypeError`` and ``ValueError``.

::

    NSQError
        ConnectError        also a ConnectionError
            TLSError
        AuthError
        ServerError
        ProtocolError
        PublishError
        SpoolError
        BacklogError
        RemoteError
        RequestTimeout      also a TimeoutError
    Reject                  raised by the user
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from simplensq._hints import Text

_E = TypeVar("_E", bound="NSQError")


class NSQError(Exception):
    """The base class of every error that simplensq defines."""

    # The code that raises an error gives its reason. A caller that knows more fills these in.
    _place = ""  # The server or the file that failed.
    _advice = ""  # What else the user can try.

    def _at(self: _E, place: str) -> _E:
        self._place = place
        return self

    @property
    def _text(self) -> Text:
        reason = self.args[0] if len(self.args) == 1 else super().__str__()
        place = f"{self._place}: " if self._place else ""
        return Text(place, reason, *([" (", self._advice, ")"] if self._advice else []))

    def __str__(self) -> str:
        return str(self._text)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class ConnectError(NSQError, ConnectionError):
    """A server could not be reached, stopped replying or closed the connection."""


class TLSError(ConnectError):
    """TLS was wanted and could not be set up safely."""


class AuthError(NSQError):
    """nsqd wants a secret, rejected the one given, or does not grant the topic.

    :ivar code: nsqd's name for the reason, such as ``E_UNAUTHORIZED``, if it gave one.
    """

    code: str

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class ServerError(NSQError):
    """The server understood a request and refused it.

    :ivar code: The server's name for the reason, such as ``E_BAD_MESSAGE`` or ``TOPIC_NOT_FOUND``.
    :ivar limit: nsqd's ``--max-msg-size`` in bytes, if a message was refused for being larger.
    :ivar status: The status code, if the request was made over HTTP.
    """

    code: str
    limit: int | None
    status: int | None

    def __init__(
        self, message: str, code: str = "", *, limit: int | None = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.limit = limit
        self.status = status


class ProtocolError(NSQError):
    """The peer sent something that no NSQ server sends."""


class PublishError(NSQError):
    """Some messages were not confirmed. ``__cause__`` holds the reason.

    :ivar confirmed: How many messages nsqd did confirm, or the spool has taken.
    :ivar unconfirmed: The ``(topic, body)`` pairs that were taken from the caller and not
        confirmed.
    """

    confirmed: int
    unconfirmed: list[tuple[str, bytes]]

    def __init__(
        self, message: str, confirmed: int = 0, unconfirmed: Sequence[tuple[str, bytes]] = ()
    ) -> None:
        super().__init__(message)
        self.confirmed = confirmed
        self.unconfirmed = list(unconfirmed)


class SpoolError(NSQError):
    """The spool is full, locked or cannot be written, or its file is too new or not a spool."""


class BacklogError(NSQError):
    """An ephemeral channel would destroy messages that are waiting for a topic's first channel."""


class RemoteError(NSQError):
    """The handler of a bus request raised an exception.

    :ivar type: The name of that exception's class.
    """

    type: str

    def __init__(self, message: str, type: str = "") -> None:
        super().__init__(message)
        self.type = type


class RequestTimeout(NSQError, TimeoutError):
    """A bus request got no reply in time."""


class Reject(Exception):
    """Raise this in a handler, or in ``with message:``, if the message will never work.

    It has the effect of :meth:`Message.reject`, and the loop goes on.
    """


def describe(error: BaseException) -> dict[str, str]:
    """Return an exception as dead-letter records and the bus's replies hold it."""
    return {"type": type(error).__name__, "message": str(error)[:10_000]}
