"""What is measured. An entry is a library, or ``library:variant`` for another way to use it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import mean

from benchmarks.commands import MOVE, PRINT_LINES, PUBLISH_LINES, PUBLISH_ONCE, RUN_COMMANDS
from benchmarks.contenders.job import MAX_IN_FLIGHT
from benchmarks.environments import PEERS
from benchmarks.routes import LINKS, ROUTES, Route, longest_round_trip, steady

KIB, MIB = 1024, 1024 * 1024
MOST_MESSAGES, MOST_BYTES = 1_000_000, 512 * MIB

STEADY_RATES = (100, 1000, 3000, 10_000, 30_000)
STEADY_NODES = (1, 3, 20)

OURS = ("simplensq", "bare")
EVERYONE = (*OURS, *PEERS)
MIXED = (20,) * 300 + (200,) * 600 + (2 * KIB,) * 90 + (16 * KIB,) * 9 + (MIB,)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    trial: str
    """The method of `Trial` that runs it."""
    entries: Sequence[str]
    work: str = "consume"
    """The function of each contender that does it, unless the entry names a variant."""
    count: int = 10_000
    """Messages in a run or, if `seconds` is set, in the warm-up that sizes the first run."""
    seconds: float | None = 1
    most_rounds: int = 100
    time_limit: int = 30
    sizes: Sequence[int] = (200,)
    nodes: int = 1
    all_on_one: bool = False
    transport: str = "plain"
    pause: float = 0
    rate: int = 0
    """Messages a second, over all nodes. Single ones arrive at random, and bursts evenly."""
    burst: int = 1
    topics: int = 1
    processes: int = 1
    busy_threads: int = 0
    routes: Sequence[Route] = ()
    """What the relay in front of each node does, if there are relays."""

    def count_for(self, rate: float) -> int:
        """Return a round number of messages that take about `seconds` at this rate."""
        if self.seconds is None:
            return self.count
        count = min(rate * self.seconds, MOST_MESSAGES, MOST_BYTES / mean(self.sizes))
        return max(self.count, int(float(f"{count:.2g}")))


def _live(name: str, title: str, entries: Sequence[str], rate: int, **options) -> Case:
    return Case(name, title, "latency", entries, count=2 * rate, seconds=None, rate=rate, **options)


_drain = partial(Case, trial="drain", entries=EVERYONE)
_wide = partial(_drain, entries=(*OURS, "nsq-py"), seconds=0.7)
_large = partial(_wide, entries=(*OURS, "nsq-py", "asyncnsq"))
_fixed = partial(_drain, entries=["simplensq"], seconds=None)
_LIVE = (*OURS, "pynsq")
_STEADY = (*_LIVE, "nsq-py")
_idle = partial(
    Case,
    trial="idle",
    entries=["simplensq"],
    work="bus",
    count=1,
    seconds=None,
    most_rounds=1,
    time_limit=120,
)
_spooled = partial(_fixed, trial="publish", work="flush_spool", most_rounds=1, time_limit=60)
_bus = partial(Case, trial="bus", entries=["simplensq"], work="bus", count=500_000, seconds=None)


def _steady(rate: int, nodes: int) -> Case:
    title = f"A steady {rate:,} messages/s"
    if nodes == 1:
        return _live(f"steady-{rate}", title, _STEADY, rate)
    name, title = f"steady-{rate}x{nodes}", f"{title} over {nodes} nodes"
    return _live(name, title, ("simplensq", "nsq-py"), rate, nodes=nodes)


_GOAL_CASES = [
    _drain("drain", "Drain a backlog"),
    _drain("tls", "Drain over TLS", transport="tls"),
    _drain("snappy", "Drain over snappy", transport="snappy"),
    _drain("deflate", "Drain over deflate", transport="deflate"),
    *(_steady(rate, nodes) for rate in STEADY_RATES for nodes in STEADY_NODES),
    _drain(
        "busy",
        "Drain beside 4 busy threads, for the first 5 s",
        trial="drain_for_a_while",
        count=MOST_MESSAGES,
        seconds=None,
        busy_threads=4,
    ),
    Case(
        "burst-of-jobs",
        "16 jobs of 1.5 s in a burst on 3 nodes, for 8 idle processes",
        "burst",
        ["simplensq"],
        count=16,
        seconds=None,
        nodes=3,
        pause=1.5,
        processes=8,
    ),
    Case(
        "publish",
        "Confirmed publish, and the pipeline",
        "publish",
        ("simplensq:pipeline", "simplensq:with_spool", *EVERYONE),
        work="publish",
        count=2000,
    ),
    Case(
        "publish-many",
        "Publish lists of 1000, and one generator",
        "publish",
        ("simplensq:generator", *EVERYONE),
        work="publish_lists",
        count=20_000,
    ),
    Case(
        "publish-delayed",
        "Publish lists of 1000 with a delay, and a pipeline of different delays",
        "publish",
        ("simplensq:delayed_pipeline", *OURS),
        work="delayed_lists",
        count=20_000,
    ),
    Case(
        "spool",
        "Publish lists of 1000 into a spool, and flush one, against publishing them",
        "publish",
        ("simplensq", "simplensq:into_spool", "simplensq:flush_spool"),
        work="publish_lists",
        count=20_000,
    ),
    _fixed(
        "spool-one",
        "Publish one message at a time into a spool, against plain SQLite inserts",
        trial="publish",
        entries=OURS,
        work="one_into_spool",
        count=2000,
    ),
    _spooled("spool-1e5", "Spool and flush 100,000 messages", count=10**5),
    _spooled("spool-1e6", "Spool and flush 1,000,000 messages", count=10**6),
    Case("once", "Whole process publishing once", "once", [*PUBLISH_ONCE], count=5, seconds=None),
    _drain(
        "workers",
        "batches(1000), run() and run(workers=4) against the plain loop",
        entries=(
            "simplensq",
            "simplensq:batches",
            "simplensq:run",
            "simplensq:run4",
            "simplensq:run_with_telemetry",
        ),
    ),
    _drain(
        "options",
        "dedupe=True, and requeueing every message, against the plain loop",
        entries=("simplensq", "simplensq:dedupe", "simplensq:requeue"),
    ),
    _fixed(
        "one-in-flight", "max_in_flight=1", entries=("simplensq", "pynsq"), work="one_in_flight"
    ),
    _fixed("rate", "rate=20_000", work="at_rate", count=40_000),
    _drain(
        "telemetry",
        "The plain loop with and without metrics",
        entries=("simplensq", "simplensq:telemetry"),
    ),
    _fixed(
        "processes",
        "run(processes=2) against one worker, for 5 ms of CPU each",
        entries=("simplensq:one_worker", "simplensq:processes"),
        pause=0.005,
        count=400,
    ),
    _fixed(
        "processes-empty",
        "run(processes=2) against a loop that feeds a ProcessPoolExecutor, for an empty handler",
        entries=("simplensq:executor", "simplensq:processes"),
        count=30_000,
    ),
    Case("pub", "Command line: publish lines", "publish_lines", [*PUBLISH_LINES], seconds=3),
    _drain(
        "sub",
        "Command line: print or move",
        entries=("simplensq", *PRINT_LINES, *MOVE),
        count=100_000,
        seconds=3,
    ),
    _fixed(
        "run",
        "Command line: run `true` for each message, against a loop of subprocess.run",
        trial="run_commands",
        entries=[*RUN_COMMANDS],
        count=3000,
    ),
    Case(
        "request",
        "Bus.request against two bare confirmed publishes",
        "request",
        OURS,
        work="request",
        count=200,
    ),
    _bus("bus-1", "Bus.process on one subject"),
    _bus("bus-100", "Bus.process on 100 subjects", topics=100),
    _idle("idle", "Idle subscription"),
    _idle("idle-1000", "1,000 idle subscriptions", topics=1000),
    _fixed("drain-1e5", "Drain 100,000 messages", count=10**5),
    _fixed("drain-1e6", "Drain 1,000,000 messages", count=10**6, time_limit=60),
    _fixed(
        "stream-1e7",
        "10,000,000 messages from a concurrent publisher",
        trial="stream",
        count=10**7,
        most_rounds=1,
        time_limit=300,
    ),
]

_WIDE_CASES = [
    _wide("size-20", "Drain 20 B bodies", sizes=[20]),
    _large("size-16k", "Drain 16 KiB bodies", sizes=[16 * KIB], count=1000),
    _large("size-1m", "Drain 1 MiB bodies", sizes=[MIB], count=20),
    _wide("size-mixed", "Drain bodies of 20 B to 1 MiB", sizes=MIXED, count=5000),
    _wide("nodes-3", "Drain 3 nodes, backlog even", nodes=3),
    _wide("nodes-3-one", "Drain 3 nodes, backlog on one", nodes=3, all_on_one=True),
    _wide("nodes-20", "Drain 20 nodes, backlog even", nodes=20),
    _wide("nodes-20-one", "Drain 20 nodes, backlog on one", nodes=20, all_on_one=True),
    _wide("body-1ms", "Drain with a 1 ms loop body", pause=0.001, count=500, seconds=None),
    _wide("body-100ms", "Drain with a 100 ms loop body", pause=0.1, count=5, seconds=None),
    _live("bursts", "Latency in 10 bursts of 100 a second", _LIVE, 1000, burst=100),
]

PATH_PEERS = ("nsq-py", "pynsq")
"""Every peer has a fixed RDY. On loopback, these have the best rate and the best latency."""
PATH_RATES = (100, 2000)
LINK_ENTRIES = ("simplensq:one_list", "simplensq:pipeline", "simplensq:flush_spool")


def _path_cases() -> Iterator[Case]:
    for name, (title, routes) in ROUTES.items():
        round_trip = longest_round_trip(routes)
        on_path = partial(
            Case,
            seconds=None,
            nodes=len(routes),
            routes=routes,
            most_rounds=1 if round_trip > 0.1 else 3,  # There, the path alone decides the figure.
        )
        drain = partial(on_path, trial="drain_once_settled", entries=("simplensq", "nsq-py"))
        # Whole windows, so that the count ends at the same point in a round trip as it began.
        windows = MAX_IN_FLIGHT * min(max(round(1.5 / round_trip), 4), 80)
        yield drain(f"path-{name}", f"Drain a backlog, {title}", count=windows)
        yield drain(f"path-{name}-jobs", f"Drain 1 ms jobs, {title}", count=1500, pause=0.001)
        for rate in PATH_RATES:
            yield on_path(
                f"path-{name}-{rate}",
                f"A steady {rate:,} messages/s, {title}",
                "latency",
                ("simplensq", *PATH_PEERS),
                count=rate * (2 if round_trip < 0.1 else 8),
                rate=rate,
                time_limit=60,
            )
    for name, (title, rate) in LINKS.items():
        yield Case(
            f"link-{name}",
            f"Publish over {title}",
            "publish",
            LINK_ENTRIES,
            count=int(4 * rate / 200),
            seconds=None,
            most_rounds=1,
            routes=[steady(0.02, rate=rate)],
        )


CASES = {case.name: case for case in (*_GOAL_CASES, *_WIDE_CASES, *_path_cases())}


def library_of(entry: str) -> str:
    return entry.partition(":")[0]
