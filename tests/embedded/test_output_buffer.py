"""When messages leave the server's output buffer. Every test runs on nsqd too."""

import time

import pytest

from tests.embedded.harness import eventually
from tests.embedded.peer import channel_stats, post
from tests.support import direct, in_background, numbered

NO_TIMER = {"output_buffer_size": 0, "output_buffer_timeout": -1}
FRAME_OVERHEAD = 34


def publish(harness, nsqd, *bodies):
    """Return when the server has put them into the output buffer of the only consumer."""
    harness.connect(nsqd).publish("t", bodies)
    eventually(lambda: (stats := channel_stats(nsqd))["in_flight_count"] == stats["message_count"])


@pytest.mark.parametrize("trigger", ["RDY is reached", "RDY is lowered", "a reply", "a pause"])
def test_a_message_waits_until_something_flushes_it(either, trigger):
    nsqd = either.nsqd()
    consumer = either.consumer(nsqd, ready=2, **NO_TIMER)
    publish(either, nsqd, b"first")
    consumer.command("NOP")
    assert consumer.is_silent(0.05)
    if trigger == "RDY is reached":
        publish(either, nsqd, b"second")
    elif trigger == "RDY is lowered":
        consumer.command("RDY 1")
    elif trigger == "a reply":
        consumer.command(f"TOUCH {'0' * 16}")
    else:
        post(nsqd, "/channel/pause?topic=t&channel=c")
    assert consumer.receive().body == b"first"


@pytest.mark.parametrize(
    ("frames", "sent"),
    [([100], 0), ([60, 40], 0), ([60, 60], 100), ([60, 140], 100), ([60, 141], 201)],
    ids=str,
)
def test_a_full_buffer_is_sent_and_the_end_of_a_frame_may_wait(either, frames, sent):
    nsqd = either.nsqd()
    consumer = either.consumer(nsqd, ready=9, **NO_TIMER | {"output_buffer_size": 100})
    publish(either, nsqd, *(bytes(size - FRAME_OVERHEAD) for size in frames))
    consumer.read(sent)
    assert consumer.is_silent(0.05)


def test_the_timer_saves_one_tick(either):
    nsqd = either.nsqd()
    before = time.monotonic()
    consumer = either.consumer(nsqd, ready=9, output_buffer_size=0, output_buffer_timeout=400)
    time.sleep(0.42)
    publish(either, nsqd, b"uses the saved tick")
    consumer.receive()
    publish(either, nsqd, b"waits for the second tick")
    consumer.receive()
    assert time.monotonic() - before >= 0.79


@pytest.mark.parametrize("codec", ["plain", "snappy", "deflate"])
def test_only_deflate_holds_messages_back_when_the_buffer_is_off(either, codec):
    nsqd = either.nsqd()
    consumer = either.consumer(nsqd, ready=2, output_buffer_size=-1, **{codec: True})
    publish(either, nsqd, b"x")
    if codec == "deflate":
        assert consumer.is_silent(0.05)
        consumer.command("RDY 0")
    assert consumer.receive().body == b"x"


@pytest.mark.parametrize("compression", [None, "deflate"])
def test_our_client_gets_a_trickle_without_the_timer(make_cluster, topic, compression):
    """The timer is too slow to help here, so the client's RDY must cause every flush."""
    flags = ["--output-buffer-timeout=30s", "--min-output-buffer-timeout=30s"]
    nsq = direct(make_cluster(lookupds=0, nsqd_flags=flags), compression=compression)
    with nsq.subscribe(topic, "c") as messages:
        for body in numbered(8):
            time.sleep(0.02)
            nsq.publish(topic, body)
            message = in_background(next, messages).result(5)
            assert message.body == body
            message.finish()
