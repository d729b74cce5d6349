"""The arguments of a subscription, checked: its topics, and its options."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

from simplensq import checks
from simplensq.backoff import Backoff
from simplensq.message import Message
from simplensq.wire import names

_WILDCARDS = {"*": r"[^.#]+", ">": r"[^#]+"}


class Options:
    """The arguments of :meth:`simplensq.Client.subscribe`, which documents them."""

    def __init__(
        self,
        topic: str | Iterable[str],
        channel: str,
        *,
        limit: int | None,
        idle_timeout: float | None,
        max_in_flight: int,
        auto_touch: bool,
        backoff: Backoff | None,
        max_attempts: int | None,
        dead_letter: str | Callable[[Message], object] | None,
        dedupe: bool | Callable[[Message], Hashable],
        sample_rate: int,
        all_nodes: bool,
        before_join: Callable[[str, str], object] | None,
    ) -> None:
        self.topics = Topics(topic, except_for=dead_letter)
        self.channel = names.check("channel", channel)
        self.limit = None if limit is None else checks.integer("limit", limit, least=0)
        if idle_timeout is not None:
            checks.seconds("idle_timeout", idle_timeout)
        self.idle_timeout = idle_timeout
        self.max_in_flight = checks.integer("max_in_flight", max_in_flight)
        self.sample_rate = checks.integer("sample_rate", sample_rate, least=0, most=99)
        checks.instance("auto_touch", auto_touch, bool, "True or False")
        self.auto_touch = auto_touch
        checks.instance("all_nodes", all_nodes, bool, "True or False")
        self.all_nodes = all_nodes
        checks.instance("backoff", backoff, (Backoff, type(None)), "a Backoff or None")
        self.backoff = backoff
        if not isinstance(dedupe, bool):
            checks.function("dedupe", dedupe)
        self.dedupe_key = attrgetter("id") if dedupe is True else dedupe

        if (max_attempts is None) != (dead_letter is None):
            raise ValueError("give max_attempts and dead_letter together, so that nothing is lost")
        if max_attempts is not None:
            checks.integer("max_attempts", max_attempts, most=65_535)
            _check_dead_letter(dead_letter, self.topics)
        self.max_attempts = max_attempts
        self.dead_letter = dead_letter
        if before_join is not None:
            checks.function("before_join", before_join)
        self.before_join = before_join

    def __str__(self) -> str:
        topics = [*self.topics.names, *self.topics.patterns]
        return f"{', '.join(topics[:3])}{', ...' * (len(topics) > 3)} on channel {self.channel}"


def _check_dead_letter(dead_letter: object, topics: Topics) -> None:
    if not isinstance(dead_letter, str):
        checks.function("dead_letter", dead_letter)
    elif names.check("dead_letter", dead_letter) in topics.names:
        raise ValueError(f"dead_letter {dead_letter!r} is a topic that this subscription reads")
    elif dead_letter.endswith(names.EPHEMERAL):
        raise ValueError(f"dead_letter {dead_letter!r} is ephemeral, so nsqd may drop messages")


class Topics:
    """Which topics a subscription reads: names, and patterns over dot-separated names."""

    def __init__(self, topics: str | Iterable[str], except_for: object = None) -> None:
        if isinstance(topics, bytes) or not isinstance(topics, Iterable):
            raise TypeError(f"topic must be a str or a list of them, not {type(topics).__name__}")
        given = [topics] if isinstance(topics, str) else list(topics)
        if not given:
            raise ValueError("topic is an empty list")
        self.names = tuple({names.check("topic", t): None for t in given if not _is_pattern(t)})
        self.patterns = {topic: _compile(topic) for topic in given if _is_pattern(topic)}
        self._except_for = except_for

    def matches(self, topic: str) -> bool:
        """Tell whether a pattern takes in ``topic``. None takes the subscription's dead letters."""
        if topic == self._except_for or not names.is_valid(topic):
            return False
        return any(pattern.match(topic) for pattern in self.patterns.values())


def _compile(pattern: str) -> re.Pattern[str]:
    """A wildcard never covers ``#ephemeral``, because a subscriber keeps such a topic alive."""
    stem, suffix, rest = pattern.partition(names.EPHEMERAL)
    parts = stem.split(".")
    example = ".".join("x" if part in _WILDCARDS else part for part in parts)
    if ">" in parts[:-1] or not names.is_valid(example + suffix + rest):
        raise ValueError(
            f"topic {pattern[:80]!r} is not a valid pattern: between the dots of a topic's "
            "name, '*' stands for one whole part and a last '>' for all the rest"
        )
    regex = r"\.".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
    # Names that begin with "_reply." belong to the bus, and carry other processes' replies.
    return re.compile(rf"(?!_reply\..*#){regex}{suffix}\Z")


def _is_pattern(topic: object) -> bool:
    return isinstance(topic, str) and ("*" in topic or ">" in topic)
