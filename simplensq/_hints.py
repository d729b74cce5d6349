"""Advice that each front end puts in its own words.

The library names keyword arguments, and the command line names options. So the text of an error
holds a :class:`Hint` wherever the two differ, and nobody has to search or change that text.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum


class Hint(Enum):
    """A phrase that names an option. Its value is the library's wording."""

    ADDRESS_MAP = "address_map"
    AS_LOOKUPD = "as lookupd"
    AS_NSQD_HTTP = "as nsqd_http"
    DEAD_LETTER = "dead_letter"
    FINISH_EACH = "Finish or requeue each message"
    IDLE_TIMEOUT = "idle_timeout"
    HTTP_FOR_EACH = "one nsqd_http address for each nsqd address"
    LOOKUPD_TOKEN = "lookupd_token"
    SPOOL_LIMIT = "spool_limit"
    SECRET = "auth_secret"
    GIVE_SECRET = "pass auth_secret"
    GIVE_CA = "tls=ssl.create_default_context(cafile=...)"
    GIVE_CERTIFICATE = "give one to the SSLContext with load_cert_chain()"
    NO_TLS = "pass tls=False"

    def __str__(self) -> str:
        return self.value


class Text(str):
    """A string in the library's wording that remembers the hints among its parts.

    A part may be another text or an error, whose hints are kept. An f-string would lose them.
    """

    parts: tuple[str | Hint, ...]

    def __new__(cls, *parts: object) -> Text:
        flat = tuple(each for part in parts for each in _parts_of(part))
        text = super().__new__(cls, "".join(map(str, flat)))
        text.parts = flat
        return text

    @classmethod
    def joined(cls, separator: str, items: Iterable[object]) -> Text:
        return cls(*[part for item in items for part in (separator, item)][1:])

    def worded(self, wording: Mapping[Hint, str]) -> str:
        return "".join(wording[part] if isinstance(part, Hint) else part for part in self.parts)


def _parts_of(part: object) -> tuple[str | Hint, ...]:
    if isinstance(part, BaseException):
        if isinstance(text := getattr(part, "_text", None), Text):  # It is an NSQError.
            part = text
        elif len(part.args) == 1 and isinstance(part.args[0], Text):
            part = part.args[0]
    if isinstance(part, Text):
        return part.parts
    return (part if isinstance(part, Hint) else str(part),)
