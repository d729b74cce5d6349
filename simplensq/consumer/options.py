"""The options of a subscription, checked once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING

from simplensq import checks
from simplensq.backoff import Backoff
from simplensq.consumer.retries import REQUEUE_DELAY
from simplensq.message import Message
from simplensq.wire import names

if TYPE_CHECKING:
    from simplensq.dead_letters import DeadLetterTopic


class Options:
    """The arguments of :meth:`simplensq.Client.subscribe`, which lists and documents them."""

    def __init__(self, given: SimpleNamespace) -> None:
        self._dead_letter: str | DeadLetterTopic | Callable[[Message], object] | None = (
            given.dead_letter
        )
        dead_letter_topic = _check_dead_letter(given.dead_letter)
        self.topics = names.Topics(given.topic, except_for=dead_letter_topic)
        if dead_letter_topic in self.topics.names:
            raise ValueError(
                f"dead_letter {dead_letter_topic!r} is a topic that this subscription reads"
            )
        self.channel = names.check("channel", given.channel)
        self.limit = None if given.limit is None else checks.integer("limit", given.limit, least=0)
        if given.idle_timeout is not None:
            checks.seconds("idle_timeout", given.idle_timeout)
        self.idle_timeout: float | None = given.idle_timeout
        self.max_in_flight = checks.integer("max_in_flight", given.max_in_flight)
        self.rate = None if given.rate is None else checks.rate("rate", given.rate)
        self.sample_rate = checks.integer("sample_rate", given.sample_rate, least=0, most=99)
        self.auto_touch = checks.flag("auto_touch", given.auto_touch)
        self.all_nodes = checks.flag("all_nodes", given.all_nodes)
        checks.instance("backoff", given.backoff, (Backoff, type(None)), "a Backoff or None")
        self.backoff: Backoff | None = given.backoff
        if not isinstance(given.dedupe, bool):
            checks.function("dedupe", given.dedupe)
        self.dedupe_key: Callable[[Message], Hashable] | None = (
            attrgetter("id") if given.dedupe is True else given.dedupe or None
        )

        if given.max_attempts is not None:
            checks.integer("max_attempts", given.max_attempts, most=65_535)
            if given.dead_letter is None:
                raise ValueError("max_attempts needs dead_letter, so that nothing is lost")
        self.max_attempts: int | None = given.max_attempts
        self.retry_delays = REQUEUE_DELAY
        self.retry_delay_function: Callable[[Message], float] | None = None
        if isinstance(given.retry_delay, Backoff):
            if given.retry_delay.attempts is not None:
                raise ValueError("retry_delay cannot limit the attempts; give max_attempts")
            self.retry_delays = given.retry_delay
        elif given.retry_delay is not None:
            checks.function("retry_delay", given.retry_delay, "a Backoff or a function")
            self.retry_delay_function = given.retry_delay
        if given.before_join is not None:
            checks.function("before_join", given.before_join)
        self.before_join: Callable[[str, str], object] | None = given.before_join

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
