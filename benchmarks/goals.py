"""The speed goals. Nearly all are ratios of two figures from the same run."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.cases import LINK_ENTRIES, PATH_PEERS, PATH_RATES, STEADY_NODES
from benchmarks.environments import PEERS
from benchmarks.results import Results
from benchmarks.routes import LINKS, ROUTES, longest_round_trip

AT_LEAST, AT_MOST = "≥", "≤"
FLAT = 1.2
"""The most that a cost may grow and still count as flat."""

Reading = Callable[[Results], float | None]


@dataclass(frozen=True)
class Goal:
    title: str
    reading: Reading
    bound: str
    limit: float

    def verdict(self, value: float | None) -> str:
        if value is None:
            return "not measured"
        met = value >= self.limit if self.bound == AT_LEAST else value <= self.limit
        return "met" if met else "missed"


def _figure(case: str, name: str, entry: str = "simplensq") -> Reading:
    return lambda results: results.figure(case, entry, name)


def _best_peer(case: str, name: str, peers: Collection[str] = PEERS) -> Reading:
    def read(results: Results) -> float | None:
        if not set(peers) <= results.cases.get(case, {}).keys():
            return None  # The best might be one that was left out.
        figures = filter(None, (results.figure(case, peer, name) for peer in peers))
        return (max if name == "rate" else min)(figures, default=None)

    return read


def _ratio(above: Reading, below: Reading, scale: float = 1) -> Reading:
    def read(results: Results) -> float | None:
        top, bottom = above(results), below(results)
        return scale * top / bottom if top and bottom else None

    return read


def _versus(case: str, name: str, rival: str | None, entry: str = "simplensq") -> Reading:
    """Compare with a rival in the same case; `None` stands for the best peer."""
    below = _figure(case, name, rival) if rival else _best_peer(case, name)
    return _ratio(_figure(case, name, entry), below)


def _growth(larger: str, smaller: str, scale: float = 1) -> Reading:
    return _ratio(_figure(larger, "cpu_us"), _figure(smaller, "cpu_us"), scale)


def _extra_memory(results: Results) -> float | None:
    many, one = (results.figure(case, "simplensq", "peak_mib") for case in ("idle-1000", "idle"))
    return many - one if many and one else None


def _goals() -> Iterator[tuple[str, Reading, str, float]]:
    yield "Drain: rate / bare", _versus("drain", "rate", "bare"), AT_LEAST, 0.9
    yield "Drain: rate / asyncnsq", _versus("drain", "rate", "asyncnsq"), AT_LEAST, 3
    yield "Drain: CPU / nsq-py", _versus("drain", "cpu_us", "nsq-py"), AT_MOST, 0.45
    for case, title in ("tls", "TLS"), ("snappy", "snappy"), ("deflate", "deflate"):
        yield f"Drain over {title}: rate / best peer", _versus(case, "rate", None), AT_LEAST, 2
        yield f"Drain over {title}: rate / bare", _versus(case, "rate", "bare"), AT_LEAST, 0.8
    for case, title, limit in (
        ("nodes-3", "3 nodes", 0.7),
        ("nodes-20", "20 nodes", 0.6),
        ("size-1m", "1 MiB bodies", 0.85),
    ):
        yield f"Drain {title}: rate / bare", _versus(case, "rate", "bare"), AT_LEAST, limit
    yield "Drain beside busy threads: rate / best peer", _versus("busy", "rate", None), AT_LEAST, 1

    for rate, rival, most_cpu, most_p50 in (
        (100, "pynsq", 3, 0.01),
        (1000, "pynsq", 1.2, 0.05),
        (3000, "pynsq", 0.5, 0.15),
        (10_000, "nsq-py", 1.2, 0.6),
        (30_000, "nsq-py", 0.8, None),
    ):
        case, title = f"steady-{rate}", f"Steady {rate:,}/s"
        yield f"{title}: CPU / {rival}", _versus(case, "cpu_us", rival), AT_MOST, most_cpu
        if most_p50:
            yield f"{title}: p50 / {rival}", _versus(case, "p50_ms", rival), AT_MOST, most_p50
        for nodes in STEADY_NODES[1:]:
            reading = _growth(f"{case}x{nodes}", case)
            yield f"{title}: CPU, {nodes} nodes / 1", reading, AT_MOST, 2 if nodes < 20 else 3.5
    yield "Steady 100/s: p99 / pynsq", _versus("steady-100", "p99_ms", "pynsq"), AT_MOST, 0.05
    yield (
        "Burst of slow jobs on 8 processes: time / ideal",
        _figure("burst-of-jobs", "slowdown"),
        AT_MOST,
        1.1,
    )

    for title, case, entry, speedup in (
        ("publish", "publish", "simplensq", 1.3),
        ("publish_many, lists", "publish-many", "simplensq", 1.15),
        ("publish_many, generator", "publish-many", "simplensq:generator", 1.15),
    ):
        versus = partial(_versus, case, rival="asyncnsq", entry=entry)
        yield f"{title}: rate / asyncnsq", versus("rate"), AT_LEAST, speedup
    yield "publish: CPU / bare", _versus("publish", "cpu_us", "bare"), AT_MOST, 1.15
    yield "publish_many: CPU / bare", _versus("publish-many", "cpu_us", "bare"), AT_MOST, 1.25
    reading = _versus("publish", "rate", None, "simplensq:pipeline")
    yield "pipeline: rate / best peer's confirmed publish", reading, AT_LEAST, 10
    for title, entry, limit in (
        ("library", "simplensq", 0.5),
        ("with a spool file", "simplensq:spool", 0.6),
        ("command", "simplensq:pub", 0.5),
    ):
        reading = _versus("once", "process_ms", None, entry)
        yield f"Publishing once, {title}: time / best peer", reading, AT_MOST, limit
    reading = _versus("publish", "rate", "simplensq", "simplensq:with_spool")
    yield "publish with a spool and healthy nodes: rate / without", reading, AT_LEAST, 0.95
    for title, entry in ("publish_many into a spool", "into_spool"), ("Flush", "flush_spool"):
        reading = _versus("spool", "rate", "simplensq", f"simplensq:{entry}")
        yield f"{title}: rate / publish_many", reading, AT_LEAST, 0.15
    reading = _versus("spool-one", "rate", "bare")
    yield "publish into a spool: rate / SQLite insert with a WAL", reading, AT_LEAST, 0.4
    reading = _ratio(_figure("spool-1e6", "peak_mib"), _figure("spool-1e5", "peak_mib"))
    yield "Spool's peak memory: 10⁶ / 10⁵ messages", reading, AT_MOST, FLAT

    for title, case, entry in (
        ("batches(1000)", "workers", "simplensq:batches"),
        ("run()", "workers", "simplensq:run"),
        ("run(workers=4)", "workers", "simplensq:run4"),
        ("simplensq sub", "sub", "simplensq:sub"),
    ):
        reading = _versus(case, "rate", "simplensq", entry)
        yield f"{title}: rate / plain loop", reading, AT_LEAST, 0.7
    for title, case, entry, rival, limit in (
        ("simplensq move: rate / plain loop", "sub", "move", "", 0.4),
        ("Plain loop with telemetry: rate / without", "telemetry", "telemetry", "", 0.9),
        ("run(processes=2), 5 ms: rate / one worker", "processes", "processes", ":one_worker", 1.7),
        (
            "run(processes=2), empty: rate / executor",
            "processes-empty",
            "processes",
            ":executor",
            1,
        ),
    ):
        yield (
            title,
            _versus(case, "rate", f"simplensq{rival}", f"simplensq:{entry}"),
            AT_LEAST,
            limit,
        )
    for title, case, entry, rival, limit in (
        ("dedupe=True: rate / plain loop", "options", ":dedupe", "simplensq", 0.65),
        ("Requeueing every message: rate / plain loop", "options", ":requeue", "simplensq", 0.4),
        ("max_in_flight=1: rate / pynsq", "one-in-flight", "", "pynsq", 0.8),
        (
            "run(), telemetry, no SDK: rate / without",
            "workers",
            ":run_with_telemetry",
            "simplensq:run",
            0.5,
        ),
        ("publish_many with a delay: rate / bare", "publish-delayed", "", "bare", 0.85),
        ("pipeline of delays: rate / bare", "publish-delayed", ":delayed_pipeline", "bare", 0.85),
        ("simplensq run: rate / subprocess.run", "run", ":run", "bare", 0.8),
    ):
        yield title, _versus(case, "rate", rival, f"simplensq{entry}"), AT_LEAST, limit
    yield "rate=20_000: µs of CPU for each message", _figure("rate", "cpu_us"), AT_MOST, 10
    for case, tool, limit in ("pub", "to_nsq", 20), ("sub", "nsq_tail", 5):
        reading = _versus(case, "rate", tool, f"simplensq:{case}")
        yield f"simplensq {case}: rate / {tool}", reading, AT_LEAST, limit
    reading = _versus("request", "rate", "simplensq", entry="bare")
    yield "Bus.request: time / two bare publishes", reading, AT_MOST, 5
    reading = _ratio(_figure("bus-100", "rate"), _figure("bus-1", "rate"))
    yield "Bus with 100 subjects: rate / one subject", reading, AT_LEAST, 0.7
    yield "Bus with 100 subjects: threads", _figure("bus-100", "threads"), AT_MOST, 8
    yield "Idle subscription: percent of a core", _figure("idle", "core_percent"), AT_MOST, 0.5
    title = "1,000 idle subscriptions"
    yield f"{title}: percent of a core", _figure("idle-1000", "core_percent"), AT_MOST, 2
    yield f"{title}: threads", _figure("idle-1000", "threads"), AT_MOST, 4
    yield f"{title}: MiB more than one", _extra_memory, AT_MOST, 40

    yield "CPU per message: 10⁶ / 10⁵ messages", _growth("drain-1e6", "drain-1e5"), AT_MOST, FLAT
    yield "CPU per message: 20 nodes / 1", _growth("nodes-20", "drain"), AT_MOST, 1.5
    yield "CPU per byte: 1 MiB / 16 KiB", _growth("size-1m", "size-16k", 1 / 64), AT_MOST, FLAT
    reading = _ratio(_figure("stream-1e7", "peak_mib"), _figure("stream-1e7", "early_mib"))
    yield "Peak memory: 10⁷ / 10⁶ messages", reading, AT_MOST, FLAT


def _path_goals() -> Iterator[tuple[str, Reading, str, float]]:
    for name, (title, routes) in ROUTES.items():
        for kind, work in ("", "Backlog"), ("-jobs", "Backlog of 1 ms jobs"):
            reading = _versus(f"path-{name}{kind}", "rate", "nsq-py")
            yield f"{work}, {title}: rate / nsq-py", reading, AT_LEAST, 0.95
        for rate in PATH_RATES:
            case = f"path-{name}-{rate}"
            reading = _ratio(_figure(case, "p50_ms"), _best_peer(case, "p50_ms", PATH_PEERS))
            limit = 0.5 if rate == 100 and longest_round_trip(routes) <= 0.08 else 1
            yield f"Steady {rate:,}/s, {title}: p50 / best peer", reading, AT_MOST, limit
    for name, (title, _) in LINKS.items():
        for entry, work in zip(LINK_ENTRIES, ("publish_many", "pipeline", "Flush"), strict=True):
            reading = _figure(f"link-{name}", "link_share", entry)
            yield f"{work} over {title}: rate / link", reading, AT_LEAST, 0.85


GOALS = [Goal(*row) for row in (*_goals(), *_path_goals())]
