"""What happens to messages, beyond what the recordings show."""

import socket

import pytest

from tests.embedded.harness import eventually
from tests.embedded.peer import channel_stats, post, sized, topic_stats
from tests.support import numbered


def test_each_channel_gets_a_copy_and_only_the_first_gets_the_backlog(either):
    nsqd = either.nsqd()
    producer = either.connect(nsqd)
    producer.publish("t", [b"early"])
    first = either.consumer(nsqd, channel="first", ready=5)
    assert first.receive().body == b"early"
    second = either.consumer(nsqd, channel="second", ready=5)
    producer.publish("t", [b"late"])
    assert first.receive() == second.receive()


def test_consumers_of_a_channel_take_turns(harness):
    nsqd = harness.nsqd()
    consumers = [harness.consumer(nsqd, ready=100) for _ in range(2)]
    eventually(lambda: all(each["ready_count"] for each in channel_stats(nsqd)["clients"]))
    harness.connect(nsqd).publish("t", numbered(10))
    bodies = [consumer.receive().body for consumer in consumers for _ in range(5)]
    assert sorted(bodies) == numbered(10)


def test_a_departed_consumers_message_returns_at_its_timeout(harness):
    nsqd = harness.nsqd("--msg-timeout=100ms")
    harness.connect(nsqd).publish("t", [b"x"])
    first = harness.consumer(nsqd, ready=1)
    message = first.receive()
    first.close()
    again = harness.consumer(nsqd, ready=1).receive()
    assert (again.id, again.attempts > 1) == (message.id, True)
    assert channel_stats(nsqd)["timeout_count"] >= 1


def test_touch_cannot_hold_a_message_past_the_maximum(harness):
    nsqd = harness.nsqd("--msg-timeout=1m", "--max-msg-timeout=50ms")
    harness.connect(nsqd).publish("t", [b"x"])
    consumer = harness.consumer(nsqd, ready=1)
    assert consumer.ask(f"TOUCH {consumer.receive().id}").attempts == 2


def test_delayed_messages_come_in_the_order_in_which_they_are_due(harness):
    nsqd = harness.nsqd()
    consumer = harness.consumer(nsqd, ready=5)
    harness.connect(nsqd).send(
        b"".join(b"DPUB t %s\n" % delay + sized(delay) for delay in (b"60000", b"200", b"1"))
    )
    assert [consumer.receive().body, consumer.receive().body] == [b"1", b"200"]
    assert channel_stats(nsqd)["deferred_count"] == 1


@pytest.mark.parametrize("mem_queue_size", [0, 2])
def test_a_message_that_overflows_the_memory_queue_loses_its_delay(either, mem_queue_size):
    nsqd = either.nsqd(f"--mem-queue-size={mem_queue_size}")
    producer = either.connect(nsqd)
    for body in numbered(3):
        assert producer.ask("DPUB t 60000", body) == "OK"
    consumer = either.consumer(nsqd, ready=5)
    early = numbered(3)[mem_queue_size:]
    assert [consumer.receive().body for _ in early] == early
    eventually(lambda: channel_stats(nsqd)["deferred_count"] == mem_queue_size)


def test_without_a_memory_queue_a_publish_loses_its_delay_and_a_requeue_keeps_it(either):
    nsqd = either.nsqd("--mem-queue-size=0")
    consumer = either.consumer(nsqd, ready=1)
    either.connect(nsqd).send((b"DPUB t 60000\n" + sized(b"x")) * 200)
    message = consumer.receive()
    eventually(lambda: channel_stats(nsqd)["message_count"] == 200)
    before = channel_stats(nsqd)["deferred_count"]
    consumer.command(f"REQ {message.id} 60000")
    eventually(lambda: channel_stats(nsqd)["deferred_count"] == before + 1)


def test_sampling_discards_the_rest(either):
    nsqd = either.nsqd()
    either.connect(nsqd).publish("t", numbered(1000))
    either.consumer(nsqd, ready=1000, sample_rate=30)
    eventually(
        lambda: (stats := channel_stats(nsqd))["message_count"] == 1000 and not stats["depth"]
    )
    assert 200 < channel_stats(nsqd)["in_flight_count"] < 420


def test_full_ephemeral_queues_drop_new_messages(either):
    nsqd = either.nsqd("--mem-queue-size=3")
    consumer = either.consumer(nsqd, channel="c#ephemeral")
    either.consumer(nsqd, channel="c")
    producer = either.connect(nsqd)
    producer.publish("t", numbered(10))
    producer.publish("e#ephemeral", numbered(10))
    eventually(lambda: channel_stats(nsqd)["depth"] == 10)
    assert channel_stats(nsqd, "c#ephemeral")["depth"] == 3
    assert topic_stats(nsqd)["e#ephemeral"]["depth"] == 3
    assert consumer.ask("RDY 1").body in numbered(10)


def test_an_ephemeral_channel_lasts_until_its_last_consumer_leaves(either):
    nsqd = either.nsqd()
    first, second = (either.consumer(nsqd, "t#ephemeral", "c#ephemeral") for _ in range(2))
    first.close()
    eventually(lambda: channel_stats(nsqd, "c#ephemeral")["client_count"] == 1)
    second.close()
    eventually(lambda: not topic_stats(nsqd))


@pytest.mark.parametrize("kind", ["topic", "channel"])
def test_pausing_holds_messages_back(harness, kind):
    nsqd = harness.nsqd()
    consumer = harness.consumer(nsqd, ready=1)
    post(nsqd, f"/{kind}/pause?topic=t&channel=c")
    post(nsqd, "/pub?topic=t", b"x")
    stats = topic_stats(nsqd)["t"] if kind == "topic" else channel_stats(nsqd)
    assert (stats["paused"], stats["depth"]) == (True, 1)
    post(nsqd, f"/{kind}/unpause?topic=t&channel=c")
    assert consumer.receive().body == b"x"


def test_emptying_a_channel_forgets_messages_in_flight(either):
    nsqd = either.nsqd()
    either.connect(nsqd).publish("t", numbered(2))
    consumer = either.consumer(nsqd, ready=1)
    message = consumer.receive()
    eventually(lambda: channel_stats(nsqd)["depth"] == 1)
    post(nsqd, "/channel/empty?topic=t&channel=c")
    assert consumer.ask(f"FIN {message.id}").startswith("E_FIN_FAILED")
    post(nsqd, "/pub?topic=t", b"next")
    assert consumer.receive().body == b"next"


@pytest.mark.parametrize("kind", ["topic", "channel"])
def test_deleting_disconnects_the_consumers(either, kind):
    nsqd = either.nsqd()
    consumer = either.consumer(nsqd)
    post(nsqd, f"/{kind}/delete?topic=t&channel=c")
    assert consumer.is_closed()


def test_the_limit_on_consumers(either):
    nsqd = either.nsqd("--max-channel-consumers=1")
    either.consumer(nsqd)
    refusal = either.connect(nsqd).ask("SUB t c")
    assert refusal == "E_SUB_FAILED SUB failed consumers for t:c exceeds limit of 1"


def test_a_consumer_that_does_not_read_is_sent_no_more(harness):
    nsqd = harness.nsqd()
    consumer = harness.consumer(nsqd, ready=100)
    producer = harness.connect(nsqd)
    for _ in range(40):
        producer.publish("t", [bytes(1_000_000)])
    assert channel_stats(nsqd)["depth"] > 20
    assert len({consumer.receive().id for _ in range(40)}) == 40


def test_commands_sent_before_a_half_close_are_answered(either):
    peer = either.connect(either.nsqd())
    peer.command("PUB t", b"x")
    peer.socket.shutdown(socket.SHUT_WR)
    assert peer.receive() == "OK"
    assert peer.is_closed()


def test_an_endless_line_closes_the_connection(either):
    peer = either.connect(either.nsqd())
    peer.send(b"x" * 17_000)
    assert peer.is_closed()
