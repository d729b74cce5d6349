"""The options of a subscription, checked once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING

from simplensq._consumer.retries import REQUEUE_DELAY
from simplensq._runtime import checks
from simplensq._wire import names
from simplensq._wire.frames import MOST_ATTEMPTS
from simplensq.backoff import Backoff
from simplensq.message import Message

if TYPE_CHECKING:
    from simplensq.dead_letters import DeadLetterTopic

DelayFunction = Callable[[Message], float | timedelta]


class Options:
    """The arguments of :meth:`simplensq.Client.subscribe`, which lists and documents them."""

    def __init__(
        self,
        topic: str | Iterable[str],
        channel: str,
        *,
        limit: int | None,
        idle_timeout: float | None,
        duration: float | None,
        connect_timeout: float | None,
        max_in_flight: int,
        rate: float | None,
        auto_touch: bool,
        backoff: Backoff | None,
        max_attempts: int | None,
        dead_letter: str | DeadLetterTopic | Callable[[Message], object] | None,
        retry_delay: float | timedelta | Backoff | DelayFunction | None,
        dedupe: bool | Callable[[Message], Hashable],
        sample_rate: int,
        all_nodes: bool,
        before_join: Callable[[str, str], object] | None,
    ) -> None:
        self._dead_letter = dead_letter
        dead_letter_topic = _check_dead_letter(dead_letter)
        self.topics = names.Topics(topic, except_for=dead_letter_topic)
        if dead_letter_topic in self.topics.names:
            raise ValueError(
                f"dead_letter {dead_letter_topic!r} is a topic that this subscription reads"
            )
        self.channel = names.check("channel", channel)
        self.limit = None if limit is None else checks.integer("limit", limit, least=0)
        self.idle_timeout = _check_seconds("idle_timeout", idle_timeout)
        self.duration = _check_seconds("duration", duration)
        if connect_timeout is not None and connect_timeout != math.inf:
            checks.timeout("connect_timeout", connect_timeout)
        self.connect_timeout = connect_timeout
        self.max_in_flight = checks.integer("max_in_flight", max_in_flight)
        self.rate = None if rate is None else checks.rate("rate", rate)
        self.sample_rate = checks.integer("sample_rate", sample_rate, least=0, most=99)
        self.auto_touch = checks.flag("auto_touch", auto_touch)
        self.all_nodes = checks.flag("all_nodes", all_nodes)
        checks.instance("backoff", backoff, (Backoff, type(None)), "a Backoff or None")
        self.backoff = backoff
        if not isinstance(dedupe, bool):
            checks.function("dedupe", dedupe)
        self.dedupe_key = itemgetter(0) if dedupe is True else dedupe or None
        if max_attempts is not None:
            checks.integer("max_attempts", max_attempts, most=MOST_ATTEMPTS)
            if dead_letter is None:
                raise ValueError("max_attempts needs dead_letter, so that nothing is lost")
        self.max_attempts = max_attempts
        self.retry_delays, self.retry_delay_function = _check_retry_delay(retry_delay)
        if before_join is not None:
            checks.function("before_join", before_join)
        self.before_join = before_join

    def dead_letter_function(
        self, publish: Callable[[str, bytes], None]
    ) -> Callable[[Message], object] | None:
        target = self._dead_letter
        if target is None or callable(target):
            return target
        if isinstance(target, str):
            return lambda message: publish(target, message.body)
        from simplensq.dead_letters import publish_record

        return partial(publish_record, publish, target.topic)

    def __str__(self) -> str:
        topics = [*self.topics.names, *self.topics.patterns]
        return f"{', '.join(topics[:3])}{', ...' * (len(topics) > 3)} on channel {self.channel}"


def _check_seconds(name: str, value: float | None) -> float | None:
    return None if value is None else checks.seconds(name, value)


def _check_retry_delay(
    given: float | timedelta | Backoff | DelayFunction | None,
) -> tuple[Backoff, DelayFunction | None]:
    """Return the delays by attempt, and any function that takes precedence over them."""
    if isinstance(given, Backoff):
        if given.attempts is not None:
            raise ValueError("retry_delay cannot limit the attempts; give max_attempts")
        return given, None
    if isinstance(given, int | float | timedelta):
        seconds = checks.delay("retry_delay", given)
        return REQUEUE_DELAY, lambda message: seconds
    if given is not None:
        checks.function("retry_delay", given, "seconds, a timedelta, a Backoff or a function")
    return REQUEUE_DELAY, given


def _check_dead_letter(dead_letter: object) -> str | None:
    """Return the topic that dead letters go to, if they go to one."""
    if dead_letter is None:
        return None
    from simplensq.dead_letters import DeadLetterTopic

    if dead_letter is DeadLetterTopic:
        raise TypeError("dead_letter is the class DeadLetterTopic; call it with a topic's name")
    topic = dead_letter.topic if isinstance(dead_letter, DeadLetterTopic) else dead_letter
    if not isinstance(topic, str):
        checks.function("dead_letter", topic, "a topic, a DeadLetterTopic or a function")
        return None
    return names.check_durable("dead_letter", topic)
