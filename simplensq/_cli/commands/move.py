"""Publish the messages of a channel to a topic, and finish each once nsqd has confirmed it.

It ends when the channel is empty. If it fails or is killed, nothing is lost, and a few messages
may be in both places.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from contextlib import closing
from datetime import datetime, timezone

from simplensq import Batch, Client, NSQError, PublishError
from simplensq._cli import names, servers, signals, terminal
from simplensq._cli.arguments import count, seconds, word
from simplensq._cli.failures import DESTINATION_WORDING, WORDING, Exit, Failure, explain
from simplensq._cli.output import Output
from simplensq._wire.names import EPHEMERAL, check_durable
from simplensq.dead_letters import unwrap

EXAMPLES = """
  simplensq move orders.dead replay --unwrap
  simplensq move orders billing --to orders --lookupd old:4161 --to-lookupd new:4161
"""

_BATCH_COUNT = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC")
    add("channel", type=word, metavar="CHANNEL")
    add("--to", metavar="TOPIC", help="where the messages go (with --unwrap: each to its own)")
    add("--unwrap", action="store_true", help="publish the body inside each dead-letter record")
    add("-n", "--count", type=count, metavar="N", help="end after this many messages")
    add(
        "--idle-timeout",
        type=seconds,
        default=0.5,
        metavar="SECONDS",
        help="end after this long without a message (default: %(default)s)",
    )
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
        with closing(_Mover(writer, args)) as mover:
            try:
                mover.move_all(reader)
            except (NSQError, signals.Interrupted) as error:
                failure = _explain(error, destination is source)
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
    if mover.left:
        terminal.report("new dead letters came during the move, so the channel is not empty")


class _Mover:
    """Closing the subscription requeues every message that this has not finished."""

    def __init__(self, writer: Client, args: argparse.Namespace) -> None:
        self._writer = writer
        self._args = args
        self._began_at = datetime.now(timezone.utc)
        self._progress = terminal.Progress(None, " messages", args.count)
        self.moved = self.unchanged = self.unrouted = self.left = 0
        self.origins: set[str] = set()

    def move_all(self, reader: Client) -> None:
        args = self._args
        messages = reader.subscribe(
            args.topic, args.channel, limit=args.count, idle_timeout=args.idle_timeout
        )
        with signals.postponed(messages.stop):
            for batch in messages.batches(_BATCH_COUNT, wait=0):
                if args.unwrap:
                    self._replay(batch)
                else:
                    self._move(args.to, batch, [message[1] for message in batch])
                if self.left + self.unrouted >= _BATCH_COUNT:  # More would fill max_in_flight.
                    break

    def close(self) -> None:
        self._progress.close()

    def _replay(self, batch: Batch) -> None:
        """Leave new dead letters. If a message failed again, it would go round without end."""
        old = Batch(message for message in batch if message.timestamp <= self._began_at)
        self.left += len(batch) - len(old)
        by_topic: dict[str, tuple[Batch, list[bytes]]] = defaultdict(lambda: (Batch(), []))
        for message in old:
            original = unwrap(message.body)
            topic = self._args.to or (original and original.topic)
            if not topic or topic.endswith(EPHEMERAL):
                self.unrouted += 1
                continue
            if original:
                self.origins.add(original.topic)
            else:
                self.unchanged += 1
            messages, bodies = by_topic[topic]
            messages.append(message)
            bodies.append((original or message).body)
        for topic, (messages, bodies) in by_topic.items():
            self._move(topic, messages, bodies)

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


def _explain(error: BaseException, is_same_cluster: bool) -> Failure:
    if not isinstance(error, PublishError):
        return explain(error)
    return explain(error.__cause__ or error, WORDING if is_same_cluster else DESTINATION_WORDING)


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
