"""nsqd with the flags that operators use, after a crash, and with a full disk."""

import time
import zlib

import pytest

from simplensq import Client, ServerError
from simplensq.admin import NsqdAdmin
from tests.support import consumers, direct, drain, eventually, in_background, numbered, totals
from tests.support.relay import Relay
from tests.support.server import Server
from tests.support.stubs import FakeLookupd, FakeNsqd, frame, hold_open, message


def test_delivery_goes_on_after_a_crash_has_replayed_a_disk_queue(make_cluster, topic):
    cluster = make_cluster(nsqd_flags=["--mem-queue-size=0", "--sync-timeout=500ms"])
    node, nsq, bodies = cluster.nsqds[0], direct(cluster), []
    nsq.admin.create_channel(topic, "c")
    nsq.publish(topic, b"first")
    time.sleep(0.6)
    nsq.publish_many(topic, numbered(100))
    eventually(lambda: totals(cluster, topic)["depth"] == 101)
    node.kill()
    node.start()
    with nsq.subscribe(topic, "c") as messages:
        next(messages.batches(2000, wait=0.3)).finish()
        in_background(messages.run, lambda message: bodies.append(message.body))
        for count in range(1, 4):
            nsq.publish(topic, b"new")
            eventually(lambda: bodies.count(b"new") == count, timeout=5)  # noqa: B023
        eventually(lambda: [each.in_flight for each in consumers(cluster, topic)] == [0])


def test_a_copy_of_a_message_in_flight_is_not_yielded_and_the_connection_is_replaced():
    sendings = [message(2, b"next"), b"", message(1, b"x") * 2]
    events = []
    with FakeNsqd(
        RDY=lambda line: sendings.pop() if sendings and line != b"RDY 0" else b""
    ) as nsqd:
        with Client(nsqd.address, on_event=events.append) as nsq:
            assert drain(nsq, "t", limit=2) == [b"x", b"next"]
        assert nsqd.accepted == 2
    assert [event.kind for event in events] == ["connected", "closed"]


def test_a_message_left_to_time_out_does_not_make_the_queue_look_empty(make_cluster, topic):
    nsq, seen = direct(make_cluster(), msg_timeout=1), set()
    nsq.publish_many(topic, numbered(12))
    for count, held in enumerate(nsq.subscribe(topic, "c", idle_timeout=0.2)):
        time.sleep(0.12)
        seen.add(held.body)
        if count:
            held.finish()
    assert len(seen) == 12


def test_no_touch_shortens_a_timeout_that_is_above_the_maximum(make_cluster, topic):
    cluster = make_cluster(nsqd_flags=["--msg-timeout=3s", "--max-msg-timeout=1s"])
    direct(cluster).publish(topic, b"x")
    with Relay(cluster.nsqds[0].tcp_address, record=True) as relay:
        with cluster.client(nsqd=relay.address).subscribe(topic, "c", limit=1) as messages:
            messages.run(lambda held: (held.touch(), time.sleep(1.8)))
        assert b"TOUCH" not in relay.sent
    assert not +totals(cluster, topic)


def test_the_default_heartbeat_is_accepted_under_a_lower_maximum(make_cluster, topic):
    nsq = make_cluster(nsqd_flags=["--max-heartbeat-interval=10s"]).client()
    nsq.publish(topic, b"x")
    assert drain(nsq, topic, limit=1) == [b"x"]


@pytest.mark.parametrize("seconds_each", [0, 0.01])
def test_an_ephemeral_channel_drops_nothing_without_a_memory_queue(
    make_cluster, topic, seconds_each
):
    cluster, bodies = make_cluster(nsqd_flags=["--mem-queue-size=0"]), []
    nsq = direct(cluster)
    with nsq.subscribe(topic, "c#ephemeral") as messages:
        run = in_background(messages.run, lambda held: bodies.append(time.sleep(seconds_each)))
        eventually(lambda: consumers(cluster, topic, "c#ephemeral")[0].ready_count > 1)
        for body in numbered(100):
            nsq.publish(topic, body)
            time.sleep(0.001)
        # nsqd still drops one that comes while it is writing the one before.
        eventually(lambda: len(bodies) >= 90)
        messages.stop()
        run.result(10)


def test_a_deflate_level_of_zero_is_understood():
    compressor = zlib.compressobj(wbits=-15)

    def serve(sock):
        for prefix in frame(b'{"deflate":true,"deflate_level":0}'), b"":
            sock.recv(65536)
            sock.sendall(prefix + compressor.compress(frame(b"OK")) + compressor.flush(2))
        hold_open(sock)

    with Server(serve) as server, Client(server.address, compression="deflate") as nsq:
        nsq.publish("t", b"x")
        assert server.accepted == 1


def test_a_message_that_nsqd_cannot_store_is_logged_as_lost_and_the_rest_are_kept(caplog):
    sendings = [b"".join(message(number, b"x") for number in range(1, 51))]

    def fail(line):
        return frame(b"E_REQ_FAILED REQ %b failed write: no space left" % line.split()[1], 1)

    with FakeNsqd(
        RDY=lambda line: sendings.pop() if sendings else b"",
        REQ=fail,
        TOUCH=frame(b"E_TOUCH_FAILED TOUCH 0 failed ID not in flight", 1),
    ) as nsqd:
        with Client(nsqd.address) as nsq, nsq.subscribe("t", "c", max_in_flight=50) as messages:
            next(messages).finish()
            error = eventually(lambda: messages.stats.nodes[0].error)
            assert (messages.stats.prefetched, messages.stats.late) == (48, 0)
        assert sum(line.startswith(b"REQ") for line in nsqd.commands) == 1
    assert "no space left" in str(error)
    assert "is lost" in caplog.text
    assert "again" not in caplog.text


def test_ping_gives_the_reason_for_ill_health():
    with FakeLookupd(b"NOK - no space left\x1b", status=500) as server:
        with pytest.raises(ServerError, match=r"unhealthy \(no space left\\x1b\)"):
            NsqdAdmin(server.address).ping()


def test_an_emptied_channel_makes_nothing_late(make_cluster, topic, caplog):
    cluster = make_cluster()
    nsq = direct(cluster)
    nsq.publish_many(topic, numbered(3000))
    with nsq.subscribe(topic, "c", idle_timeout=0.1, duration=30) as messages:
        for count, held in enumerate(messages):
            if count == 1000:
                eventually(lambda: messages.stats.prefetched)
                cluster.nsqds[0].admin.empty_channel(topic, "c")
                eventually(lambda: not messages.stats.prefetched)
            held.finish()
        assert (messages.stats.late, messages.stats.in_flight) == (0, 0)
        nsq.publish(topic, b"The loop ended as idle, so it can go on.")
        next(messages).finish()
    assert not caplog.records


def test_a_nop_is_sent_even_if_heartbeats_are_stuck_behind_a_backlog():
    with FakeNsqd() as server, Client(server.address, heartbeat_interval=1) as nsq:
        with nsq.subscribe("t", "c"):
            eventually(lambda: server.commands.count(b"SUB t c") > 1)  # It gave up on the silence.
    after_sub = server.commands[server.commands.index(b"SUB t c") + 1 :]
    assert after_sub[:3] == [b"NOP", b"NOP", b"IDENTIFY"]  # The second begins the next handshake.
