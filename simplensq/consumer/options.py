"""The options of a subscription, checked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from simplensq import checks
from simplensq.backoff import Backoff
from simplensq.consumer.retries import REQUEUE_DELAY
from simplensq.message import Message
from simplensq.wire import names

if TYPE_CHECKING:
    from simplensq.dead_letters import DeadLetterTopic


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
        rate: float | None,
        auto_touch: bool,
        backoff: Backoff | None,
        max_attempts: int | None,
        dead_letter: str | DeadLetterTopic | Callable[[Message], object] | None,
        retry_delay: Backoff | Callable[[Message], float] | None,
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
        if idle_timeout is not None:
            checks.seconds("idle_timeout", idle_timeout)
        self.idle_timeout = idle_timeout
        self.max_in_flight = checks.integer("max_in_flight", max_in_flight)
        self.rate = None if rate is None else checks.rate("rate", rate)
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

        if max_attempts is not None:
            checks.integer("max_attempts", max_attempts, most=65_535)
            if dead_letter is None:
                raise ValueError("max_attempts needs dead_letter, so that nothing is lost")
        self.max_attempts = max_attempts
        self.retry_delays, self.retry_delay_function = REQUEUE_DELAY, None
        if isinstance(retry_delay, Backoff):
            if retry_delay.attempts is not None:
                raise ValueError("retry_delay cannot limit the attempts; give max_attempts")
            self.retry_delays = retry_delay
        elif retry_delay is not None:
            checks.function("retry_delay", retry_delay, "a Backoff or a function")
            self.retry_delay_function = retry_delay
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


def _check_dead_letter(dead_letter: object) -> str | None:
    """Return the topic that dead letters go to, if they go to one."""
    if dead_letter is None:
        return None
    from simplensq.dead_letters import DeadLetterTopic

    topic = dead_letter.topic if isinstance(dead_letter, DeadLetterTopic) else dead_letter
    if not isinstance(topic, str):
        checks.function("dead_letter", topic, "a topic, a DeadLetterTopic or a function")
        return None
    if names.check("dead_letter", topic).endswith(names.EPHEMERAL):
        raise ValueError(f"dead_letter {topic!r} is ephemeral, so nsqd may drop messages")
    return topic
