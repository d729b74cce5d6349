"""Flow control against a model of nsqd, with a made-up clock."""

import heapq
import itertools
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from simplensq import Backoff
from simplensq.consuming import flow
from simplensq.consuming.pace import Pace
from simplensq.consuming.throttle import STREAK, Throttle


class Node:
    """nsqd's side: it sends into a buffer, which only a full window flushes."""

    def __init__(self, max_rdy, round_trip):
        self.lane = flow.Lane(max_rdy, round_trip)
        self.one_way = round_trip / 2
        self.queue, self.buffer = [], []
        self.rdy = self.in_flight = self.told = self.rdy_commands = 0

    def send(self):
        while self.queue and self.in_flight < self.rdy:
            self.buffer.append(self.queue.pop(0))
            self.in_flight += 1
        if self.in_flight < self.rdy:
            return []
        flushed, self.buffer = self.buffer, []
        return flushed


class World:
    """Nodes, a network that keeps order, and a loop that finishes each message or holds it."""

    def __init__(self, nodes=1, ceiling=2500, max_rdy=2500, round_trip=0.0002, skew=0.0):
        self.nodes = [Node(max_rdy, round_trip) for _ in range(nodes)]
        self.ceiling, self.skew = ceiling, skew
        self.depth, self.hungry, self.holding = ceiling, True, False
        self.now = self.due = 0.0
        self.latencies = []
        self._events, self._order = [], itertools.count()

    def publish(self, node, count):
        node.queue += [self.now] * count
        self._serve(node)

    def finish_all(self):
        self._turn({node: node.lane.in_flight for node in self.nodes})

    def run(self, seconds):
        end = self.now + seconds
        self._turn({})
        while (soonest := min(self._events[0][0] if self._events else math.inf, self.due)) <= end:
            self.now = soonest
            if soonest == self.due:
                self._turn({})
            else:
                heapq.heappop(self._events)[2]()
        self.now = end

    def _later(self, node, action):
        heapq.heappush(self._events, (self.now + node.one_way, next(self._order), action))

    def _serve(self, node):
        if flushed := node.send():
            self._later(node, lambda: self._receive(node, flushed))
        assert sum(each.in_flight for each in self.nodes) <= self.ceiling

    def _receive(self, node, stamps):
        node.lane.arrived(self.now, len(stamps), self.now - stamps[-1] + self.skew)
        node.lane.in_flight += len(stamps)
        self.latencies += [self.now - stamp for stamp in stamps]
        self._turn({} if self.holding else {node: node.lane.in_flight})

    def _turn(self, finishes):
        for node, count in finishes.items():
            node.lane.in_flight -= count
        room = self.ceiling - sum(node.lane.in_flight for node in self.nodes)
        demand = flow.Demand(room, max(self.depth, self.hungry), self.hungry, self.depth > 0)
        self.due = flow.plan([node.lane for node in self.nodes], self.now, demand)
        # Lower totals first, as nothing orders the commands of different connections.
        for node in sorted(self.nodes, key=lambda node: -finishes.get(node, 0)):
            self._command(node, node.lane.rdy, finishes.get(node, 0))

    def _command(self, node, rdy, finishes):
        def obey():
            node.rdy = rdy
            node.in_flight -= finishes
            self._serve(node)

        assert 0 <= rdy <= node.lane.max_rdy
        if rdy != node.told or finishes:
            node.rdy_commands += rdy != node.told
            node.told = rdy
            self._later(node, obey)


class Machine(RuleBasedStateMachine):
    @initialize(
        nodes=st.sampled_from([1, 2, 3, 6, 12]),
        ceiling=st.sampled_from([1, 2, 5, 10, 60, 2500]),
        max_rdy=st.sampled_from([1, 7, 2500]),
        round_trip=st.sampled_from([0.0002, 0.02]),
        skew=st.sampled_from([0.0, -3600.0, 0.0007]),
    )
    def build(self, **shape):
        self.world, self.published = World(**shape), 0

    @rule(node=st.integers(0, 11), count=st.sampled_from([1, 2, 17, 90]))
    def publish(self, node, count):
        self.world.publish(self.world.nodes[node % len(self.world.nodes)], count)
        self.published += count

    @rule(depth=st.sampled_from([0, 1, 3, 2500]), hungry=st.booleans(), holding=st.booleans())
    def change_pace(self, depth, hungry, holding):
        self.world.depth, self.world.hungry, self.world.holding = depth, hungry, holding

    @rule()
    def finish_all(self):
        self.world.finish_all()

    @rule(seconds=st.sampled_from([0.0001, 0.002, 0.03, 0.5]))
    def wait(self, seconds):
        self.world.run(seconds)

    @invariant()
    def promises_stay_under_the_ceiling(self):
        lanes = [node.lane for node in self.world.nodes]
        assert sum(lane.in_flight + lane.credit for lane in lanes) <= self.world.ceiling

    def teardown(self):
        """Whatever happened, a willing loop gets every message, and no slot has leaked."""
        if world := getattr(self, "world", None):
            world.depth, world.hungry, world.holding = world.ceiling, True, False
            world.finish_all()
            world.run(4 + 0.1 * self.published)
            assert len(world.latencies) == self.published
            promised = sum(node.lane.credit for node in world.nodes)
            assert promised == min(world.ceiling, len(world.nodes))


TestFlowControl = Machine.TestCase
TestFlowControl.settings = settings(settings(), max_examples=120, stateful_step_count=25)


@pytest.mark.parametrize("skew", [0, 12345.6, -0.5])
def test_a_trickle_is_prompt_and_needs_no_rdy_whatever_the_clocks_say(skew):
    world = World(skew=skew)
    (node,) = world.nodes
    world.run(0.1)
    for _ in range(200):
        world.publish(node, 1)
        world.run(0.0004)
    assert max(world.latencies) == pytest.approx(node.one_way)
    assert node.rdy_commands <= 2


def test_the_tail_of_a_burst_is_flushed_within_milliseconds():
    world = World()
    world.run(0.1)
    world.publish(world.nodes[0], 300)
    world.run(0.004)
    assert len(world.latencies) == 300


def test_a_long_round_trip_is_filled_and_stays_filled():
    world = World(nodes=3, round_trip=0.02)
    world.publish(world.nodes[2], 50_000)
    world.run(0.02 * (50_000 / 2500 + 12))
    assert len(world.latencies) == 50_000
    assert world.nodes[2].rdy_commands < 10


def test_a_slow_loop_takes_from_one_node_at_a_time_and_from_each_in_turn():
    world = World(nodes=3)
    world.depth, world.holding = 0, True
    for node in world.nodes:
        world.publish(node, 10)
    for taken in range(1, 7):
        world.hungry = True
        world.run(0.00015)
        world.hungry = False
        world.run(0.5)
        assert len(world.latencies) == taken
        world.finish_all()
    assert [len(node.queue) for node in world.nodes] == [8, 8, 8]


def test_one_slot_reaches_a_quiet_node_within_a_second_and_mostly_serves_the_busy_one():
    world = World(nodes=4, ceiling=1)
    busy, *_, quiet = world.nodes
    world.publish(busy, 10_000)
    world.run(0.2)
    world.publish(quiet, 1)
    world.run(0.8)
    assert not quiet.queue
    assert len(world.latencies) > 0.7 / 0.0002


@pytest.mark.parametrize(("nodes", "round_trip"), [(50, 0.0002), (8, 0.02)])
def test_many_quiet_nodes_leave_time_for_a_busy_one(nodes, round_trip):
    world = World(nodes=nodes, ceiling=1, round_trip=round_trip)
    world.publish(world.nodes[0], 20_000)
    world.run(4)
    assert len(world.latencies) > 0.3 * 4 / round_trip


@pytest.mark.parametrize(("nodes", "ceiling"), [(3, 2), (20, 18), (20, 19), (50, 3)])
def test_scarce_slots_reach_every_node(nodes, ceiling):
    world = World(nodes=nodes, ceiling=ceiling)
    for node in world.nodes:
        world.run(0.0137)
        world.publish(node, 1)
    world.run(1)
    for node in world.nodes[::-1]:
        world.publish(node, 1)
        world.run(0.003)
    world.run(1)
    assert len(world.latencies) == 2 * nodes


def steady_depth(seconds_each):
    pace = Pace(2500)
    return [pace.depth(seconds_each, done, round_trip=0) for done in range(1, 3000)][-1]


def test_depth_is_a_tenth_of_a_second_of_work():
    assert [steady_depth(each) for each in (0.5, 0.11, 0.045)] == [0, 0, 2]
    assert 87 <= steady_depth(0.001) <= 100
    assert steady_depth(1e-6) == 2500


def test_depth_starts_at_nothing_outlasts_waiting_and_falls_with_one_slow_message():
    pace = Pace(2500)
    assert pace.depth(0, 0, 0) == 0
    assert pace.depth(0.01, 10_000, 0) == pace.depth(0, 10_000, 0) == 2500
    assert pace.depth(1, 10_000, 0) == 0


def test_the_throttle_waits_longer_after_each_failed_probe_until_a_success():
    throttle, now, waits = Throttle(Backoff(initial=1)), 0, []
    assert not any(throttle.record(now, 0, ["same"]) for _ in range(20))
    assert throttle.record(now, 0, [str(n) for n in range(STREAK - 1)])
    assert not throttle.record(now, 0, ["was already in flight"])
    for probe in "abc":
        assert throttle.allowance(now, 100) == 0
        waits.append(throttle.resumes_at - now)
        now = throttle.resumes_at
        assert throttle.allowance(now, 100) == 1
        throttle.fetched(now)
        assert throttle.record(now, 0, [probe])
    assert waits == sorted(waits)
    throttle.record(now, 1, [])
    assert throttle.allowance(now, 100) == 100
