"""Show the topics and channels of all nodes, added up."""

from __future__ import annotations

import argparse
import json
import time
from contextlib import suppress
from typing import Any

from simplensq.cli import servers, terminal
from simplensq.cli.arguments import seconds, word
from simplensq.cli.failures import Exit, Failure, combine
from simplensq.cli.fleet import Fleet, ask_all
from simplensq.cli.signals import Interrupted
from simplensq.cli.sink import Sink
from simplensq.cli.tally import Tally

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
    fleet, sink = Fleet(servers.Servers(args)), Sink()
    if args.watch:
        with suppress(Interrupted):
            _watch(args, fleet, sink)
        return
    failures: list[Failure] = []
    topics = _read(fleet, args.topic, failures).topics()
    if not topics and not failures and args.topic:
        raise Failure(Exit.REFUSED, f"no nsqd has topic {args.topic!r}")
    if topics or not failures:
        sink.print(_json(topics, failures) if args.json else _table(topics, _COUNTS))
    if failures:
        raise combine(failures)


def _watch(args: argparse.Namespace, fleet: Fleet, sink: Sink) -> None:
    earlier = None
    while True:
        failures: list[Failure] = []
        tally = _read(fleet, args.topic, failures)
        topics = tally.topics(earlier)
        if failures and not topics and not earlier:
            raise combine(failures)
        if args.json:
            sink.print(_json(topics, failures))
        else:
            table = _table(topics, _COUNTS | _RATES)
            sink.print(_CLEAR_SCREEN + table if sink.is_terminal else f"{table}\n")
        for line in combine(failures).lines if failures else ():
            terminal.say(line)
        earlier = tally
        time.sleep(args.interval)


def _read(fleet: Fleet, topic: str | None, failures: list[Failure]) -> Tally:
    fleet.look_up(failures)
    answers = ask_all(fleet.nodes(failures), lambda node: node.admin.stats(topic), failures)
    return Tally({node.admin.url: stats for node, stats in answers.items()}, time.perf_counter())


def _json(topics: list[dict[str, Any]], failures: list[Failure]) -> str:
    return json.dumps({"topics": topics, "complete": not failures})


def _table(topics: list[dict[str, Any]], columns: dict[str, str]) -> str:
    rows = [["TOPIC", "CHANNEL", *columns.values(), "PAUSED"]]
    for topic in topics:
        for entry in (topic, *topic["channels"]):
            cells = [topic["name"], "-" if entry is topic else entry["name"]]
            cells += (str(entry.get(column, "-")) for column in columns)
            cells.append(f"{entry['paused']}/{entry['nodes']}" if entry["paused"] else "-")
            rows.append(list(map(terminal.escape, cells)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<".ljust(len(widths), ">")
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows)
