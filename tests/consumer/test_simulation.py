"""What consumers conclude under uneven jobs, failures, crashes and outages, on a made-up clock.

Each seed draws another cluster, set of consumers and workload.
"""

from bisect import bisect_left
from functools import partial

import pytest

from simplensq import ConnectError
from simplensq._consumer.buffer import Arrival
from tests.model import seeds
from tests.model.consumers import Killed, Process
from tests.model.world import World
from tests.support.paths import Path

SEEDS = seeds(10)
few_seeds = pytest.mark.parametrize("world", seeds(3), indirect=True)  # These tests are slow.


@pytest.fixture(params=SEEDS)
def world(request, monkeypatch):
    seed = request.param
    return World(
        monkeypatch,
        seed,
        nodes=1 + seed % 3,
        round_trip=0.02 if seed % 4 == 3 else 0.0002,
        msg_timeout=5,
        scan_interval=2 if seed % 5 == 4 else 0.1,
    )


@pytest.fixture(params=["steady", "changing"])
def patience(request, world):
    """With this, a test also runs on links that keep changing and stall at times.

    It returns by what factor the test's time limits grow.
    """
    if request.param == "steady":
        return 1
    for node in world.nodes:
        node.msg_timeout = 20
        node.link.wander(3000, longest_stall=2)
    return 20


def spread(world, count):
    for _ in range(count):
        world.publish(1, world.rng.randrange(len(world.nodes)))


def uneven(world, usual=0.002):
    """Return the seconds for one job, of which one in a hundred is slow."""
    return world.rng.uniform(1.2, 3) if world.rng.random() < 0.01 else usual * world.rng.random()


def keep_running(world, make, count):
    """Run `count` processes, and start another whenever one has been killed."""
    processes = [make() for _ in range(count)]

    def supervise():
        processes[:] = [process if process.is_alive else make() for process in processes]
        world.after(0.5, supervise)

    supervise()
    return processes


def restart_now_and_then(world, times):
    for _ in range(times):
        node, when = world.rng.choice(world.nodes), world.rng.uniform(0, 6)
        world.after(when, node.stop)
        world.after(when + world.rng.uniform(0.1, 2), partial(setattr, node, "is_up", True))


def test_no_loop_ends_as_idle_while_a_node_has_a_message_for_it(world, patience):
    rng = world.rng
    spread(world, 600)
    rng.choice(world.nodes).replay(rng.choice([0, 1, 50]))
    restart_now_and_then(world, 2)

    def leak():
        for client in rng.choice(world.nodes).clients:
            client.in_flight += min(rng.choice([1, 3]), client.sent)

    def cut():
        for client in list(rng.choice(world.nodes).clients):
            client.hang_up()

    world.after(0.6, leak)
    world.after(rng.uniform(0.05, 0.5), cut)
    options = {
        "idle_timeout": rng.choice([0, 0.05, 1]),
        "max_in_flight": rng.choice([1, 5, 2500]),
    }
    job = lambda body: (uneven(world), True)  # noqa: E731
    while not world.is_all_done():
        workers = rng.choice([1, 4])
        process = Process(world, job, workers, **options)
        assert world.run(120 * patience, until=lambda: process.outcomes)  # noqa: B023
        if process.outcomes[0] is None:
            assert not process.left_at_end
        else:
            assert isinstance(process.outcomes[0], ConnectError)
        process.consumer.begin_close()
        world.run(10)


def test_none_of_several_consumers_takes_an_outage_for_an_empty_queue(world, patience):
    spread(world, 300)
    down = world.rng.choice(world.nodes)
    world.after(0.05, down.stop)
    processes = [Process(world, lambda body: (0.01, True), idle_timeout=0.5) for _ in range(3)]
    assert world.run(30 * patience, until=lambda: all(process.outcomes for process in processes))
    assert all(down.address in str(process.outcomes[0]) for process in processes)
    assert not any(node.queue for node in world.nodes if node is not down)


@pytest.mark.parametrize("has_faults", [False, True])
def test_a_dead_letter_has_had_its_tries_and_at_most_one_more(world, patience, has_faults):
    rng, most = world.rng, world.rng.choice([1, 2, 3, 5])
    spread(world, 700)
    bad = set(rng.sample(sorted(world.published), 70))

    def make():
        job = lambda body: (uneven(world), body not in bad)  # noqa: E731
        return Process(world, job, rng.choice([1, 3]), max_attempts=most)

    processes = keep_running(world, make, rng.choice([1, 2, 5]))
    if has_faults:
        restart_now_and_then(world, 1)
        for _ in range(3):
            world.after(rng.uniform(0, 8), lambda: rng.choice(processes).kill())
    assert world.run(
        300 * patience, until=lambda: bad <= set(world.dead_letters) and world.is_all_done()
    )
    assert set(world.dead_letters) == bad
    stored = {body: each for node in world.nodes for body, each in node.stored.items()}
    for body in bad:
        excuses = stored[body].excuses
        assert most - excuses <= world.tries[body] <= most + 1 + excuses


@few_seeds
def test_few_messages_are_handed_back_untried(world, patience):
    usual = world.rng.choice([0.0001, 0.002, 0.01])
    for _ in range(8):
        Process(world, lambda body: (uneven(world, usual), True), max_in_flight=50)
    spread(world, 12_000)
    assert world.run(300 * patience, world.is_all_done)
    # Each process may hand back two windows before it has made up for any.
    assert sum(attempts > 1 for _, _, attempts in world.calls) < 0.04 * 12_000 + 8 * 2 * 50


def test_only_a_message_that_kills_its_process_is_given_up(world, patience):
    rng, most = world.rng, world.rng.choice([1, 2, 4])
    spread(world, 3000)
    killers = set(rng.sample(sorted(world.published), rng.choice([1, 2, 4])))

    def job(body):
        if body in killers:
            raise Killed
        return rng.choice([0, 0.001]), True

    workers = rng.choice([1, 4])
    keep_running(world, lambda: Process(world, job, workers, max_attempts=most), rng.choice([1, 3]))
    for second in range(60):  # New messages keep the prefetch deep when the others come back.
        world.after(second, partial(spread, world, 100))
    world.run(60)
    assert world.run(200 * patience, world.is_all_done)
    assert set(world.dead_letters) == killers
    assert all(world.tries[body] <= most + 7 for body in killers)


@pytest.mark.parametrize("far", [0, 1])
def test_a_far_nodes_message_is_not_given_up_for_a_near_one_that_kills(monkeypatch, far):
    def job(body):
        if body == b"0":
            raise Killed
        return 0, True

    world = World(monkeypatch, nodes=2, msg_timeout=5)
    world.nodes[far].link.path = Path(0.2)
    for _ in range(9):  # Each new process is waiting on both nodes when both messages come back.
        process = Process(world, job, workers=4, max_attempts=1)
        for node in world.nodes:
            node.is_paused = True
        if not world.published:
            world.publish(1, node=1 - far)
            world.publish(1, node=far)
        world.run(7)
        for node in world.nodes:
            node.is_paused = False
            node.deliver()
        world.run(1)
        process.kill()
    assert (world.dead_letters, list(world.done)) == ([b"0"], [b"1"])


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9, 1])
def test_bad_messages_delay_a_good_one_by_a_bounded_time(world, share):
    spread(world, 200)
    bad = {body for body in world.published if world.rng.random() < share}
    spread(world, 300)
    for _ in range(world.rng.choice([1, 3])):
        Process(world, lambda body: (0.001, body not in bad), world.rng.choice([1, 8]))
    limit = 3 + len(bad) / 10 * 2  # Retries take up to as long again.
    assert world.run(limit, until=lambda: len(world.done) == 500 - len(bad))


def test_an_outage_gets_a_bounded_rate_of_calls_and_its_end_full_speed(world):
    rng, began, ends = world.rng, world.now + 0.5, world.now + 40
    seconds = rng.choice([0.001, 0.02])
    spread(world, 4000)
    processes, workers = rng.choice([1, 3]), rng.choice([1, 8])
    job = lambda body: (seconds if began <= world.now else 0.01, not began <= world.now < ends)  # noqa: E731
    for _ in range(processes):
        Process(world, job, workers)
    world.run(42)
    times = [time for time, _, _ in world.calls]
    assert bisect_left(times, ends) - bisect_left(times, began) < processes * 25 * 40
    for second in range(2, 40):
        calls = bisect_left(times, began + second) - bisect_left(times, began + second - 1)
        assert 5 * processes <= calls <= 25 * processes
    full_speed = processes * workers / seconds
    assert len(times) - bisect_left(times, ends) > min(full_speed, 600)


def hold_each(world, act):
    """Start a loop that passes each message to `act`, and does not acknowledge it."""
    process = Process(world, workers=0)

    def resume():
        while message := next(loop):
            world.tries[message.body] += 1
            if seconds := act(message):
                return world.after(seconds, resume)
        return None

    loop = process.subscription.poll(lambda: world.after(0, resume))
    resume()


@pytest.mark.parametrize("seconds_each", [0.1, 4])  # The second outlasts --max-msg-timeout.
@few_seeds
def test_each_job_that_is_fed_to_a_pool_runs_about_once(world, seconds_each):
    free_at = [world.now] * 4

    def finish(message):
        world.done[message.body] = world.now
        message.finish()

    def submit(message):
        free_at.sort()
        free_at[0] = max(free_at[0], world.now) + seconds_each * world.rng.uniform(0.5, 1.5)
        world.after(free_at[0] - world.now, partial(finish, message))

    for node in world.nodes:
        node.msg_timeout = 60
    spread(world, 1100)
    hold_each(world, submit)
    world.run(1.2 * 1100 * seconds_each / 4)
    assert world.is_all_done()
    assert world.tries.total() < 1100 * (1.01 if seconds_each < 1 else 1.2)


def test_a_loop_that_feeds_a_slow_pool_leaves_the_rest_to_other_consumers(monkeypatch):
    world, free_at = World(monkeypatch, msg_timeout=5), [0]

    def submit(message):
        free_at[0] = max(free_at[0], world.now) + 0.02
        world.after(free_at[0] - world.now, message.finish)

    world.publish(8000)
    hold_each(world, submit)
    world.run(70)
    assert 0 < len(world.nodes[0].in_flight) < 1000


def test_holding_many_messages_costs_no_work_for_each_in_every_sweep(monkeypatch):
    world, deadline, looks = World(monkeypatch), Arrival.deadline, []
    monkeypatch.setattr(Arrival, "deadline", lambda *args: looks.append(1) or deadline(*args))
    world.publish(2000)
    hold_each(world, lambda message: 0)
    world.run(59)
    assert world.tries.total() == 2000
    assert len(looks) < 10 * 2000


def test_a_loop_that_collects_and_then_finishes_is_never_held_up(world):
    held = []

    def collect(message):
        held.append(message)
        if len(held) == 100:
            while held:
                world.done[held[-1].body] = world.now
                held.pop().finish()
        return 0.025

    spread(world, 600)
    hold_each(world, collect)
    assert world.run(600 * 0.025 + 1.5, world.is_all_done)


@pytest.mark.parametrize("rate", [0.5, 20, 1000])
def test_a_rate_is_kept_and_nearly_reached_with_nothing_spare(world, rate):
    """The queue runs empty once, and one job is slow. Neither earns a burst."""
    count, has_been_slow = max(int(2 * rate), 8), []

    def job(body):
        has_been_slow.append(True)
        return 0.5 * (len(has_been_slow) == count // 2), True

    process = Process(world, job, workers=world.rng.choice([1, 4]), rate=rate)
    for _ in range(2):
        spread(world, count)
        assert world.run(1.35 * count / rate + 1.5, world.is_all_done)
        world.run(3)
    times, period = sorted(time for time, _, _ in world.calls), max(1, 1 / rate)
    busiest = max(bisect_left(times, time + period) - index for index, time in enumerate(times))
    assert busiest <= rate * period
    assert process.consumer.read_stats().returned <= 2 * len(world.nodes)


def test_a_loop_that_once_waits_long_soon_has_its_prefetch_again(monkeypatch):
    world = World(monkeypatch, 0, nodes=1, round_trip=0.1, msg_timeout=60, scan_interval=0.1)
    process = Process(world, workers=0)
    process.consumer.buffer.quorum = 1
    waits = iter([0, 0, 0, 3])

    def resume():
        while message := next(loop):
            world.done[message.body] = world.now
            message.finish()

    spread(world, 10_000)
    loop = process.subscription.poll(lambda: world.after(next(waits, 0), resume))
    resume()
    assert world.run(6, world.is_all_done)
    assert process.consumer.read_stats().returned


def test_a_suspect_that_hangs_holds_up_the_next_for_one_timeout(monkeypatch):
    world = World(monkeypatch, msg_timeout=5)
    world.publish(2)
    for stored in world.nodes[0].stored.values():
        stored.attempts = 2
    Process(world, lambda body: (500 if body == b"0" else 0, True), workers=2, max_attempts=1)
    assert world.run(8, lambda: b"1" in world.done)


@pytest.mark.parametrize("after", [0.001, 0.01])
def test_a_drain_waits_for_a_message_whose_requeue_was_lost_with_its_connection(monkeypatch, after):
    def job(body):
        if is_first := world.tries[body] == 1:
            world.after(after, world.nodes[0].clients[0].hang_up)
        return 0, not is_first

    world = World(monkeypatch, round_trip=0.03, msg_timeout=10)
    world.publish(1)
    process = Process(world, job, rate=1, idle_timeout=2)
    assert world.run(60, lambda: process.outcomes)
    assert world.is_all_done()


def test_a_retry_that_waits_behind_a_long_job_does_not_time_out(monkeypatch):
    world = World(monkeypatch, nodes=2, msg_timeout=5)
    Process(world, lambda body: (20, True), max_attempts=3)
    world.run(1)
    for index, node in enumerate(world.nodes):
        node.is_paused = True
        world.publish(1, index)
        node.queue[0].attempts, node.is_paused = 1, False
        node.deliver()
    assert world.run(41, world.is_all_done)
    assert [attempts for _, _, attempts in world.calls] == [2, 2]
