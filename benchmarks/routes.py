"""The network paths that are measured, besides loopback."""

from collections.abc import Sequence
from typing import NamedTuple

from tests.support.paths import Path

CHANGE_AFTER = 0.5
"""Seconds from the first connection until a route changes."""


class Route(NamedTuple):
    first: Path
    later: Path


def steady(round_trip: float, **details: float) -> Route:
    return Route(Path(round_trip, **details), Path(round_trip, **details))


def longest_round_trip(routes: Sequence[Route]) -> float:
    return max(route.later.longest for route in routes)


def settling_time(routes: Sequence[Route]) -> float:
    """Return how long after its start a consumer must be at full speed.

    That is ten round trips and a quarter of a second after the handshake or the change of route.
    """
    round_trip = longest_round_trip(routes)
    has_change = any(route.first != route.later for route in routes)
    return (CHANGE_AFTER if has_change else 2 * round_trip) + 10 * round_trip + 0.25


ROUTES = {
    "0-5": ("0, then 5 ms", [Route(Path(0), Path(0.005))]),
    "2-20": ("2, then 20 ms", [Route(Path(0.002), Path(0.02))]),
    "20": ("20 ms", [steady(0.02)]),
    "jitter": ("2 to 40 ms", [steady(0.002, jitter=0.038)]),
    "80": ("80 ms", [steady(0.08)]),
    "320": ("320 ms", [steady(0.32)]),
    "600": ("600 ms", [steady(0.6)]),
    "three": ("5, 20 and 80 ms", [steady(0.005), steady(0.02), steady(0.08)]),
}
"""Each name has a title, and a route for each node."""

LINKS = {"256k": ("256 kbit/s", 32_000), "4m": ("4 Mbit/s", 500_000), "40m": ("40 Mbit/s", 5e6)}
"""Each name has a title and bytes a second. Their round trip is 20 ms."""
