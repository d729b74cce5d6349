"""Flow control against a model of nsqd, with a made-up clock."""

from functools import partial
from random import Random
from statistics import median

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.model.consumers import Process
from tests.model.nsqd import FLUSH_TIMER, HEARTBEAT
from tests.model.world import World
from tests.support.paths import draw_path


@pytest.fixture
def make_world(monkeypatch):
    return partial(World, monkeypatch)


def publish_at_random(world, rate, seconds):
    world.publish_at_random(rate, seconds)
    world.run(seconds + 0.1)


class Machine(RuleBasedStateMachine):
    """Whatever happens, the ceiling holds, and a willing loop gets every message in the end."""

    @initialize(
        nodes=st.sampled_from([1, 2, 3, 6, 12]),
        ceiling=st.sampled_from([1, 2, 5, 10, 60, 2500]),
        max_rdy=st.sampled_from([1, 7, 2500]),
        round_trip=st.sampled_from([0.0002, 0.02]),
        workers=st.sampled_from([1, 4]),
    )
    def build(self, ceiling, workers, **shape):
        self.patch, self.ceiling, self.seconds_each = pytest.MonkeyPatch(), ceiling, 0
        self.world = World(self.patch, **shape)
        self.process = Process(
            self.world, lambda body: (self.seconds_each, True), workers, max_in_flight=ceiling
        )
        self.has_leaked = self.has_changed_route = False

    @rule(node=st.integers(0, 11), count=st.sampled_from([1, 2, 17, 90]))
    def publish(self, node, count):
        self.world.publish(count, node % len(self.world.nodes))

    @rule(seconds=st.sampled_from([0, 0.001, 0.05, 1.5]))
    def change_pace(self, seconds):
        self.seconds_each = seconds

    @rule(node=st.integers(0, 11), seed=st.integers(0, 99))
    def change_route(self, node, seed):
        self.world.nodes[node % len(self.world.nodes)].link.path = draw_path(Random(seed))
        self.has_changed_route = True

    @rule(node=st.integers(0, 11), count=st.sampled_from([1, 30]))
    def replay_after_a_crash(self, node, count):
        self.world.nodes[node % len(self.world.nodes)].replay(count)
        self.has_leaked = True

    @rule(seconds=st.sampled_from([0.0001, 0.002, 0.03, 0.5]))
    def wait(self, seconds):
        self.world.run(seconds, until=self.in_flight_stays_under_the_ceiling)

    @invariant()
    def in_flight_stays_under_the_ceiling(self):
        in_flight = sum(len(node.in_flight) for node in self.world.nodes)
        # A lower RDY can be late on a path that has slowed. What then comes is handed back.
        assert self.has_leaked or self.has_changed_route or in_flight <= self.ceiling
        assert len(self.process.consumer._delivery.in_flight.table) <= self.ceiling

    def teardown(self):
        if world := getattr(self, "world", None):
            try:
                self.seconds_each = 0
                limit = (8 + 0.2 * len(world.published)) * (20 if self.has_changed_route else 1)
                assert world.run(limit, world.is_all_done) or not (
                    world.published.keys() - world.done.keys()
                )
                assert not any(node.commands["timeout"] for node in world.nodes)
            finally:
                self.patch.undo()


TestFlowControl = Machine.TestCase
TestFlowControl.settings = settings(settings(), max_examples=60, stateful_step_count=25)


def test_a_trickle_is_prompt_and_needs_no_turn_of_its_own_for_each_finish(make_world):
    world = make_world()
    process = Process(world)
    publish_at_random(world, 100, 10)
    assert world.latencies()[int(0.98 * len(world.done))] < 0.001
    assert process.ioloop.turns < 2 * len(world.done)


@pytest.mark.parametrize("rate", [1000, 3000, 30_000])
def test_a_steady_rate_is_read_in_batches_well_ahead_of_nsqds_timer(make_world, rate):
    world = make_world()
    process = Process(world)
    publish_at_random(world, rate, 1)
    assert world.is_all_done()
    assert median(world.latencies()) < FLUSH_TIMER / 3
    assert process.ioloop.turns < len(world.done) * 0.75


@pytest.mark.parametrize(("nodes", "rate"), [(3, 3000), (20, 10_000)])
def test_several_busy_nodes_are_read_in_batches_too(make_world, nodes, rate):
    world = make_world(nodes=nodes)
    process = Process(world)
    publish_at_random(world, rate, 2)
    assert world.is_all_done()
    assert median(world.latencies()) < FLUSH_TIMER
    assert process.ioloop.turns < len(world.done) / 2


def test_the_tail_of_a_burst_is_flushed_within_milliseconds(make_world):
    world = make_world()
    Process(world)
    publish_at_random(world, 100, 1)
    world.publish(300)
    assert world.run(0.025, world.is_all_done)


@pytest.mark.parametrize(("peers", "nodes"), [(1, 1), (4, 1), (1, 20)])
def test_a_peer_that_waits_for_each_reply_is_not_slowed(make_world, peers, nodes):
    def reply(body):
        world.after(0.0003, partial(world.publish, 1, len(world.published) % nodes))
        return 0, True

    world = make_world(nodes=nodes)
    Process(world, reply)
    world.publish(peers)
    world.run(2)
    assert len(world.done) > 0.8 * peers * 2 / 0.0006


def test_a_long_round_trip_is_filled_and_stays_filled(make_world):
    world = make_world(nodes=3, round_trip=0.02)
    world.publish(30_000, node=2)
    Process(world)
    assert world.run(0.02 * (30_000 / 2500 + 20), world.is_all_done)


def test_a_slow_loop_takes_from_one_node_at_a_time_and_from_each_in_turn(make_world):
    world = make_world(nodes=3)
    for node in range(3):
        world.publish(10, node)
    Process(world, lambda body: (0.5, True))
    world.run(2.9)
    assert [len(node.queue) for node in world.nodes] == [8, 8, 8]
    assert not any(node.commands["REQ"] for node in world.nodes)


@pytest.mark.parametrize(("nodes", "seed"), [(1, 0), (3, 0), (3, 1), (3, 11), (20, 0)])
@pytest.mark.parametrize("is_warm", [False, True])
def test_several_consumers_share_a_burst_of_slow_jobs(make_world, nodes, seed, is_warm):
    world, seconds_each = make_world(seed, nodes=nodes), 0
    for _ in range(8):
        Process(world, lambda body: (seconds_each, True))
    publish_at_random(world, 500, is_warm)
    world.run(1)
    seconds_each = 1.5
    for job in range(16):
        world.publish(1, job % nodes)
    assert world.run(1.15 * 3, world.is_all_done)


def test_one_slot_reaches_a_quiet_node_within_a_second_and_mostly_serves_the_busy_one(make_world):
    world = make_world(nodes=4)
    world.publish(5000)
    Process(world, max_in_flight=1)
    world.run(0.2)
    world.publish(1, node=3)
    world.run(0.8)
    assert b"5000" in world.done
    assert len(world.done) > 0.7 / 0.00035


@pytest.mark.parametrize(("nodes", "round_trip"), [(50, 0.0002), (8, 0.02)])
def test_many_quiet_nodes_leave_time_for_a_busy_one(make_world, nodes, round_trip):
    world = make_world(nodes=nodes, round_trip=round_trip)
    world.publish(12_000)
    Process(world, max_in_flight=1)
    world.run(4)
    assert len(world.done) > 0.3 * 4 / (round_trip + 0.00015)


@pytest.mark.parametrize(("nodes", "ceiling"), [(3, 2), (20, 18), (20, 19), (50, 3)])
def test_scarce_slots_reach_every_node(make_world, nodes, ceiling):
    world = make_world(nodes=nodes)
    Process(world, max_in_flight=ceiling)
    for order in range(nodes), reversed(range(nodes)):
        for node in order:
            world.run(0.0137)
            world.publish(1, node)
        world.run(1)
        assert world.is_all_done()


@pytest.mark.parametrize("copies", [1, 100, 3000])
def test_delivery_goes_on_at_once_after_a_crash_has_replayed_messages(make_world, copies):
    world = make_world()
    world.publish(3000)
    world.nodes[0].replay(copies)
    Process(world)
    assert world.run(3, world.is_all_done)
    world.run(1)
    world.publish(1)
    assert world.run(0.002, world.is_all_done)


@pytest.mark.parametrize("leak", [1, 40])
def test_delivery_goes_on_within_a_heartbeat_if_the_count_leaks_with_no_sign(make_world, leak):
    world = make_world()
    Process(world)
    publish_at_random(world, 100, 1)
    world.nodes[0].clients[0].in_flight += leak
    world.publish(5)
    assert not world.run(1, world.is_all_done)
    assert world.run(HEARTBEAT - 1, world.is_all_done)
    world.run(1)
    assert [client.in_flight for client in world.nodes[0].clients] == [0]


def test_a_timeout_that_nsqd_is_slow_to_notice_stops_nothing(make_world):
    world = make_world(msg_timeout=1, scan_interval=5)
    world.publish(20)
    Process(world, lambda body: (0.15, None if body == b"0" else True))
    world.run(3.1)
    assert len(world.done) == 19


def test_a_full_window_and_a_long_job_are_waited_out_asleep(make_world):
    world = make_world()
    world.publish(10)
    full = Process(world, lambda body: (0, None), max_in_flight=5)
    slow = Process(world, lambda body: (50, True))
    world.run(1)
    before = full.ioloop.turns + slow.ioloop.turns
    world.run(20)
    assert full.ioloop.turns + slow.ioloop.turns - before < 60


def test_a_frozen_node_is_waited_out_asleep_in_the_midst_of_a_hand_back(make_world):
    world = make_world()
    world.publish(5000)
    process = Process(world, lambda body: (100 if body == b"3000" else 0, True))
    world.run(0.5)
    world.nodes[0].clients[0].is_frozen = True
    before = process.ioloop.turns
    world.run(10)
    assert process.ioloop.turns - before < 30


@pytest.mark.parametrize("has_backlog", [False, True])
def test_slow_workers_share_an_ephemeral_channel(make_world, has_backlog):
    world = make_world()
    world.publish(40 * has_backlog)
    for _ in range(4):
        Process(world, lambda body: (0.25, True), channel="c#ephemeral")
        world.run(0.02)
    world.publish(40 * (not has_backlog))
    assert world.run(1.25 * 2.5, world.is_all_done)


@pytest.mark.parametrize("then", ["work on", "close", "be suspended"])
def test_handing_back_stops_at_the_first_message_that_nsqd_cannot_store(make_world, then):
    world = make_world()
    world.publish(40_000)
    process = Process(world, lambda body: (100 if body == b"35000" else 0, True))
    world.run(0.9, until=lambda: b"35000" in world.tries)
    world.nodes[0].is_disk_full = True
    world.run(0.5)
    assert process.subscription.stats.prefetched > 1000
    if then == "close":
        process.consumer.begin_close()
    elif then == "be suspended":
        process.consumer.resumed(world.now, gap=31)
    world.run(200)
    assert world.nodes[0].lost == 1
    assert then == "close" or len(world.done) == 40_000 - 1
    assert then == "close" or "no space" in str(process.subscription.stats.nodes[0].error)


@pytest.mark.parametrize("seconds_each", [0.001, 0.02, 0.5])
def test_a_steady_loop_gets_to_all_that_is_prefetched_for_it(make_world, seconds_each):
    world = make_world()
    world.publish(6000)
    process = Process(world, lambda body: (seconds_each, True))
    world.run(5)
    stats = process.subscription.stats
    assert stats.finished > 0.85 * 5 / seconds_each
    assert stats.prefetched * seconds_each < 0.5
    assert not stats.returned


def test_a_quiet_connection_that_is_cut_does_not_hold_up_a_drain(make_world):
    world = make_world(nodes=2)
    process = Process(world, idle_timeout=3)
    world.run(-world.now % (HEARTBEAT / 8) + 0.1)  # This is just after a check of the connections.
    publish_at_random(world, 100, 0.2)
    world.publish(1)
    assert world.run(1, world.is_all_done)
    process.consumer.wake()  # The FIN goes out at once, and no further turn is due for a while.
    world.run(1.5)
    world.nodes[0].clients[0].hang_up()
    assert world.run(10, lambda: process.outcomes)


def test_reconnecting_is_quick_again_once_a_connection_has_lasted(make_world):
    world = make_world()
    Process(world)
    for _ in range(12):
        world.run(20)
        world.nodes[0].clients[0].hang_up()
        world.publish(1)
        assert world.run(1, world.is_all_done)


def test_a_busy_node_does_not_keep_every_scarce_slot(make_world):
    world = make_world(nodes=4)
    Process(world, max_in_flight=2)
    publish_at_random(world, 500, 2)
    assert world.run(1, world.is_all_done)
    assert median(world.latencies()) < FLUSH_TIMER


def test_nothing_that_was_prefetched_before_a_standstill_is_yielded_after_it(make_world):
    world = make_world()
    world.publish(9000)
    process = Process(world, lambda body: (0.1 if body == b"6000" else 0, True))
    world.run(5, until=lambda: b"6000" in world.tries)
    world.run(0.05)
    prefetched = {each.body for each in world.nodes[0].in_flight.values()} - world.tries.keys()
    process.consumer.resumed(world.now, gap=31)
    process.consumer.wake()
    assert world.run(10, world.is_all_done)
    assert {attempts for _, body, attempts in world.calls if body in prefetched} == {2}


def test_a_requeue_starts_the_idle_timeout_again(make_world):
    world = make_world()
    world.publish(1)
    loop = Process(world, workers=0, idle_timeout=1).subscription.poll(lambda: None)
    while not (message := next(loop)):
        world.run(0.01)
    assert next(loop) is None
    world.run(0.9)
    message.requeue(delay=0.5)
    world.run(0.8)
    assert next(loop).attempts == 2
