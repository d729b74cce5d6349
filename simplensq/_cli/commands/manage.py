"""Create, delete, empty, pause or unpause a topic or a channel, on every node.

Creating a channel creates its topic too. Emptying a topic drops only the messages that it has not
yet copied to its channels.
"""

from __future__ import annotations

import argparse

from simplensq._cli import servers, terminal
from simplensq._cli.arguments import word
from simplensq._cli.failures import Exit, Failure, combine
from simplensq.admin import IncompleteError

EXAMPLES = """
  simplensq topic delete orders --yes
  simplensq channel create orders billing --lookupd 127.0.0.1:4161
  simplensq channel empty orders billing --yes
"""

_ACTIONS = ("create", "delete", "empty", "pause", "unpause")
_DESTRUCTIVE = ("delete", "empty")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", type=word, choices=_ACTIONS)
    parser.add_argument("topic", type=word, metavar="TOPIC")
    if parser.get_default("command") == "channel":
        parser.add_argument("channel", type=word, metavar="CHANNEL")
    parser.add_argument("-y", "--yes", action="store_true", help="delete or empty without asking")
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    kind = args.command
    names = [args.topic, args.channel] if kind == "channel" else [args.topic]
    action, subject = args.action, f"{kind} {'/'.join(names)!r}"
    must_ask = action in _DESTRUCTIVE and not args.yes
    if must_ask and not terminal.can_ask():
        raise Failure(Exit.USAGE, f"give --yes to {action} {subject}: there is no terminal to ask")

    admin = servers.Servers(args).admin()
    if must_ask:
        stats = admin.stats(names[0])
        if not (count := sum(node.error is None for node in stats.nodes)):
            raise combine(stats.errors)
        if not terminal.confirm(
            f"{action.title()} {subject} on {count} nsqd, and lose its messages?"
        ):
            raise Failure(Exit.DECLINED, "nothing was changed")
    try:
        getattr(admin, f"{action}_{kind}")(*names)
    except IncompleteError as error:
        raise combine(error.errors).adding(f"done on {error.done} nsqd") from None
