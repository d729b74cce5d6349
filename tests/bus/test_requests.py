import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from simplensq import RemoteError, RequestTimeout
from tests.support import direct, eventually, in_background, totals


def reply_topics(cluster, name="_reply."):
    stats = (node.admin.stats() for node in cluster.nsqds)
    return [topic.name for node in stats for topic in node.topics if topic.name.startswith(name)]


def version_1_request(reply_to, value, seconds=10):
    """Spelled out, as this is the stored format that later releases must still read."""
    expires = time.time() + seconds
    return f'{{"version":1,"id":"r-1","reply_to":"{reply_to}","expires":{expires},"value":{value}}}'


def test_many_threads_each_get_their_own_answer(make_bus, topic):
    make_bus().listen(topic, lambda value: value * 2)
    bus = make_bus(start=False)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda number: bus.request(topic, number), range(200)))
    assert answers == [number * 2 for number in range(200)]


def test_no_request_waits_for_a_lookup(cluster, make_bus, topic):
    server, bus = make_bus(), make_bus()
    server.listen(topic, str)
    assert bus.request(topic, 1) == "1"
    cluster.lookupds[0].stop()
    assert [bus.request(topic, number) for number in range(4)] == ["0", "1", "2", "3"]


def test_one_listener_answers_whatever_its_group(make_bus, topic):
    calls = []
    for group in ("a", "b"):
        make_bus(group=group).listen(topic, calls.append)
    bus = make_bus()
    for number in range(20):
        bus.request(topic, number)
    assert calls == list(range(20))


def test_the_reply_comes_back_when_the_sides_know_different_nodes(cluster, make_bus, topic):
    make_bus(direct(cluster, 0, 1, strategy="failover")).listen(topic, abs)
    bus = make_bus(direct(cluster, 1))
    assert [bus.request(topic, -number) for number in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("listener", "kind", "text"),
    [
        (lambda value: 1 / 0, "ZeroDivisionError", "division by zero"),
        (lambda value: {1}, "TypeError", "JSON"),
        (lambda value: "x" * 2**20, "ServerError", "too big"),
    ],
)
def test_a_failure_comes_back_without_a_traceback(make_bus, topic, listener, kind, text):
    make_bus().listen(topic, listener)
    with pytest.raises(RemoteError, match=text) as caught:
        make_bus().request(topic)
    assert caught.value.type == kind
    assert "Traceback" not in str(caught.value)


def test_an_expired_request_is_not_run(make_bus, topic):
    bus = make_bus()
    bus.listen(f"{topic}.connect", lambda value: None)
    bus.request(f"{topic}.connect")  # So that the short timeout below is not spent on connecting.
    with pytest.raises(RequestTimeout, match=topic) as caught:
        bus.request(topic, "stale", timeout=0.1)
    assert isinstance(caught.value, TimeoutError)
    calls = []
    make_bus().listen(topic, calls.append)
    for _ in range(2):
        bus.request(topic, "fresh")
    assert calls == ["fresh"] * 2


def test_a_handler_may_ask_its_own_bus(make_bus, topic):
    bus = make_bus()
    answers = []
    bus.listen(
        f"{topic}.factorial", lambda n: n * bus.request(f"{topic}.factorial", n - 1) if n else 1
    )
    bus.process(topic, lambda n, subject: answers.append(bus.request(f"{topic}.factorial", n)))
    bus.publish(topic, 5)
    bus.publish(topic, 3)
    eventually(lambda: sorted(answers) == [6, 120])


def test_two_services_may_ask_each_other(make_bus, topic):
    left, right = make_bus(), make_bus()
    left.listen(f"{topic}.order", lambda value: left.request(f"{topic}.price", value))
    left.listen(f"{topic}.discount", lambda value: 2)
    right.listen(f"{topic}.price", lambda value: value - right.request(f"{topic}.discount"))
    assert make_bus().request(f"{topic}.order", 10) == 8


def test_any_client_can_take_part(cluster, make_bus, topic):
    make_bus().listen(topic, sum)
    nsq = direct(cluster, 0)
    with nsq.subscribe(f"{topic}#ephemeral", "c#ephemeral", idle_timeout=10) as replies:
        nsq.publish(topic, version_1_request(f"{topic}#ephemeral", "[1,2]"))
        assert json.loads(next(replies).body) == {"version": 1, "id": "r-1", "value": 3}


@pytest.mark.parametrize(
    "body",
    [
        "7",
        '{"version":3,"id":"1"}',
        version_1_request("orders", 1, 10**6),
        version_1_request("example.com:4150", 1, 10**6),
    ],
    ids=["no envelope", "later version", "durable reply topic", "host"],
)
def test_a_request_that_cannot_be_read_is_kept(cluster, make_bus, topic, body):
    calls = []
    make_bus().listen(topic, calls.append)
    cluster.client().publish(topic, body)
    eventually(lambda: totals(cluster, topic, "_listeners")["deferred"] == 1)
    make_bus().request(topic, "good")
    assert calls == ["good"]


def test_a_reply_topic_goes_with_its_requester_and_matches_no_pattern(cluster, make_bus, topic):
    before = set(reply_topics(cluster))
    make_bus().listen(topic, abs)
    with make_bus() as bus:
        bus.request(topic, 1)
        assert set(reply_topics(cluster)) - before
        with cluster.client().subscribe("_reply.>", "spy") as spy:
            assert spy.stats.nodes == ()
    eventually(lambda: set(reply_topics(cluster)) <= before)


def test_a_reply_to_a_requester_that_died_is_swept_away(cluster, make_bus, topic):
    answered = threading.Event()
    make_bus().listen(topic, lambda value: answered.set())
    cluster.client().publish(topic, version_1_request(f"gone-{topic}#ephemeral", 1, seconds=2))
    assert answered.wait(10)
    eventually(lambda: reply_topics(cluster, f"gone-{topic}"))
    eventually(lambda: not reply_topics(cluster, f"gone-{topic}"))


def test_requests_go_on_through_a_restart(cluster, make_bus, topic):
    make_bus().listen(topic, abs)
    bus = make_bus()
    answers = []
    for step in (
        lambda: None,
        cluster.nsqds[0].stop,
        cluster.nsqds[0].start,
        cluster.nsqds[1].stop,
    ):
        step()
        answers += [bus.request(topic, -number) for number in range(10)]
    assert answers == list(range(10)) * 4


def test_overlapping_chains_of_requests_do_not_wait_for_each_other(make_bus, topic):
    shop, other = make_bus(), make_bus()
    pricing = threading.Event()
    make_bus().listen(f"{topic}.rate", lambda value: pricing.set() or time.sleep(0.3) or 1)
    shop.listen(f"{topic}.price", lambda value: shop.request(f"{topic}.rate"))
    shop.listen(f"{topic}.checkout", lambda value: shop.request(f"{topic}.tax") + 10)
    other.listen(f"{topic}.tax", lambda value: other.request(f"{topic}.price"))
    bus = make_bus()
    price = in_background(bus.request, f"{topic}.price")
    assert pricing.wait(10)
    assert (bus.request(f"{topic}.checkout"), price.result(10)) == (11, 1)


def test_a_handler_may_hold_a_lock_across_a_request(make_bus, topic):
    lock, waiting, bus = threading.Lock(), threading.Event(), make_bus()

    def job(value, subject):
        with lock:
            waiting.set()
            with pytest.raises(RequestTimeout):
                bus.request(f"{topic}.nobody", timeout=0.3)

    def status(value):
        with lock:
            return "fine"

    bus.process(topic, job)
    bus.listen(f"{topic}.status", status)
    bus.publish(topic, 1)
    assert waiting.wait(10)
    assert make_bus().request(f"{topic}.status") == "fine"


def test_a_pattern_listener_may_ask_another_of_its_subjects(cluster, make_bus, topic):
    for node in cluster.nsqds:
        node.admin.create_topic(f"{topic}.outer")
    bus = make_bus()
    bus.listen(f"{topic}.*", lambda n: n or bus.request(f"{topic}.inner", 5))
    assert make_bus().request(f"{topic}.outer", 0) == 5


def test_a_busy_instance_leaves_requests_to_an_idle_one(cluster, make_bus, topic):
    started, release, busy = threading.Event(), threading.Event(), make_bus()
    busy.listen(topic, lambda value: "busy")
    busy.process(f"{topic}.jobs", lambda value, subject: (started.set(), release.wait(30)))
    busy.publish(f"{topic}.jobs", 1)
    assert started.wait(10)
    answer = in_background(make_bus().request, topic)
    eventually(lambda: totals(cluster, topic, "_listeners")["in_flight"])
    make_bus().listen(topic, lambda value: "idle")
    try:
        assert answer.result(20) == "idle"
    finally:
        release.set()


def test_a_handler_may_still_ask_while_the_bus_closes(make_bus, topic):
    started, answers, bus = threading.Event(), [], make_bus()
    make_bus().listen(f"{topic}.abs", abs)

    def job(value, subject):
        started.set()
        time.sleep(0.2)
        answers.append(bus.request(f"{topic}.abs", value))

    bus.process(topic, job)
    bus.publish(topic, -1)
    assert started.wait(10)
    bus.close()
    assert answers == [1]


def test_the_timeout_covers_connecting(cluster, make_bus, topic):
    bus = make_bus(direct(cluster, 0, timeout=60))
    cluster.nsqds[0].freeze()
    for request in [in_background(lambda: bus.request(topic, timeout=0.2)) for _ in range(4)]:
        assert isinstance(request.exception(5), RequestTimeout)
    cluster.nsqds[0].thaw()
