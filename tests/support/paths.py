"""What a network path is like, for the model and for relays."""

import math
from typing import NamedTuple


class Path(NamedTuple):
    round_trip: float
    jitter: float = 0
    """A round trip takes up to this much longer."""
    rate: float = math.inf
    """Bytes a second in each direction, for all connections together."""

    @property
    def longest(self):
        return self.round_trip + self.jitter

    def one_way(self, rng):
        return (self.round_trip + self.jitter * rng.random()) / 2

    @property
    def segment(self):
        """How many bytes pass at a time."""
        return int(min(max(self.rate * 0.002, 1400), 1 << 18))


def draw_path(rng):
    """Return anything from loopback to a satellite, steady or not, and wide or narrow."""
    round_trip = rng.choice([0.0002, 0.002, 0.005, 0.02, 0.08, 0.32, 0.6])
    jitter = rng.choice([0, 0, round_trip / 2, 0.04])
    return Path(round_trip, jitter, rng.choice([math.inf, math.inf, 32_000, 500_000, 10**7]))
