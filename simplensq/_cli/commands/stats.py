"""Show the topics and channels of all nodes, added up, and the health of each node."""

from __future__ import annotations

import argparse
import json
import time
from contextlib import suppress
from typing import Any

from simplensq._cli import servers, terminal
from simplensq._cli.arguments import seconds, word
from simplensq._cli.failures import Exit, Failure, combine
from simplensq._cli.output import Output
from simplensq._cli.signals import Interrupted
from simplensq.admin import ChannelStats, ClusterAdmin, ClusterStats, TopicStats

Entry = dict[str, Any]
_Counted = TopicStats | ChannelStats

EXAMPLES = """
  simplensq stats --lookupd 127.0.0.1:4161
  simplensq stats orders --watch
  simplensq stats orders --clients
  simplensq stats orders --json | jq '.topics[].channels[].depth'
"""

_NAMES = {"topic": "TOPIC", "channel": "CHANNEL"}
_COUNTS = {
    "depth": "DEPTH",
    "in_flight": "IN-FLIGHT",
    "deferred": "DEFERRED",
    "clients": "CLIENTS",
    "messages": "MESSAGES",
}
_RATES = {"in_rate": "IN/S", "out_rate": "OUT/S"}
_TROUBLE = {"paused": "PAUSED", "requeued": "REQUEUED", "timed_out": "TIMED-OUT"}
_NODES = {"address": "NSQD", "health": "HEALTH"}
_CLIENT_NAMES = {
    "node": "NSQD",
    "client_id": "CLIENT",
    "remote_address": "ADDRESS",
    "user_agent": "AGENT",
}
_CLIENT_COUNTS = {
    "ready_count": "RDY",
    "in_flight": "IN-FLIGHT",
    "message_count": "MESSAGES",
    "finish_count": "FINISHED",
    "requeue_count": "REQUEUED",
}
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC", nargs="?", help="show only this topic")
    add("--clients", action="store_true", help="also show each consumer's connection")
    add("--watch", action="store_true", help="repeat until stopped, with messages per second")
    add("--interval", type=seconds, default=2, metavar="SECONDS", help="for --watch (default: 2)")
    add("--json", action="store_true", help="write each reading as one line of JSON")
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    admin, output = servers.Servers(args).admin(), Output()
    if args.watch:
        with suppress(Interrupted):
            _watch(args, admin, output)
        return
    stats = admin.stats(args.topic)
    if not stats.topics and not stats.errors and args.topic:
        raise Failure(Exit.REFUSED, f"no nsqd has topic {args.topic!r}")
    if any(node.stats for node in stats.nodes):
        output.print(_format(Report(stats, time.perf_counter()), None, args))
    if stats.errors:
        raise combine(stats.errors)


def _watch(args: argparse.Namespace, admin: ClusterAdmin, output: Output) -> None:
    earlier = None
    while True:
        stats = admin.stats(args.topic)
        report = Report(stats, time.perf_counter())
        if stats.errors and not stats.topics and not earlier:
            raise combine(stats.errors)
        text = _format(report, earlier, args)
        if not args.json:
            text = _CLEAR_SCREEN + text if output.is_terminal else f"{text}\n"
        output.print(text)
        for line in combine(stats.errors).lines if stats.errors else ():
            terminal.report(line)
        earlier = report
        time.sleep(args.interval)


def _format(report: Report, earlier: Report | None, args: argparse.Namespace) -> str:
    stats, topics = report.stats, report.topics(earlier)
    nodes = [{"address": node.tcp_address, "health": node.health} for node in stats.nodes]
    if args.json:
        fields = {"topics": topics, "nodes": nodes, "complete": not stats.errors}
        return json.dumps(fields | {"clients": report.clients()} if args.clients else fields)
    rows = [
        entry
        | {
            "topic": topic["name"],
            "channel": "-" if entry is topic else entry["name"],
            "paused": f"{entry['paused']}/{entry['nodes']}" if entry["paused"] else "-",
        }
        for topic in topics
        for entry in (topic, *topic["channels"])
    ]
    counts = _COUNTS | (_RATES if args.watch else {}) | _TROUBLE
    tables = [_table(rows, _NAMES, counts), _table(nodes, _NODES, {})]
    if args.clients:
        tables.append(_table(report.clients(), _NAMES | _CLIENT_NAMES, _CLIENT_COUNTS))
    return "\n\n".join(tables)


def _table(entries: list[Entry], texts: dict[str, str], numbers: dict[str, str]) -> str:
    """The two dicts map the keys to show to their headings."""
    columns = texts | numbers
    rows = [list(columns.values())]
    rows += (
        [terminal.escape(str(each.get(key, ""))) or "-" for key in columns] for each in entries
    )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * len(texts) + ">" * len(numbers)
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows)


class Report:
    """One reading of every node, taken at the time ``at``."""

    def __init__(self, stats: ClusterStats, at: float) -> None:
        self.stats = stats
        self._at = at
        self._by_node: dict[tuple[str, str], dict[str, _Counted]] = {}
        for node in stats.nodes:
            for topic in node.stats.topics if node.stats else ():
                for each in list[_Counted]([topic, *topic.channels]):
                    self._by_node.setdefault(_key(topic, each), {})[node.tcp_address] = each

    def topics(self, earlier: Report | None = None) -> list[Entry]:
        """Return the totals, with the rates since ``earlier`` if that is given."""
        return [
            self._entry(topic, topic, earlier)
            | {"channels": [self._entry(topic, channel, earlier) for channel in topic.channels]}
            for topic in self.stats.topics
        ]

    def clients(self) -> list[Entry]:
        """Return one entry for each consumer's connection."""
        return [
            {"topic": topic, "channel": channel, "node": node, **vars(client)}
            for (topic, channel), nodes in sorted(self._by_node.items())
            for node, stats in nodes.items()
            if isinstance(stats, ChannelStats)
            for client in stats.clients
        ]

    def _entry(self, topic: TopicStats, total: _Counted, earlier: Report | None) -> Entry:
        key = _key(topic, total)
        nodes = self._by_node[key].values()
        entry = {
            "name": total.name,
            "nodes": len(nodes),
            "depth": total.depth,
            "messages": total.message_count,
            "paused": sum(each.paused for each in nodes),
        }
        if isinstance(total, ChannelStats):
            entry |= {
                "in_flight": total.in_flight,
                "deferred": total.deferred,
                "clients": len(total.clients),
                "requeued": total.requeue_count,
                "timed_out": total.timeout_count,
            }
        return entry | self._rates(key, earlier) if earlier else entry

    def _rates(self, key: tuple[str, str], earlier: Report) -> dict[str, float]:
        """Compare node by node, so that one which appears or restarts makes no spike."""
        came = went = 0
        for node, now in self._by_node[key].items():
            then = earlier._by_node.get(key, {}).get(node, now)
            if (new := now.message_count - then.message_count) >= 0:
                came += new
                went += max(new + _unfinished(then) - _unfinished(now), 0)
        elapsed = self._at - earlier._at
        return {"in_rate": round(came / elapsed, 1), "out_rate": round(went / elapsed, 1)}


def _key(topic: TopicStats, each: _Counted) -> tuple[str, str]:
    return topic.name, "" if each is topic else each.name


def _unfinished(stats: _Counted) -> int:
    return stats.unfinished if isinstance(stats, ChannelStats) else stats.depth
