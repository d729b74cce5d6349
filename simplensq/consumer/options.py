"""The options of a subscription, checked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

from simplensq import checks
from simplensq.backoff import Backoff
from simplensq.message import Message
from simplensq.wire import names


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
        self.topics = names.Topics(topic, except_for=dead_letter)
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


def _check_dead_letter(dead_letter: object, topics: names.Topics) -> None:
    if not isinstance(dead_letter, str):
        checks.function("dead_letter", dead_letter)
    elif names.check("dead_letter", dead_letter) in topics.names:
        raise ValueError(f"dead_letter {dead_letter!r} is a topic that this subscription reads")
    elif dead_letter.endswith(names.EPHEMERAL):
        raise ValueError(f"dead_letter {dead_letter!r} is ephemeral, so nsqd may drop messages")
