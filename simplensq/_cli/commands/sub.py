"""Print each message of a channel as a line, and finish it once it has been written."""

from __future__ import annotations

import argparse
from contextlib import closing, suppress

from simplensq import NSQError
from simplensq._cli import servers
from simplensq._cli.arguments import word
from simplensq._cli.failures import Exit, Failure, explain
from simplensq._cli.printer import WATCH_ADVICE, Printer, add_printer_options
from simplensq._cli.signals import Interrupted
from simplensq._runtime.logs import log
from simplensq._wire.names import EPHEMERAL

EXAMPLES = """
  simplensq sub orders billing -n 100
  simplensq sub orders archive --json --idle-timeout 5 >> orders.jsonl
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", type=word, metavar="TOPIC")
    parser.add_argument("channel", type=word, metavar="CHANNEL")
    add_printer_options(parser)
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    printer, given = Printer(args, args.channel), servers.Servers(args)
    with suppress(Interrupted), given.client() as nsq, closing(printer):
        before_join = None
        if args.channel.endswith(EPHEMERAL) and not args.force:
            from simplensq.admin._watch import Watch

            watch = Watch(given.admin(), args.topic, WATCH_ADVICE)
            watch.begin()
            before_join = watch.before_join
        try:
            while not printer.copy(printer.subscribe(nsq, before_join)):
                pass
        except (Failure, NSQError) as error:
            failure = explain(error)
            if failure.code == Exit.PIPE_CLOSED:  # Other commands lose nothing, so they are silent.
                failure = Failure(failure.code, "the reader closed the pipe")
            raise failure.adding(f"{printer.written} written and finished") from None
        if not (printer.written or given.lookupd):
            printer.unsubscribe()
            _warn_if_never_used(given, args.topic)


def _warn_if_never_used(given: servers.Servers, topic: str) -> None:
    """Subscribing creates the topic, so without lookupd only its counts can show a wrong name."""
    stats = given.quick_stats(topic)
    if not (stats.errors or any(each.message_count or each.depth for each in stats.topics)):
        log.warning("no nsqd has had a message for %s since it started. Check the name", topic)
