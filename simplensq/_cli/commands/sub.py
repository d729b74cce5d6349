"""Print each message of a channel as a line.

A message is finished once its line is on disk, or has been read from the pipe. To finish it only
if a job succeeds, use 'simplensq run'.
"""

from __future__ import annotations

import argparse
from contextlib import closing, suppress

from simplensq import NSQError
from simplensq._cli import names, servers, terminal
from simplensq._cli.arguments import word
from simplensq._cli.failures import Exit, Failure, explain
from simplensq._cli.printer import WATCH_ADVICE, Printer, add_printer_options
from simplensq._cli.signals import Interrupted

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
        is_unused = names.report_new_channel(given, args.topic, args.channel)
        before_join = None
        if not args.force:
            before_join = names.guard_backlog(nsq, args.topic, args.channel, WATCH_ADVICE)
        try:
            while not printer.copy(printer.subscribe(nsq, before_join)):
                pass
        except (Failure, NSQError) as error:
            failure = explain(error)
            if failure.code == Exit.PIPE_CLOSED:  # Other commands lose nothing, so they are silent.
                failure = Failure(failure.code, "the reader closed the pipe")
            raise failure.adding(f"{printer.finished} written and finished") from None
        # Subscribing creates the topic, so without lookupd only its counts can show a wrong name.
        if is_unused and not (printer.finished or given.has_lookupd):
            terminal.report(
                f"no nsqd has had a message for {args.topic} since it started. Check the name"
            )
