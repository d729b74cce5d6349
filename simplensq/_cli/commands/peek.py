"""Print messages that are waiting in a channel, and leave them there.

NSQ cannot show a message without delivering it. So each one is requeued: it goes to the back of
the queue, and its attempts go up by one.
"""

from __future__ import annotations

import argparse

from simplensq import Batch
from simplensq._cli import names, servers, terminal
from simplensq._cli.arguments import count, word
from simplensq._cli.failures import combine
from simplensq._cli.output import Output, add_format_option, choose_format

EXAMPLES = """
  simplensq peek orders billing
  simplensq peek orders.dead replay -n 100 | jq .error
"""

_WAIT = 1.0  # Seconds to wait for the first message, and then for the others.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC")
    add("channel", type=word, metavar="CHANNEL")
    add("-n", "--count", type=count, default=10, metavar="N", help="at most (default: 10)")
    add_format_option(parser)
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    given, output, batch = servers.Servers(args), Output(), Batch()
    with given.client() as nsq:
        if obstacle := names.check_source(given, args.topic, args.channel):
            terminal.report(obstacle)
        most = max(args.count, 1)
        messages = nsq.subscribe(
            args.topic, args.channel, limit=args.count, max_in_flight=most, idle_timeout=_WAIT
        )
        batch = next(messages.batches(most, wait=_WAIT), batch)
        errors = [node.error for node in messages.stats.nodes if node.error]
    # Closing has requeued the messages, so a slow reader of the output holds none of them.
    for line in map(choose_format(args.json, output), batch):
        output.write_all(line + b"\n")
    if errors and len(batch) < args.count:
        raise combine(errors)
