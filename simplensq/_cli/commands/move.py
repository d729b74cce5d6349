"""Publish the messages of a channel to a topic, and finish each once nsqd has confirmed it.

It ends when the channel is empty, and says what stays there. If it fails or is killed, nothing is
lost, and a few messages may be in both places.
"""

from __future__ import annotations

import argparse
import os
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress
from datetime import datetime, timedelta, timezone

from simplensq import Batch, Client, Message, NSQError, PublishError
from simplensq._cli import names, periodic, servers, signals, terminal
from simplensq._cli.arguments import add_end_options, word
from simplensq._cli.failures import DESTINATION_WORDING, WORDING, Exit, Failure, explain
from simplensq._cli.output import Output
from simplensq._wire.names import EPHEMERAL, check_durable
from simplensq.dead_letters import unwrap

EXAMPLES = """
  simplensq move orders.dead replay --unwrap
  simplensq move orders billing --to orders --lookupd old:4161 --to-lookupd new:4161
"""

_BATCH_COUNT = 1000
_MOST_HELD = 1500  # With one more batch, that fills max_in_flight.
_TOUCH_INTERVAL = 0.5  # Seconds. nsqd allows no message timeout below one.
# With --mem-queue-size=0, nsqd drops an ephemeral message that comes before the first RDY.
_CLOCK_TRIES = 10
_CLOCK_WAIT = 0.1  # Seconds for each try.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC")
    add("channel", type=word, metavar="CHANNEL")
    add("--to", metavar="TOPIC", help="where the messages go (with --unwrap: each to its own)")
    add("--unwrap", action="store_true", help="publish the body inside each dead-letter record")
    add_end_options(parser, idle_timeout=0.5)
    servers.configure_destination(parser)
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    source, output = servers.Servers(args), Output()
    destination = source.destination(args)
    if args.to is not None:
        check_durable("topic", args.to)
    elif not args.unwrap:
        raise Failure(
            Exit.USAGE, "give --to, or --unwrap to send dead letters where they came from"
        )
    if args.to == args.topic and args.count is None:
        _refuse_endless_move(source, destination, args.topic)
    with source.client() as reader, destination.client() as writer:
        names.check_source(source, args.topic, args.channel)
        is_new = args.to and names.is_new_topic(destination, args.to)
        with closing(_Mover(reader, writer, args)) as mover:
            try:
                mover.move_all()
            except (NSQError, signals.Interrupted) as error:
                is_other = destination is not source and isinstance(error, PublishError)
                failure = explain(error, DESTINATION_WORDING if is_other else WORDING)
                raise failure.adding(f"{mover.moved} moved") from None
    output.print(f"moved: {mover.moved}")
    if is_new and mover.moved:
        terminal.report(f"no nsqd had topic {args.to!r}, so it has been created")
    if mover.unchanged:
        terminal.report(f"{mover.unchanged} message(s) were not records, and were moved unchanged")
    if len(mover.origins) > 1 and args.to:
        terminal.report(f"the records came from {len(mover.origins)} topics, and all went to --to")
    if mover.unrouted:
        terminal.report(f"{mover.unrouted} message(s) name no durable topic, and stay; give --to")
    if mover.new:
        terminal.report(f"{mover.new} dead letter(s) came during the move, and stay")
    is_any_hidden = _report_what_stays(source, args.topic, args.channel)
    if mover.is_blocked:
        raise Failure(Exit.DECLINED, "too many messages have to stay, so any others were not seen")
    if is_any_hidden and not mover.has_reached_limit:
        raise Failure(Exit.DECLINED, "some messages could not be read, so they were not moved")


class _Mover:
    """A message that has to stay is held until the end, or nsqd would deliver it again."""

    def __init__(self, reader: Client, writer: Client, args: argparse.Namespace) -> None:
        self._reader = reader
        self._writer = writer
        self._args = args
        self._began_at = time.monotonic()
        self._began_by_node: dict[str, datetime] = {}
        self._progress = terminal.Progress(None, " messages", args.count)
        self._held = Batch()
        self.moved = self.unchanged = self.unrouted = self.new = 0
        self.origins: set[str] = set()
        self.is_blocked = False
        """The held messages left no room for others."""
        self.has_reached_limit = False
        """The move ended at the count or the duration that was asked for."""

    def move_all(self) -> None:
        args = self._args
        self._messages = messages = self._reader.subscribe(
            args.topic,
            args.channel,
            limit=args.count,
            idle_timeout=args.idle_timeout,
            duration=args.duration,
        )
        began_at = time.monotonic()
        with signals.postponed(messages.stop), periodic.every(_TOUCH_INTERVAL, self._keep_held):
            for batch in messages.batches(_BATCH_COUNT, wait=0):
                if args.unwrap:
                    self._replay(batch)
                else:
                    self._move(args.to, batch, [message[1] for message in batch])
                if len(self._held) >= _MOST_HELD:
                    self._give_up()
        is_late = args.duration is not None and time.monotonic() >= began_at + args.duration
        self.has_reached_limit = is_late or self.moved + len(self._held) == args.count

    def close(self) -> None:
        self._held.requeue(delay=0, backoff=False)
        self._progress.close()

    def _keep_held(self) -> None:
        for message in self._held.copy():
            message.touch()
        if self._held and self._messages.stats.state == "stalled":  # --max-rdy-count is low.
            self._give_up()

    def _give_up(self) -> None:
        self.is_blocked = True
        self._messages.stop()

    def _replay(self, batch: Batch) -> None:
        """Leave new dead letters. If a message failed again, it would go round without end."""
        by_topic: dict[str, tuple[Batch, list[bytes]]] = defaultdict(lambda: (Batch(), []))
        for message in batch:
            original = unwrap(message.body)
            topic = self._args.to or (original and original.topic)
            if self._is_new(message):
                self.new += 1
                self._held.append(message)
            elif not topic or topic.endswith(EPHEMERAL):
                self.unrouted += 1
                self._held.append(message)
            else:
                if original:
                    self.origins.add(original.topic)
                else:
                    self.unchanged += 1
                messages, bodies = by_topic[topic]
                messages.append(message)
                bodies.append((original or message).body)
        for topic, (messages, bodies) in by_topic.items():
            self._move(topic, messages, bodies)

    def _is_new(self, message: Message) -> bool:
        """Tell whether it came after the move began, by the clock of the node that stamped it."""
        if (node := message.nsqd) not in self._began_by_node:
            now = _read_clock(self._reader, node)
            self._began_by_node[node] = now - timedelta(seconds=time.monotonic() - self._began_at)
        return message.timestamp > self._began_by_node[node]

    def _move(self, topic: str, batch: Batch, bodies: list[bytes]) -> None:
        try:
            self._writer.publish_many(topic, bodies)
        except PublishError as error:
            unconfirmed = {body for _, body in error.unconfirmed}
            pairs = zip(batch, bodies, strict=True)
            self._finish(Batch(message for message, body in pairs if body not in unconfirmed))
            raise
        self._finish(batch)

    def _finish(self, batch: Batch) -> None:
        batch.finish()
        self.moved += len(batch)
        self._progress.update(self.moved)


def _read_clock(nsq: Client, node: str) -> datetime:
    """Return a node's time. It shows that only on a message, so one is sent to a new topic."""
    topic = f"_clock.{os.urandom(8).hex()}{EPHEMERAL}"
    with suppress(NSQError), nsq.for_node(node) as direct:
        is_ready = threading.Event()
        loop = direct.subscribe(topic, f"move{EPHEMERAL}").poll(is_ready.set)
        for _ in range(_CLOCK_TRIES):
            if message := next(loop):
                message.finish()
                return message.timestamp
            is_ready.clear()
            direct.publish(topic, b"now")
            is_ready.wait(_CLOCK_WAIT)
    terminal.report(f"cannot read the clock of nsqd {node}, so this machine's tells what is new")
    return datetime.now(timezone.utc)


def _report_what_stays(source: servers.Servers, topic: str, channel: str) -> bool:
    """Tell whether any of the messages that stay were out of a consumer's reach."""
    if (stats := source.quick_stats(topic)).errors:
        terminal.report(f"cannot check what stays: {explain(stats.errors[0]).lines[0]}")
        return False
    if not ((total := stats.topic(topic)) and (found := total.channel(channel))):
        return False
    is_paused, waiting = total.paused or found.paused, total.depth + found.depth
    counts = {
        "paused" if is_paused else "waiting": waiting,
        "in flight to other consumers": found.in_flight,
        "deferred": found.deferred,
    }
    if staying := ", ".join(f"{count} {state}" for state, count in counts.items() if count):
        terminal.report(f"still in {topic}/{channel}: {staying}")
    return bool(found.in_flight or found.deferred or (is_paused and waiting))


def _refuse_endless_move(source: servers.Servers, destination: servers.Servers, topic: str) -> None:
    """Go on only if the two clusters are shown to have no node in common."""
    advice = "give -n to move a fixed number of messages"
    endless = Failure(Exit.USAGE, f"this would feed {topic!r} into itself without end; {advice}")
    if destination is source:
        raise endless
    sources, destinations = (each.admin().stats(topic) for each in (source, destination))
    identities = {node.identity for node in sources.nodes if node.identity}
    if any(node.identity in identities for node in destinations.nodes):
        raise endless
    if errors := sources.errors or destinations.errors:
        (reason,) = explain(errors[0], WORDING if sources.errors else DESTINATION_WORDING).lines
        risk = f"if the clusters share a node, this feeds {topic!r} into itself without end"
        raise Failure(Exit.DECLINED, f"{risk}, and that cannot be checked: {reason}; or {advice}")
