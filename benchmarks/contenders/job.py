"""What the harness asks of one contender's process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, repeat

from benchmarks.bodies import make_bodies

CHANNEL = "bench"
MAX_IN_FLIGHT = 2500
LARGEST_OUTPUT_BUFFER = 64 * 1024
LIST_LENGTH = 1000
BUSY_SECONDS = 5
DELAY = 600


@dataclass(frozen=True)
class Job:
    library: str
    work: str
    addresses: Sequence[str]
    topic: str
    count: int
    sizes: Sequence[int]
    transport: str
    ca_file: str
    pause: float
    live: bool
    """Whether time-stamped messages arrive during the run, instead of waiting in a backlog."""
    overlapping: bool
    """Whether they arrive less than a round trip apart."""
    settling_time: float
    """Seconds after the start in which messages are not timed."""
    warm_up: int
    """How many live messages come before the `count` that are timed."""
    time_limit: int
    topics: int
    busy_threads: int

    @property
    def topic_names(self) -> list[str]:
        return [self.topic, *(f"{self.topic}.{number}" for number in range(1, self.topics))]

    @property
    def features(self) -> dict[str, int]:
        """The IDENTIFY fields that suit this job best, which the peers take as keywords."""
        features: dict[str, int] = {}
        if not self.live:
            features["output_buffer_size"] = LARGEST_OUTPUT_BUFFER
        if self.transport != "plain":
            features["tls_v1" if self.transport == "tls" else self.transport] = True
        return features

    def bodies(self) -> Iterator[bytes]:
        return islice(cycle(make_bodies(self.sizes)), self.count)

    def lists(self) -> Iterator[list[bytes]]:
        return repeat(list(islice(self.bodies(), LIST_LENGTH)), self.count // LIST_LENGTH)


def host_and_port(address: str) -> tuple[str, int]:
    host, port = address.split(":")
    return host, int(port)
