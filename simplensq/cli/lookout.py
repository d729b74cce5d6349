"""Where a topic can be watched without harm.

A topic with no channel keeps its messages for the first one. If that is ephemeral, they vanish
with it. So a node is safe only while the topic has a durable channel there. A node that lacks the
topic is not: joining would create it, and swallow whatever is published next.
"""

from __future__ import annotations

from typing import NamedTuple

from simplensq.cli import terminal
from simplensq.cli.failures import Exit, Failure, combine
from simplensq.cli.fleet import Fleet, ask_all


class Survey(NamedTuple):
    safe: list[str]
    """The TCP addresses to join."""
    unsafe: list[str]
    """Those that have the topic, and no durable channel on it."""
    unchecked: list[Failure]


class Lookout:
    def __init__(self, fleet: Fleet, topic: str) -> None:
        self._fleet = fleet
        self._topic = topic
        self._said: set[str] = set()

    def first_survey(self) -> Survey:
        """Refuse to begin if any node is unsafe or cannot be checked."""
        survey = self._survey()
        if survey.unchecked:
            raise combine(survey.unchecked).adding("tail joins no node unchecked without --force")
        if survey.unsafe:
            reason = self._objection(", ".join(survey.unsafe))
            raise Failure(Exit.DECLINED, f"{reason}; create one, or give --force")
        if not survey.safe:
            terminal.say(f"waiting until topic {self._topic!r} exists and has a durable channel")
        return survey

    def survey(self) -> Survey:
        """Look again, and mention each node that has newly been left out."""
        survey = self._survey()
        reasons = {line for failure in survey.unchecked for line in failure.lines}
        reasons.update(map(self._objection, survey.unsafe))
        for reason in sorted(reasons - self._said):
            terminal.say(f"not watching for now: {reason}")
        self._said = reasons
        return survey

    def _survey(self) -> Survey:
        survey, lookups = Survey([], [], []), list[Failure]()
        self._fleet.look_up(lookups)
        nodes = self._fleet.nodes(survey.unchecked)
        if not nodes:  # Otherwise a lookupd that is down puts nothing at risk.
            survey.unchecked.extend(lookups)
        answers = ask_all(nodes, lambda node: node.admin.stats(self._topic), survey.unchecked)
        for node in sorted(answers, key=lambda node: node.tcp_address):
            if topic := answers[node].topic(self._topic):
                durable = any(not c.name.endswith("#ephemeral") for c in topic.channels)
                (survey.safe if durable else survey.unsafe).append(node.tcp_address)
        return survey

    def _objection(self, place: str) -> str:
        return (
            f"topic {self._topic!r} has no durable channel on nsqd {place}, "
            "so tail would take its messages and destroy them"
        )
