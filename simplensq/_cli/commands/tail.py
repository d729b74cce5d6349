"""Print a topic's new messages through an ephemeral channel, taking none from its consumers.

On a topic with no durable channel, that would destroy the messages. So tail checks each node over
HTTP before it joins, and refuses to start if one is unsafe or cannot be checked.
"""

from __future__ import annotations

import argparse
import os
import threading
import time
from contextlib import closing, suppress

from simplensq import Backoff, ConnectError, Subscription
from simplensq._cli import servers, terminal
from simplensq._cli.arguments import word
from simplensq._cli.failures import combine
from simplensq._cli.printer import WATCH_ADVICE, Printer, add_printer_options
from simplensq._cli.signals import Interrupted
from simplensq.admin._watch import Watch

EXAMPLES = """
  simplensq tail orders --lookupd 127.0.0.1:4161
  simplensq tail orders -n 10 --json --nsqd 127.0.0.1:14150 --nsqd-http 127.0.0.1:24151
"""

_CHECK_INTERVAL = 1.0
_NO_RECONNECT = Backoff(attempts=0)  # A node that comes back may have lost its durable channel.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", type=word, metavar="TOPIC")
    add_printer_options(parser)
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    given = servers.Servers(args)
    printer = Printer(args, f"tail-{os.urandom(6).hex()}#ephemeral")
    with suppress(Interrupted), closing(printer):
        if args.force:
            while not printer.copy(printer.subscribe(given.client())):
                pass
        else:
            watch = Watch(given.admin(), args.topic, WATCH_ADVICE, needs_durable_channel=True)
            _follow(given, watch, printer, args)


def _follow(
    given: servers.Servers, watch: Watch, printer: Printer, args: argparse.Namespace
) -> None:
    """Stay subscribed to the safe nodes only. The library may not find or reconnect to any."""
    watch.begin()
    safe, errors = watch.find_safe_nodes()
    if errors and not safe:
        raise combine(errors)
    if not safe:
        terminal.report(f"waiting until topic {args.topic!r} exists and has a durable channel")
    joined_at, idle_timeout = time.monotonic(), args.idle_timeout
    while True:
        if safe:
            client = given.client(nsqd=safe, lookupd=None, reconnect=_NO_RECONNECT)
            if _copy_until_change(printer, printer.subscribe(client), watch, safe):
                return
            joined_at = time.monotonic()
        elif idle_timeout is not None and time.monotonic() >= joined_at + idle_timeout:
            if errors:  # An outage must not look like a quiet topic.
                raise combine(errors)
            return
        else:
            printer.unsubscribe()
            time.sleep(_CHECK_INTERVAL / 4)
        safe, errors = watch.find_safe_nodes()


def _copy_until_change(
    printer: Printer, subscription: Subscription, watch: Watch, joined: list[str]
) -> bool:
    """Tell whether the work is over, or should go on after the nodes are checked again."""
    if error := _lost_node(subscription):
        if watch.find_safe_nodes()[0] == joined:
            raise error
        return False  # The topic or the node went away just as it was joined.
    over, changed = threading.Event(), threading.Event()

    def stop_on_change() -> None:
        try:
            while not over.wait(_CHECK_INTERVAL):
                if watch.find_safe_nodes()[0] != joined or _lost_node(subscription):
                    break
        finally:
            changed.set()
            subscription.stop()

    threading.Thread(target=stop_on_change, daemon=True).start()
    try:
        return printer.copy(subscription) and (printer.is_done or not changed.is_set())
    except ConnectError:
        return False
    finally:
        over.set()


def _lost_node(subscription: Subscription) -> Exception | None:
    return next((node.error for node in subscription.stats.nodes if node.error), None)
