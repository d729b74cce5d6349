"""Print each message of a channel as a line, and finish it once it has been written."""

from __future__ import annotations

import argparse
from contextlib import closing, suppress

from simplensq import NSQError
from simplensq.cli import printer, servers
from simplensq.cli.arguments import word
from simplensq.cli.failures import Exit, Failure, explain
from simplensq.cli.signals import Interrupted

EXAMPLES = """
  simplensq sub orders billing -n 100
  simplensq sub orders archive --json --idle-timeout 5 >> orders.jsonl
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", type=word, metavar="TOPIC")
    parser.add_argument("channel", type=word, metavar="CHANNEL")
    printer.configure(parser)
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    output = printer.Printer(args, args.channel)
    with suppress(Interrupted), servers.Servers(args).client() as nsq, closing(output):
        try:
            while not output.copy(output.join(nsq)):
                pass
        except (Failure, NSQError) as error:
            failure = explain(error)
            if failure.code == Exit.PIPE_CLOSED:  # Other commands lose nothing by it, and are mute.
                failure = Failure(failure.code, "the reader closed the pipe")
            raise failure.adding(f"{output.written} written and finished") from None
