"""The rules for topic and channel names, and for patterns over topic names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from simplensq._runtime import checks

EPHEMERAL = "#ephemeral"
MAX_LENGTH = 64

_NAME = re.compile(rf"[A-Za-z0-9._-]+(?:{EPHEMERAL})?")
_WILDCARDS = {"*": r"[^.#]+", ">": r"[^#]+"}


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


def check_durable(kind: str, name: str) -> str:
    """Do the same for a name under which messages must not be lost."""
    if check(kind, name).endswith(EPHEMERAL):
        raise ValueError(f"{kind} {name!r} is ephemeral, so nsqd may drop its messages")
    return name


class Topics:
    """Which topics a subscription reads: names, and patterns over dot-separated names."""

    def __init__(self, topics: str | Iterable[str], except_for: object = None) -> None:
        if isinstance(topics, bytes) or not isinstance(topics, Iterable):
            raise TypeError(f"topic must be a str or a list of them, not {type(topics).__name__}")
        given = [topics] if isinstance(topics, str) else list(topics)
        if not given:
            raise ValueError("topic is an empty list")
        self.names = tuple({check("topic", t): None for t in given if not _is_pattern(t)})
        self.patterns = {topic: _compile(topic) for topic in given if _is_pattern(topic)}
        self._except_for = except_for

    def matches(self, topic: str) -> bool:
        """Tell whether a pattern takes in ``topic``. None takes the subscription's dead letters."""
        if topic == self._except_for or not is_valid(topic):
            return False
        return any(pattern.match(topic) for pattern in self.patterns.values())


def _compile(pattern: str) -> re.Pattern[str]:
    """A wildcard never covers ``#ephemeral``, because a subscriber keeps such a topic alive."""
    stem, suffix, rest = pattern.partition(EPHEMERAL)
    parts = stem.split(".")
    example = ".".join("x" if part in _WILDCARDS else part for part in parts)
    if ">" in parts[:-1] or not is_valid(example + suffix + rest):
        raise ValueError(
            f"topic {pattern[:80]!r} is not a valid pattern: between the dots of a topic's "
            "name, '*' stands for one whole part and a last '>' for all the rest"
        )
    regex = r"\.".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
    # Names that begin with "_reply." belong to the bus, and carry other processes' replies.
    return re.compile(rf"(?!_reply\..*#){regex}{suffix}\Z")


def _is_pattern(topic: object) -> bool:
    return isinstance(topic, str) and ("*" in topic or ">" in topic)
