"""The rule for topic and channel names."""

from __future__ import annotations

import re

from simplensq import checks

EPHEMERAL = "#ephemeral"
MAX_LENGTH = 64

_NAME = re.compile(rf"[A-Za-z0-9._-]+(?:{EPHEMERAL})?")


def is_valid(name: str) -> bool:
    return len(name) <= MAX_LENGTH and _NAME.fullmatch(name) is not None


def check(kind: str, name: str) -> str:
    """Return ``name`` if nsqd accepts it for a ``kind``, which is "topic" or "channel"."""
    checks.instance(kind, name, str, "a str")
    if len(name) > MAX_LENGTH:
        raise ValueError(
            f"{kind} {name[:20]!r}... has {len(name)} characters; the limit is {MAX_LENGTH}"
        )
    if not is_valid(name):
        raise ValueError(
            f"{kind} {name!r} is not a valid name: use one or more ASCII letters, digits, "
            f"'.', '_' or '-', optionally followed by {EPHEMERAL!r}"
        )
    return str.__str__(name)  # A str-based Enum member would format as "Class.MEMBER".
