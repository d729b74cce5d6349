"""Consuming over long, uneven, narrow and changing links, on a made-up clock."""

import random
from functools import partial
from statistics import median

import pytest

from tests.model import seeds
from tests.model.consumers import FixedRdy, Process
from tests.model.nsqd import FLUSH_TIMER
from tests.model.world import World
from tests.support.paths import Path, draw_path

LOOPBACK = Path(0.0002)
CHANGE_AT = 3


@pytest.fixture
def make_world(monkeypatch):
    return partial(World, monkeypatch)


def settling_time(*paths):
    return 10 * max(path.longest for path in paths) + 0.25


def keep_backlogged(world, node, spacing=0.0, size=100):
    """Keep more messages on the node than one window, published `spacing` seconds apart."""
    while len(world.nodes[node].queue) < 3000:
        world.publish(1, node, size, age=world.now - len(world.published) * spacing + 10_000)
    world.after(0.02, partial(keep_backlogged, world, node, spacing, size))


def rate_over(world, seconds):
    began = world.now
    world.run(seconds)
    return world.count_done(began) / seconds


@pytest.mark.parametrize("seed", seeds(10))
def test_a_backlog_is_soon_drained_as_fast_as_with_a_fixed_rdy(make_world, seed):
    rng = random.Random(seed)
    routes = [(draw_path(rng), draw_path(rng)) for _ in range(rng.choice([1, 1, 3]))]
    paths = [path for route in routes for path in route]
    job, spacing = rng.choice([0.0005, 0.001, 0.03, 0.3]), rng.choice([0, 0.001, 0.02])
    backlogged = rng.sample(range(len(routes)), rng.randint(1, len(routes)))
    begins_at = rng.choice([0, 2 * CHANGE_AT])

    def measure(start_consumer):
        world = make_world(seed, nodes=len(routes))
        for node, (first, later) in zip(world.nodes, routes, strict=True):
            node.link.path = first
            node.link.change(CHANGE_AT, later)
        for node in backlogged:
            world.after(begins_at, partial(keep_backlogged, world, node, spacing))
        start_consumer(world)
        world.run(max(CHANGE_AT, begins_at) + settling_time(*paths) + 5 * job)
        rate = rate_over(world, max(3, 80 * job, 30 * max(path.longest for path in paths)))
        assert all(node.connections == 1 for node in world.nodes)
        return rate

    tuned = measure(lambda world: Process(world, lambda body: (job, True)))
    fixed = measure(lambda world: FixedRdy(world, job))
    # It may also work on what it fetched before the links narrowed, which is no lasting rate.
    fixed = min(fixed, sum(routes[node][1].rate for node in backlogged) / 134)
    assert tuned >= 0.95 * fixed, (routes, job, spacing, backlogged, begins_at)


@pytest.mark.parametrize("rate", [100, 2000])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (LOOPBACK, Path(0.005)),
        (Path(0.002), Path(0.02)),
        (LOOPBACK, Path(0.002, jitter=0.038)),
        (Path(0.32), Path(0.32)),
        (Path(0.02), Path(0.6)),
        (Path(0.6), LOOPBACK),
    ],
    ids=lambda path: str(path.longest),
)
def test_a_steady_rate_waits_no_longer_than_nsqds_timer(make_world, first, later, rate):
    world = make_world()
    world.nodes[0].link.path = first
    world.nodes[0].link.change(CHANGE_AT, later)
    # Catching up takes as long again, where the rate is near what one window allows.
    settled = CHANGE_AT + 2 * settling_time(first, later)
    world.publish_at_random(rate, settled + 4)
    Process(world)
    world.run(settled)
    began = world.now
    assert world.run(5, lambda: world.now > began + 4 and world.is_all_done())
    assert median(world.latencies(began)) < later.longest / 2 + FLUSH_TIMER


def test_messages_are_prompt_again_after_a_slow_spell(make_world):
    world = make_world()
    world.nodes[0].link.change(1, Path(0.08))
    world.nodes[0].link.change(3, LOOPBACK)
    world.publish_at_random(3000, 10)
    Process(world)
    world.run(9)
    began = world.now
    world.run(1.1)
    assert median(world.latencies(began)) < FLUSH_TIMER / 5


def test_a_backlog_that_the_timestamps_do_not_show_is_found(make_world):
    """The messages were published one round trip apart, so their ages are all the same."""
    world, later = make_world(), Path(0.05)
    Process(world, lambda body: (0.001, True))
    world.publish_at_random(100, 1)
    world.run(2)
    world.nodes[0].link.path = later
    for number in range(20_000):
        world.publish(1, age=-number * 0.0511)
    world.run(2 * settling_time(later))
    assert rate_over(world, 2) > 950


@pytest.mark.parametrize("replies_for", [2, 2.3, 2.6])
def test_a_backlog_is_soon_drained_after_a_peer_has_waited_for_each_reply(make_world, replies_for):
    def reply(body):
        if world.now < ends_at:
            world.after(0.0003, partial(world.publish, 1))
        return 0, True

    world = make_world()
    ends_at = world.now + replies_for
    Process(world, reply)
    world.publish(1)
    world.run(replies_for)
    world.publish(10_000)
    assert world.run(settling_time(LOOPBACK), world.is_all_done)


def test_a_near_node_does_not_hide_a_far_one(make_world):
    world, far = make_world(nodes=3), Path(0.3)
    world.nodes[2].link.change(1, far)
    Process(world, lambda body: (0.00002, True))
    for node in 0, 1:
        world.publish_at_random(200, 12, node=node)
    world.after(2, partial(keep_backlogged, world, 2))
    world.run(2 + settling_time(far))
    began = world.now
    assert rate_over(world, 6) > 0.95 * 2500 / far.round_trip
    near = [body for node in world.nodes[:2] for body in node.stored if body in world.done]
    waits = [world.done[body] - world.published[body] for body in near if world.done[body] > began]
    assert median(waits) < FLUSH_TIMER


def test_deferred_messages_do_not_make_slow_workers_fetch_ahead(make_world):
    """Their ages drift as those of a backlog do, and each is slow to come."""
    world = make_world()
    processes = [Process(world, lambda body: (0.5, True)) for _ in range(4)]
    for number in range(60):
        world.after(0.4 * number, partial(world.publish, 1, age=world.rng.uniform(0, 600)))
    world.run(25)
    assert max(world.latencies()) < 0.51
    assert not any(process.consumer.read_stats().returned for process in processes)


@pytest.mark.parametrize("slow_share", [0, 0.01])
def test_slow_jobs_among_quick_ones_do_not_starve_a_far_loop(make_world, slow_share):
    def job(body):
        is_slow = body.startswith(b"2000.") or world.rng.random() < slow_share
        spent.append((world.now, 3 if is_slow else 0.002))
        return spent[-1][1], True

    world, spent = make_world(round_trip=0.3), []
    keep_backlogged(world, 0)
    Process(world, job)
    world.run(30)
    began = world.now
    world.run(60)
    assert sum(seconds for time, seconds in spent if time > began) > 0.9 * 60


def test_scarce_slots_are_not_handed_out_twice_for_long_after_a_path_slows(make_world):
    world = make_world(nodes=3)
    for node in range(3):
        world.publish(500, node)
        world.nodes[node].link.change(0.1, Path(0.2))
    process = Process(world, lambda body: (0.001, True), max_in_flight=1)
    world.run(5)
    returned = process.consumer.read_stats().returned
    assert rate_over(world, 20) > 0.95 / 0.201
    assert process.consumer.read_stats().returned == returned


@pytest.mark.parametrize("seed", seeds(12))
def test_no_connection_on_which_bytes_are_moving_is_dropped(make_world, seed):
    world = make_world(seed, nodes=1 + seed % 2)
    for index, node in enumerate(world.nodes):
        node.link.wander(600)
        for _ in range(6):
            size = world.rng.choice([100, 50_000, 900_000])
            world.publish(1 if size > 100 else 500, index, size)
    process = Process(world, idle_timeout=world.rng.choice([0, 0.5]))
    assert world.run(600, lambda: process.outcomes)
    assert process.outcomes == [None]
    assert world.tries.keys() == world.published.keys()
    assert all(node.connections == 1 for node in world.nodes)


def test_a_ping_waits_for_as_long_as_the_finishes_ahead_of_it_are_moving(make_world):
    world = make_world()
    world.publish(2500)
    process = Process(world, workers=0, idle_timeout=0, max_in_flight=3000)
    loop, taken = process.subscription.poll(lambda: None), []
    while len(taken) < 2500:
        taken += filter(None, [next(loop)])
        world.run(0.001)
    world.nodes[0].link.path = Path(0.02, rate=3000)
    for message in taken:
        message.finish()
    assert next(loop) is None
    world.run(60)
    assert next(loop, "idle") == "idle"
    assert not world.nodes[0].in_flight


def test_heartbeats_do_not_keep_a_ping_waiting_for_ever(make_world, monkeypatch):
    monkeypatch.setattr("tests.model.nsqd.HEARTBEAT", 1)
    world = make_world()
    process = Process(world, idle_timeout=1)
    world.run(0.5)
    (client,) = world.nodes[0].clients
    client.is_frozen = True
    world.run(7)
    assert process.consumer.read_stats().nodes[0].state == "connected"
    assert world.nodes[0].connections == 2


@pytest.mark.parametrize("size", [200, 20_000])
def test_a_narrow_link_holds_no_more_than_can_be_read_in_closing(make_world, size):
    world = make_world()
    world.nodes[0].link.path = Path(0.02, rate=32_000)
    world.publish(5000, size=size)
    process = Process(world)
    world.run(20)
    process.consumer.begin_close()
    world.run(5)
    assert not world.nodes[0].in_flight
    assert world.nodes[0].commands["timeout"] == 0


def test_a_drain_waits_for_a_body_that_begins_while_a_far_node_is_checked(make_world):
    world = make_world(nodes=2)
    world.nodes[0].link.path = Path(0.002, rate=30_000)
    world.nodes[1].link.path = Path(0.6)
    process = Process(world, idle_timeout=3)
    assert world.run(10, lambda: world.nodes[0].commands["TOUCH"])
    world.run(0.3)
    world.publish(1, size=200_000)
    assert world.run(30, lambda: process.outcomes)
    assert world.is_all_done()


def test_a_little_jitter_does_not_make_a_slow_loop_fetch_ahead(make_world):
    world = make_world()
    Process(world, lambda body: (1.3, True))
    world.run(1)
    world.nodes[0].link.path = Path(0.002, jitter=0.001)
    world.publish(40)
    assert world.run(60, world.is_all_done)
    assert not world.nodes[0].commands["REQ"]
