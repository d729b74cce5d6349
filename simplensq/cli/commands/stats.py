"""Show the topics and channels of all nodes, added up."""

from __future__ import annotations

import argparse
import json
import time
from contextlib import suppress

from simplensq.admin import ClusterAdmin, ClusterStats
from simplensq.cli import servers, terminal
from simplensq.cli.arguments import seconds, word
from simplensq.cli.failures import Exit, Failure, combine
from simplensq.cli.report import Entry, Report
from simplensq.cli.signals import Interrupted
from simplensq.cli.sink import Sink

EXAMPLES = """
  simplensq stats --lookupd 127.0.0.1:4161
  simplensq stats orders --watch
  simplensq stats orders --json | jq '.topics[].channels[].depth'
"""

_COUNTS = {
    "depth": "DEPTH",
    "in_flight": "IN-FLIGHT",
    "deferred": "DEFERRED",
    "clients": "CLIENTS",
    "messages": "MESSAGES",
}
_RATES = {"in_rate": "IN/S", "out_rate": "OUT/S"}
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC", nargs="?", help="show only this topic")
    add("--watch", action="store_true", help="repeat until stopped, with messages per second")
    add("--interval", type=seconds, default=2, metavar="SECONDS", help="for --watch (default: 2)")
    add("--json", action="store_true", help="write each reading as one line of JSON")
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    admin, sink = servers.Servers(args).admin(), Sink()
    if args.watch:
        with suppress(Interrupted):
            _watch(args, admin, sink)
        return
    stats = admin.stats(args.topic)
    if not stats.topics and not stats.errors and args.topic:
        raise Failure(Exit.REFUSED, f"no nsqd has topic {args.topic!r}")
    if stats.topics or not stats.errors:
        topics = Report(stats, time.perf_counter()).topics()
        sink.print(_json(topics, stats) if args.json else _table(topics, _COUNTS, stats))
    if stats.errors:
        raise combine(stats.errors)


def _watch(args: argparse.Namespace, admin: ClusterAdmin, sink: Sink) -> None:
    earlier = None
    while True:
        stats = admin.stats(args.topic)
        report = Report(stats, time.perf_counter())
        topics = report.topics(earlier)
        if stats.errors and not topics and not earlier:
            raise combine(stats.errors)
        if args.json:
            sink.print(_json(topics, stats))
        else:
            table = _table(topics, _COUNTS | _RATES, stats)
            sink.print(_CLEAR_SCREEN + table if sink.is_terminal else f"{table}\n")
        for line in combine(stats.errors).lines if stats.errors else ():
            terminal.say(line)
        earlier = report
        time.sleep(args.interval)


def _json(topics: list[Entry], stats: ClusterStats) -> str:
    nodes = [{"address": node.tcp_address, "health": node.health} for node in stats.nodes]
    return json.dumps({"topics": topics, "nodes": nodes, "complete": not stats.errors})


def _table(topics: list[Entry], columns: dict[str, str], stats: ClusterStats) -> str:
    rows = [["TOPIC", "CHANNEL", *columns.values(), "PAUSED"]]
    for topic in topics:
        for entry in (topic, *topic["channels"]):
            cells = [topic["name"], "-" if entry is topic else entry["name"]]
            cells += (str(entry.get(column, "-")) for column in columns)
            cells.append(f"{entry['paused']}/{entry['nodes']}" if entry["paused"] else "-")
            rows.append(list(map(terminal.escape, cells)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<".ljust(len(widths), ">")
    lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows]
    unhealthy = (node for node in stats.nodes if node.health.startswith("NOK"))
    lines += (terminal.escape(f"nsqd {node.tcp_address}: {node.health}") for node in unhealthy)
    return "\n".join(lines)
