"""Publish the messages of a channel to a topic, and finish each once nsqd has confirmed it.

It ends when the channel is empty. If it fails or is killed, nothing is lost, and a few messages
may be in both places.
"""

from __future__ import annotations

import argparse
from contextlib import closing

from simplensq import Batch, Client, NSQError, PublishError
from simplensq.cli import backlog, servers, signals, terminal
from simplensq.cli.arguments import count, seconds, word
from simplensq.cli.failures import Exit, Failure, explain
from simplensq.cli.output import Output
from simplensq.dead_letters import unwrap

EXAMPLES = """
  simplensq move orders.dead replay --to orders --unwrap
  simplensq move orders billing --to orders --lookupd old:4161 --to-lookupd new:4161
"""

_BATCH_COUNT = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC")
    add("channel", type=word, metavar="CHANNEL")
    add("--to", required=True, metavar="TOPIC", help="where the messages go")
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
    backlog.check_durable("topic", args.to)
    if args.to == args.topic and args.count is None:
        _refuse_endless_move(source, destination, args.topic)
    with source.client() as reader, destination.client() as writer:
        limit, waiting = args.count, backlog.count(source, args.topic, args.channel)
        if args.unwrap and limit is None:
            limit = waiting  # A message that fails again comes back, and would go round for ever.
        with closing(_Mover(writer, args.to, args.unwrap, limit)) as mover:
            try:
                messages = reader.subscribe(
                    args.topic, args.channel, limit=limit, idle_timeout=args.idle_timeout
                )
                with signals.postponed(messages.stop):
                    for batch in messages.batches(_BATCH_COUNT, wait=0):
                        mover.move(batch)
            except (NSQError, signals.Interrupted) as error:
                raise _explain(error, destination is source).adding(
                    f"{mover.moved} moved"
                ) from None
    output.print(f"moved: {mover.moved}")
    if args.unwrap and mover.unchanged:
        terminal.report(f"{mover.unchanged} message(s) were not records, and were moved unchanged")


class _Mover:
    def __init__(self, writer: Client, topic: str, unwraps: bool, limit: int | None) -> None:
        self._writer = writer
        self._topic = topic
        self._unwraps = unwraps
        self._progress = terminal.Progress(None, " messages", limit)
        self.moved = self.unchanged = 0

    def move(self, batch: Batch) -> None:
        bodies = [message[1] for message in batch]
        if self._unwraps:
            inner = list(map(unwrap, bodies))
            self.unchanged += inner.count(None)
            bodies = [new or old for new, old in zip(inner, bodies, strict=True)]
        try:
            self._writer.publish_many(self._topic, bodies)
        except PublishError as error:
            unconfirmed = {body for _, body in error.unconfirmed}
            pairs = zip(batch, bodies, strict=True)
            self._finish(Batch(message for message, body in pairs if body not in unconfirmed))
            raise  # Closing the subscription requeues the others.
        self._finish(batch)

    def close(self) -> None:
        self._progress.close()

    def _finish(self, batch: Batch) -> None:
        batch.finish()
        self.moved += len(batch)
        self._progress.update(self.moved)


def _explain(error: BaseException, is_same_cluster: bool) -> Failure:
    if not isinstance(error, PublishError):
        return explain(error)
    failure = explain(error.__cause__ or error)
    return failure if is_same_cluster else servers.about_destination(failure)


def _refuse_endless_move(source: servers.Servers, destination: servers.Servers, topic: str) -> None:
    """Go on only if the two clusters are shown to have no node in common."""
    advice = "give -n to move a fixed number of messages"
    sources, destinations = (each.admin().stats(topic) for each in (source, destination))
    identities = {node.identity for node in sources.nodes if node.identity}
    if destination is source or any(node.identity in identities for node in destinations.nodes):
        raise Failure(Exit.USAGE, f"this would feed {topic!r} into itself without end; {advice}")
    if errors := sources.errors or destinations.errors:
        failure = explain(errors[0])
        (reason,) = (failure if sources.errors else servers.about_destination(failure)).lines
        risk = f"if the clusters share a node, this feeds {topic!r} into itself without end"
        raise Failure(Exit.DECLINED, f"{risk}, and that cannot be checked: {reason}; or {advice}")
