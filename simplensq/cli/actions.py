"""What ``topic`` and ``channel`` share: one action, carried out on every server."""

from __future__ import annotations

import argparse

from simplensq import ServerError
from simplensq.admin import LookupdAdmin, NsqdAdmin
from simplensq.cli import servers, terminal
from simplensq.cli.arguments import word
from simplensq.cli.failures import Exit, Failure, combine
from simplensq.cli.fleet import Fleet, ask_all

_ACTIONS = ("create", "delete", "empty", "pause", "unpause")
_DESTRUCTIVE = ("delete", "empty")
_REGISTERED = ("create", "delete")  # What nsqlookupd keeps track of.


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

    failures: list[Failure] = []
    fleet = Fleet(servers.Servers(args))
    lookupds = fleet.look_up(failures)
    nsqds = [node.admin for node in fleet.nodes(failures)]
    if not nsqds:
        raise combine(failures)
    question = f"{action.title()} {subject} on {len(nsqds)} nsqd, and lose its messages?"
    if must_ask and not terminal.confirm(question):
        raise Failure(Exit.DECLINED, "nothing was changed")

    def act(admin: NsqdAdmin | LookupdAdmin) -> bool:
        """Tell whether this server has the topic or channel. Not every node needs to."""
        try:
            if (action, kind) == ("create", "channel"):
                admin.create_topic(names[0])
            getattr(admin, f"{action}_{kind}")(*names)
        except ServerError as error:
            if error.code in ("TOPIC_NOT_FOUND", "CHANNEL_NOT_FOUND"):
                return False
            raise
        return True

    # The registry goes first, or nodes and consumers would bring back what it still lists.
    if action in _REGISTERED:
        ask_all(lookupds, act, failures)
    done = sum(ask_all(nsqds, act, failures).values())
    if failures:
        raise combine(failures).adding(f"done on {done} nsqd")
    if not done:
        raise Failure(Exit.REFUSED, f"no nsqd has {subject}")
