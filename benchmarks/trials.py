"""One run of one contender: prepare the topic, time it, and check its work against nsqd."""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

from benchmarks import commands
from benchmarks.bodies import make_bodies
from benchmarks.cases import MOST_MESSAGES, Case, library_of
from benchmarks.contenders.job import MAX_IN_FLIGHT, Job
from benchmarks.errors import Unable
from benchmarks.processes import POLL_INTERVAL, Child
from benchmarks.routes import settling_time
from benchmarks.servers import Servers
from benchmarks.usage import count_threads, cpu_seconds
from simplensq._producer.spool_file import SpoolFile

Figures = dict[str, float]

SETTLE_SECONDS = 0.2
IDLE_SECONDS = 35  # Long enough for a heartbeat on every connection.
STREAM_STEP = 100_000


@dataclasses.dataclass
class Trial:
    case: Case
    entry: str
    python: str
    root: Path
    servers: Servers
    count: int

    def run(self) -> Figures:
        with self.servers.fresh_topic():
            return {"count": self.count, **getattr(self, self.case.trial)()}

    def drain(self) -> Figures:
        total = self.count + self.servers.spare()
        self.servers.create_channel()
        self.servers.load(total)
        self._await_backlog(total)
        if self.entry in commands.PRINT_LINES:
            return self._print_lines()
        if self.entry in commands.MOVE:
            return self._move()
        with self._contender(self.servers.addresses) as child:
            figures = self._measure(child)
            self._await_finished(child, total)
        return figures

    def drain_once_settled(self) -> Figures:
        """Time part of a backlog, from when the consumer must have adapted to the path."""
        case = self.case
        least = min(path.round_trip for route in case.routes for path in route)
        most_rate = 1 / case.pause if case.pause else MAX_IN_FLIGHT / (least + 0.001)
        needed = most_rate * settling_time(case.routes) + self.count + 2 * MAX_IN_FLIGHT
        total = min(int(needed), MOST_MESSAGES) * case.nodes
        self.servers.create_channel()
        self.servers.load(total)
        self._await_backlog(total)
        with self._relays() as addresses, self._contender(addresses) as child:
            report = child.read_report()
            child.wait_until(lambda: self.servers.finished() >= self.count, "finish its messages")
        return {"rate": self.count / report["seconds"], "cpu_us": 1e6 * report["cpu"] / self.count}

    def drain_for_a_while(self) -> Figures:
        self.servers.create_channel()
        self.servers.load(self.count)
        self._await_backlog(self.count)
        with self._contender(self.servers.addresses) as child:
            report = child.read_report()
        handled = self.count if report["count"] is None else report["count"]
        return {"count": handled, "rate": handled / report["seconds"]}

    def burst(self) -> Figures:
        """Time a few slow jobs that arrive at once, against sharing them perfectly."""
        case, servers = self.case, self.servers
        servers.create_channel()
        with ExitStack() as stack:
            for _ in range(case.processes):
                child = stack.enter_context(self._contender(servers.addresses))
            self._await_ready(child, case.processes * case.nodes)
            began = time.monotonic()
            servers.load(self.count)
            self._await_finished(child, self.count)
            seconds = time.monotonic() - began
        return {"slowdown": seconds / (case.pause * self.count / case.processes)}

    def bus(self) -> Figures:
        topics = self._job([]).topic_names
        for topic in topics:
            self.servers.create_channel(topic)
            self.servers.load(self.count // len(topics), topic)
        self._await_backlog(self.count)
        with self._contender(self.servers.addresses) as child:
            figures = self._measure(child) | {"threads": count_threads(child.pid)}
            self._await_finished(child, self.count)
        return figures

    def latency(self) -> Figures:
        self.servers.create_channel()
        with self._relays() as addresses, self._contender(addresses) as child:
            self._await_ready(child, self.case.nodes)
            nsqd_before, total = self.servers.cpu_seconds(), self.count + self._job([]).warm_up
            self.servers.pace(total)
            report = child.read_report()
            figures = self._figures(report, nsqd_before) | {"peak_mib": child.peak_mib()}
            self._await_finished(child, total)
        del figures["rate"]  # It is the publisher's.
        del figures["nsqd_us"]  # Most of it is for the publisher.
        cuts = quantiles(report["latencies"], n=100, method="inclusive")
        return figures | {"p50_ms": cuts[49] / 1e6, "p99_ms": cuts[98] / 1e6}

    def stream(self) -> Figures:
        """Keep a bounded backlog in front of the consumer, and watch its memory."""
        servers, total = self.servers, self.count + self.servers.spare()
        servers.create_channel()
        with self._contender(servers.addresses) as child:
            nsqd_before = servers.cpu_seconds()
            for sent in range(0, total, STREAM_STEP):
                servers.load(min(STREAM_STEP, total - sent))
                child.wait_until(lambda: servers.waiting() < 2 * STREAM_STEP, "keep up")
                if sent <= self.count // 10:
                    early_mib = child.peak_mib()
            figures = self._figures(child.read_report(), nsqd_before)
            self._await_finished(child, total)
            return figures | {"early_mib": early_mib, "peak_mib": child.peak_mib()}

    def idle(self) -> Figures:
        self.servers.create_channel()
        with self._contender(self.servers.addresses) as child:
            self._await_ready(child, self.case.topics)
            before = cpu_seconds(child.pid)
            time.sleep(IDLE_SECONDS)
            share = (cpu_seconds(child.pid) - before) / IDLE_SECONDS
            threads = count_threads(child.pid)
            self.servers.load(1)
            self._await_finished(child, 1)
            return {"core_percent": 100 * share, "peak_mib": child.peak_mib(), "threads": threads}

    def publish(self) -> Figures:
        with self._relays() as addresses, self._contender(addresses) as child:
            figures = self._measure(child)
        _expect("published", self.servers.published(), self.count)
        for route in self.case.routes:
            figures["link_share"] = figures["rate"] * mean(self.case.sizes) / route.later.rate
        return figures

    def request(self) -> Figures:
        if self.entry == "bare":
            return self.publish()
        with self._contender(self.servers.addresses, work="listen") as listener:
            self._await_ready(listener)
            figures = self.publish()
            self._await_finished(listener, self.count)
        return figures

    def once(self) -> Figures:
        reports = []
        with tempfile.TemporaryDirectory() as folder:
            _make_empty_spool(f"{folder}/spool.db")
            command = self._command(
                commands.PUBLISH_ONCE, spool=f"{folder}/spool.db", lookupd=self.servers.lookupd
            )
            for _ in range(self.count):
                with self._child(command) as child:
                    reports.append(child.wait_for_exit())
        _expect("published", self.servers.published(), self.count)
        return {
            "process_ms": 1e3 * median(report["seconds"] for report in reports),
            "cpu_us": 1e6 * median(report["cpu"] for report in reports),
        }

    def publish_lines(self) -> Figures:
        command = self._command(commands.PUBLISH_LINES)
        with tempfile.TemporaryFile() as lines:
            bodies = islice(cycle(make_bodies(self.case.sizes)), self.count)
            lines.writelines(body + b"\n" for body in bodies)
            lines.seek(0)
            nsqd_before = self.servers.cpu_seconds()
            with self._child(command, stdin=lines) as child:
                figures = self._figures(child.wait_for_exit(), nsqd_before)
        _expect("published", self.servers.published(), self.count)
        return figures

    def run_commands(self) -> Figures:
        self.servers.create_channel()
        self.servers.load(self.count)
        self._await_backlog(self.count)
        nsqd_before = self.servers.cpu_seconds()
        with self._child(self._command(commands.RUN_COMMANDS)) as child:
            figures = self._figures(child.wait_for_exit(), nsqd_before)
        if self.entry != "bare":
            _expect("finished", self.servers.finished(), self.count)
        return figures

    def _print_lines(self) -> Figures:
        command = self._command(commands.PRINT_LINES)
        with tempfile.TemporaryFile() as lines:
            nsqd_before = self.servers.cpu_seconds()
            with self._child(command, stdout=lines) as child:
                figures = self._figures(child.wait_for_exit(), nsqd_before)
            lines.seek(0)
            _expect("printed", sum(1 for _ in lines), self.count)
        if self.entry != "nsq_tail":  # It exits without finishing its last messages.
            _expect("finished", self.servers.finished(), self.count)
        return figures

    def _move(self) -> Figures:
        command = self._command(commands.MOVE)
        nsqd_before = self.servers.cpu_seconds()
        with self._child(command, stdout=subprocess.DEVNULL) as child:
            figures = self._figures(child.wait_for_exit(), nsqd_before)
        _expect("published", self.servers.published(f"{self.servers.topic}.moved"), self.count)
        _expect("finished", self.servers.finished(), self.count)
        return figures

    def _child(self, command: list[str], **streams: Any) -> Child:
        return Child(command, self.case.time_limit, root=self.root, **streams)

    def _contender(self, addresses: list[str], work: str = "") -> Child:
        job = json.dumps(dataclasses.asdict(self._job(addresses, work)))
        return self._child([self.python, "-m", "benchmarks.contenders", job])

    def _job(self, addresses: list[str], work: str = "") -> Job:
        case = self.case
        settling = settling_time(case.routes) if case.routes else 0
        return Job(
            library=library_of(self.entry),
            work=work or self.entry.partition(":")[2] or case.work,
            addresses=addresses,
            topic=self.servers.topic,
            count=self.count,
            sizes=case.sizes,
            transport=case.transport,
            ca_file=self.servers.ca_file,
            pause=case.pause,
            live=bool(case.rate),
            overlapping=case.burst > 1 or case.rate > 3000,
            settling_time=settling,
            warm_up=int(case.rate * max(settling, 0.25)),
            time_limit=2 * case.time_limit,
            topics=case.topics,
            busy_threads=case.busy_threads,
        )

    def _command(self, table: dict[str, list[str]], **others: str) -> list[str]:
        address, topic = self.servers.addresses[0], self.servers.topic
        others["http"] = self.servers.http_addresses[0]
        return commands.fill_in(
            table[self.entry], self.python, address, topic, self.count, **others
        )

    @contextmanager
    def _relays(self) -> Iterator[list[str]]:
        """Yield the addresses to connect to."""
        with ExitStack() as stack:
            addresses = []
            for address, route in zip(self.servers.addresses, self.case.routes, strict=False):
                command = [sys.executable, "-m", "benchmarks.relay", address, json.dumps(route)]
                relay = stack.enter_context(Child(command, 2 * self.case.time_limit))
                addresses.append(relay.read_line())
            yield addresses or self.servers.addresses

    def _measure(self, child: Child) -> Figures:
        nsqd_before = self.servers.cpu_seconds()
        return self._figures(child.read_report(), nsqd_before) | {"peak_mib": child.peak_mib()}

    def _figures(self, report: dict[str, Any], nsqd_before: float) -> Figures:
        timed = report.get("count") or self.count
        return {
            "rate": timed / report["seconds"],
            "cpu_us": 1e6 * report["cpu"] / timed,
            "nsqd_us": 1e6 * (self.servers.cpu_seconds() - nsqd_before) / self.count,
        }

    def _await_backlog(self, total: int) -> None:
        """Wait while nsqd copies the messages from the topic to its channel."""
        deadline = time.monotonic() + self.case.time_limit
        while self.servers.waiting() < total and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
        _expect("was offered", self.servers.waiting(), total)

    def _await_ready(self, child: Child, connections: int = 1) -> None:
        ready = self.servers.count_ready_connections
        child.wait_until(lambda: ready() >= connections, "subscribe")
        time.sleep(SETTLE_SECONDS)

    def _await_finished(self, child: Child, total: int) -> None:
        """Wait until nothing is left waiting, in flight or deferred."""
        child.wait_until(lambda: self.servers.finished() == total, "finish every message")


def _make_empty_spool(path: str) -> None:
    """Leave a spool file as it is after an outage."""
    SpoolFile(path, limit=0, timeout=0).append([], deadline=0)


def _expect(verb: str, actual: int, wanted: int) -> None:
    if actual != wanted:
        raise Unable(f"{verb} {actual} messages instead of {wanted}")
