"""Publishing over slow, long and changing links, and to a slow nsqd, on a made-up clock."""

from collections import Counter
from functools import partial

import pytest

from simplensq import Backoff, ConnectError, PublishError
from simplensq._producer.connection import PubConnection
from tests.model import seeds
from tests.model.producers import make_producer
from tests.model.world import World
from tests.support import numbered
from tests.support.paths import Path


@pytest.fixture
def make_world(monkeypatch):
    return partial(World, monkeypatch)


def publishes(world):
    return sum((node.publishes for node in world.nodes), Counter())


@pytest.mark.parametrize("seed", seeds(20))
def test_on_links_with_no_fault_each_message_is_stored_once(make_world, seed):
    world = make_world(seed, nodes=1 + seed % 3)
    for node in world.nodes:
        node.link.wander(600)
    nsq, bodies = make_producer(world), []
    for call in range(6):
        count, size = world.rng.choice([(1, 10), (40, 10), (5000, 10), (2000, 300), (5, 300_000)])
        batch = [b"%d:%b" % (call, body) for body in numbered(count, size)]
        if count == 1:
            nsq.publish("t", *batch)
        else:
            assert nsq.publish_many("t", batch, delay=world.rng.choice([0, 0, 1])) == count
        bodies += batch
        world.run(world.rng.choice([0, 5]))
    assert publishes(world) == Counter(bodies)
    assert all(node.connections <= 1 for node in world.nodes)


@pytest.mark.parametrize("round_trip", [0.0002, 0.08, 0.6])
@pytest.mark.parametrize(("rate", "size"), [(32_000, 200), (32_000, 500_000), (2_000_000, 2000)])
def test_a_slow_link_is_kept_full(make_world, round_trip, rate, size):
    world = make_world()
    world.nodes[0].link.path = Path(round_trip, rate=rate)
    bodies, began = numbered(max(20 * rate // size, 2), size), world.now
    make_producer(world).publish_many("t", bodies)
    assert publishes(world) == Counter(bodies)
    assert len(bodies) * size / (world.now - began) > 0.85 * rate


@pytest.mark.parametrize("seconds_each", [0.001, 0.03])
def test_an_nsqd_that_stores_slowly_gets_each_message_once(make_world, seconds_each):
    world, bodies = make_world(seconds_to_store=seconds_each), numbered(3000)
    assert make_producer(world, timeout=1).publish_many("t", bodies) == 3000
    assert publishes(world) == Counter(bodies)


def test_a_retry_does_better_when_nsqd_has_turned_slow(make_world):
    world, bodies = make_world(), numbered(6000)
    nsq = make_producer(world, timeout=1)
    nsq.publish_many("t", bodies[:3000])
    world.nodes[0].seconds_to_store = 0.01
    nsq.publish_many("t", bodies[3000:])
    assert publishes(world).keys() == set(bodies)
    assert max(publishes(world).values()) == 2


def test_what_was_confirmed_before_a_link_died_is_counted(make_world):
    world, bodies = make_world(), numbered(5000, 1000)
    link = world.nodes[0].link
    link.path = Path(0.0002, rate=500_000)
    link.stall(3, 1000)
    began = world.now
    with pytest.raises(PublishError) as caught:
        make_producer(world).publish_many("t", bodies)
    assert isinstance(caught.value.__cause__, ConnectError)
    assert caught.value.confirmed == publishes(world).total() > 1000
    assert [body for _, body in caught.value.unconfirmed] == bodies[caught.value.confirmed :]
    assert world.now - began == pytest.approx(3 + 5, abs=0.2)


def test_a_node_that_takes_bytes_and_never_confirms_is_not_tried_for_ever(make_world):
    world = make_world(seconds_to_store=10**6)
    world.nodes[0].link.path = Path(0.02, rate=100_000)
    began = world.now
    with pytest.raises(PublishError, match="0 confirmed"):
        make_producer(world).publish_many("t", numbered(1, 500_000))
    assert world.now - began < 2 * (5 + 5) + 1


def test_a_large_body_is_sent_again_in_full_after_its_connection_is_cut(make_world):
    world, bodies = make_world(), numbered(3, 500_000)
    world.nodes[0].link.path = Path(0.02, rate=32_000)
    world.after(10, lambda: world.nodes[0].clients[0].hang_up())
    make_producer(world).publish_many("t", bodies)
    assert publishes(world) == Counter(bodies)


@pytest.mark.parametrize(("size", "is_confirmed"), [(130_000, True), (500_000, False)])
def test_one_publish_may_use_its_whole_timeout_and_no_more(make_world, size, is_confirmed):
    world = make_world(nodes=2)
    nsq = make_producer(world)
    nsq.publish_many("t", numbered(2))
    for node in world.nodes:
        node.link.path = Path(0.02, rate=32_000)
    began = world.now
    try:
        nsq.publish("t", bytes(size))
    except PublishError:
        assert not is_confirmed
    assert world.now - began < 5.1
    assert publishes(world)[bytes(size)] == is_confirmed


@pytest.mark.parametrize("delay", [0, 1])
def test_an_unusually_large_body_waits_until_no_reply_is_due(make_world, monkeypatch, delay):
    """nsqd may refuse it with a reset, and replies that were lost so would cause duplicates."""

    def note_and_start(connection, command, *args):
        if large in command:
            due.append(connection.unconfirmed + command.partition(large)[0][1:].count(b"DPUB"))
        start(connection, command, *args)

    world, large, due, start = make_world(round_trip=0.08), bytes(2000), [], PubConnection.start
    monkeypatch.setattr(PubConnection, "start", note_and_start)
    bodies = [*numbered(1000), large, b"last"]
    make_producer(world).publish_many("t", bodies, delay=delay)
    assert (due, list(world.nodes[0].publishes)) == ([0], bodies)


def test_a_slow_handshake_is_not_cut_short_to_leave_time_for_other_nodes(make_world):
    world = make_world(nodes=3, round_trip=1.4)
    make_producer(world).publish("t", b"x")
    assert [node.connections for node in world.nodes] == [1, 0, 0]


@pytest.mark.parametrize(("quiet", "connections"), [(20, 1), (600, 2)])
def test_a_connection_that_a_firewall_may_have_forgotten_is_not_used(
    make_world, quiet, connections
):
    world = make_world()
    nsq = make_producer(world)
    nsq.publish("t", b"first")
    world.run(quiet)
    nsq.publish("t", b"second")
    assert world.nodes[0].connections == connections


def test_a_node_that_has_worked_since_it_last_hung_is_soon_used_again(make_world):
    world = make_world(nodes=2)
    nsq, node = make_producer(world, reconnect=Backoff(maximum=1000)), world.nodes[0]
    for attempt in range(3):
        node.seconds_to_store = 4
        for body in b"one", b"for each":
            nsq.publish("t", body)
        node.seconds_to_store = 0
        world.run(10)
        for _ in range(2):
            nsq.publish("t", b"%d" % attempt)
        assert node.publishes[b"%d" % attempt] == 1
