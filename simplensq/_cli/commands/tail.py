"""Print a topic's new messages through an ephemeral channel, taking none from its consumers.

On a topic with no durable channel, that would destroy the messages. So tail checks each node over
HTTP before it joins, and refuses to start if one is unsafe or cannot be checked.
"""

from __future__ import annotations

import argparse
import math
import os
import threading
import time
from contextlib import closing, suppress

from simplensq import BacklogError, Backoff, Client, ConnectError
from simplensq._cli import periodic, servers, terminal
from simplensq._cli.arguments import word
from simplensq._cli.failures import combine
from simplensq._cli.printer import WATCH_ADVICE, Printer, add_printer_options
from simplensq._cli.signals import Interrupted
from simplensq.admin._watch import Watch

EXAMPLES = """
  simplensq tail orders --lookupd 127.0.0.1:4161
  simplensq tail orders -n 10 --json --nsqd 127.0.0.1:14150 --nsqd-http 127.0.0.1:24151
"""

_CHECK_INTERVAL = 1.0  # Seconds. New messages are at risk for this long after a channel's deletion.
_OFTEN = {"reconnect": Backoff(maximum=_CHECK_INTERVAL), "lookupd_poll_interval": _CHECK_INTERVAL}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", type=word, metavar="TOPIC")
    add_printer_options(parser)
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    given = servers.Servers(args)
    printer = Printer(args, f"tail-{os.urandom(6).hex()}#ephemeral", is_copy=True)
    with suppress(Interrupted), closing(printer):
        if args.nsqd_http and not args.nsqd:  # Each node then tells its own TCP port.
            admin = given.admin()
            stats = admin.stats(args.topic)
            if not (found := [node.tcp_address for node in stats.nodes if node.stats]):
                raise combine(stats.errors)
            nsq = given.client(nsqd=found, nsqd_http=None, **_OFTEN)
        else:
            nsq = given.client(**_OFTEN)
            admin = nsq.admin
        with nsq:
            if args.force:
                printer.copy(printer.subscribe(nsq, None))
                return
            watch = Watch(admin, args.topic, WATCH_ADVICE, needs_durable_channel=True)
            watch.begin()
            if not _has_safe_node(watch):
                terminal.report(f"waiting until {args.topic!r} exists and has a durable channel")
            while _wait_for_safe_node(watch, printer, args.idle_timeout):
                with suppress(BacklogError):  # The channel went away just as it was joined.
                    if _copy_while_safe(nsq, watch, printer):
                        return


def _has_safe_node(watch: Watch) -> bool:
    safe, errors = watch.find_safe()
    if errors and not safe:  # An outage must not look like a quiet topic.
        raise combine(errors)
    return bool(safe)


def _wait_for_safe_node(watch: Watch, printer: Printer, idle_timeout: float | None) -> bool:
    """Return False if the command is to end first. ``subscribe`` needs a node to begin with."""
    idle_at = time.monotonic() + (math.inf if idle_timeout is None else idle_timeout)
    while not watch.find_safe()[0]:
        if printer.is_done or time.monotonic() >= idle_at:
            return _has_safe_node(watch)
        time.sleep(_CHECK_INTERVAL / 4)
    return True


def _copy_while_safe(nsq: Client, watch: Watch, printer: Printer) -> bool:
    """Tell whether the work is over. Otherwise a node has become unsafe, and has been left."""
    subscription, has_left = printer.subscribe(nsq, watch.before_join), threading.Event()

    def leave_if_unsafe() -> None:
        nodes, is_safe = subscription.stats.nodes, False
        joined = {(node.address, node.topic) for node in nodes if node.state == "connected"}
        try:
            is_safe = joined <= watch.find_safe()[0]
        finally:
            if not is_safe:
                has_left.set()
                subscription.close()

    with periodic.every(_CHECK_INTERVAL, leave_if_unsafe):
        try:
            printer.copy(subscription)
        except ConnectError:  # The loop was idle, and some node was left out.
            if subscription.stats.state == "disconnected" and _has_safe_node(watch):
                raise
    return printer.is_done or not has_left.is_set()
