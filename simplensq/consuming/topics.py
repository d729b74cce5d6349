"""Which topics a subscription reads: names, and patterns over dot-separated names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from simplensq.wire import names

_WILDCARDS = {"*": r"[^.]+", ">": r".+"}


def is_pattern(topic: object) -> bool:
    return isinstance(topic, str) and ("*" in topic or ">" in topic)


class Topics:
    def __init__(self, topics: str | Iterable[str], except_for: object = None) -> None:
        if isinstance(topics, bytes) or not isinstance(topics, Iterable):
            raise TypeError(f"topic must be a str or a list of them, not {type(topics).__name__}")
        given = [topics] if isinstance(topics, str) else list(topics)
        if not given:
            raise ValueError("topic is an empty list")
        self.names = tuple({names.check("topic", t): None for t in given if not is_pattern(t)})
        self.patterns = {topic: _compile(topic) for topic in given if is_pattern(topic)}
        self._except_for = except_for

    def matches(self, topic: str) -> bool:
        """Tell whether a pattern takes in ``topic``.

        None takes an ephemeral topic, which a subscriber would keep alive, nor the
        subscription's own dead letters.
        """
        if topic == self._except_for or not names.is_valid(topic) or names.EPHEMERAL in topic:
            return False
        return any(pattern.fullmatch(topic) for pattern in self.patterns.values())


def _compile(pattern: str) -> re.Pattern[str]:
    parts = pattern.split(".")
    example = ".".join("x" if part in _WILDCARDS else part for part in parts)
    if ">" in parts[:-1] or not names.is_valid(example) or names.EPHEMERAL in example:
        raise ValueError(
            f"topic {pattern[:80]!r} is not a valid pattern: between the dots of a durable "
            "topic's name, '*' stands for one whole part and a last '>' for all the rest"
        )
    return re.compile(r"\.".join(_WILDCARDS.get(part) or re.escape(part) for part in parts))
