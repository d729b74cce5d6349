"""What ``topic`` and ``channel`` share: one action, carried out on every server."""

from __future__ import annotations

import argparse

from simplensq.admin import IncompleteError
from simplensq.cli import servers, terminal
from simplensq.cli.arguments import word
from simplensq.cli.failures import Exit, Failure, combine

_ACTIONS = ("create", "delete", "empty", "pause", "unpause")
_DESTRUCTIVE = ("delete", "empty")


def configure(parser: argparse.ArgumentParser, *names: str) -> None:
    parser.add_argument("action", type=word, choices=_ACTIONS)
    for name in names:
        parser.add_argument(name, type=word, metavar=name.upper())
    parser.add_argument("-y", "--yes", action="store_true", help="delete or empty without asking")
    servers.configure(parser)


def run(args: argparse.Namespace, kind: str, *names: str) -> None:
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
