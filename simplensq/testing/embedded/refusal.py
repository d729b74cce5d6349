"""How both TCP protocols turn a command down."""

from __future__ import annotations


class Refusal(Exception):
    """Is sent to the peer as an error, after which the connection is closed."""

    def __init__(self, code: str, reason: str | None = None) -> None:
        self.code = code
        self.payload = (code if reason is None else f"{code} {reason}").encode("latin-1")
