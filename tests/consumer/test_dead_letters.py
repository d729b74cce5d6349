"""Rejecting messages, the records of dead letters, and the delay of retries."""

import asyncio
import json
from datetime import datetime, timezone
from pathlib import Path

import pytest

from simplensq import Backoff, Client, DeadLetterTopic, NSQError, Reject
from simplensq.dead_letters import unwrap
from tests.support import direct, drain, eventually, in_background, numbered, totals
from tests.support.stubs import FakeNsqd, message

VERSION_1 = (Path(__file__).parent / "dead-letters-format-1.jsonl").read_bytes().splitlines()


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(lookupds=0)


def in_a_block(messages, handler):
    for each in messages:
        with each:
            handler(each)


def by_method(messages, handler):
    for each in messages:
        try:
            handler(each)
        except Reject as error:
            each.reject(str(error))
        each.finish()


def in_run(messages, handler):
    messages.run(handler, workers=2)


@pytest.mark.parametrize("loop", [in_a_block, by_method, in_run])
def test_a_rejected_message_is_a_dead_letter_at_once_and_slows_nothing(
    cluster, topic, loop, caplog
):
    nsq, dead, handled = direct(cluster), [], []
    nsq.publish_many(topic, [b"bad"] * 30 + numbered(5))

    def handler(each):
        if each.body == b"bad":
            raise Reject("no such order")
        handled.append(each.body)

    never = Backoff(initial=600, maximum=600)
    with nsq.subscribe(topic, "c", limit=35, dead_letter=dead.append, backoff=never) as messages:
        loop(messages, handler)
    assert sorted(handled) == numbered(5)
    assert [(each.channel, repr(each.error)) for each in dead] == [
        ("c", "Reject('no such order')")
    ] * 30
    assert not +totals(cluster, topic)
    assert "Traceback" not in caplog.text


def test_a_rejected_message_is_kept_if_dead_letter_fails(cluster, topic):
    nsq = direct(cluster)
    nsq.publish(topic, b"bad")
    with nsq.subscribe(topic, "c", dead_letter=lambda each: 1 / 0) as messages:
        next(messages).reject()
    assert totals(cluster, topic)["deferred"] == 1


def test_reject_in_a_batch_block_makes_no_dead_letter(cluster, topic):
    nsq, dead = direct(cluster), []
    nsq.publish_many(topic, numbered(5))
    with nsq.subscribe(topic, "c", dead_letter=dead.append) as messages:
        batch = next(messages.batches(5, wait=10))
        batch[0].reject("only this one")
        with pytest.raises(Reject), batch:
            raise Reject("which one?")
    assert (dead, totals(cluster, topic)["deferred"]) == (batch[:1], 4)


def requeue_delays(act, attempts=1, **options):
    """Return the milliseconds in each REQ that `act` causes for one message."""
    frames = iter([message(1, b"x", attempts)])
    with FakeNsqd(RDY=lambda line: next(frames, b"")) as server:
        with Client(server.address) as nsq:
            for each in nsq.subscribe("t", "c", limit=1, **options):
                act(each)
        return [int(line.split()[2]) for line in server.commands if line.startswith(b"REQ")]


@pytest.mark.parametrize(
    ("options", "delay"), [({}, 600_000), ({"retry_delay": Backoff(maximum=30)}, 30_000)]
)
def test_with_no_dead_letter_a_rejected_message_waits_longest(options, delay, caplog):
    assert requeue_delays(lambda each: each.reject("too old"), **options) == [delay]
    assert "rejected with Reject('too old')" in caplog.text


@pytest.mark.parametrize(("attempts", "longest"), [(1, 10_000), (9, 20_000)])
def test_retry_delay_as_a_backoff(attempts, longest):
    waits = Backoff(initial=10, maximum=20)
    (waited,) = requeue_delays(lambda each: each.requeue(), attempts, retry_delay=waits)
    assert 0.75 * longest <= waited <= longest


def test_retry_delay_as_a_function_sees_the_error_and_yields_to_a_given_delay():
    def act(each):
        try:
            raise OSError(42)
        except OSError:
            each.requeue(delay=7 if each.attempts == 3 else None)

    def delay(each):
        return each.error.args[0] * each.attempts

    assert requeue_delays(act, 2, retry_delay=delay) == [84_000]
    assert requeue_delays(act, 3, retry_delay=delay) == [7000]


@pytest.mark.parametrize("delay", [lambda each: 1 / 0, lambda each: None, lambda each: -1])
def test_a_faulty_retry_delay_loses_nothing(delay, caplog):
    (waited,) = requeue_delays(lambda each: each.requeue(), retry_delay=delay)
    assert 750 <= waited <= 1000
    assert "retry_delay failed" in caplog.text


@pytest.mark.parametrize("body", ["naïve".encode(), b"\xff\x00"])
def test_the_record_says_where_the_message_came_from_and_why_it_died(cluster, topic, body):
    nsq, began = direct(cluster), datetime.now(timezone.utc)
    nsq.publish(topic, body)
    dead_letter = DeadLetterTopic(f"{topic}.dead")
    options = {"limit": 2, "max_attempts": 2, "retry_delay": lambda each: 0}
    for message_id, _ in nsq.subscribe(topic, "c", dead_letter=dead_letter, **options):
        try:
            raise LookupError("no tea")
        except LookupError:
            nsq.requeue(message_id)
    (data,) = drain(nsq, f"{topic}.dead", limit=1)
    record = json.loads(data)
    assert abs(datetime.fromisoformat(record.pop("timestamp")) - began).total_seconds() < 60
    assert record == {
        "format": "simplensq.dead_letter",
        "version": 1,
        "id": message_id,
        "topic": topic,
        "channel": "c",
        "attempts": 2,
        "error": {"type": "LookupError", "message": "no tea"},
        **({"body_base64": "/wA="} if body[0] == 0xFF else {"body": "naïve"}),
    }
    assert unwrap(data) == (topic, body)


def test_a_message_that_was_never_acknowledged_has_an_error_too():
    dead, frames = [], iter([message(1, b"x", attempts=99)])
    with FakeNsqd(RDY=lambda line: next(frames, b"")) as server, Client(server.address) as nsq:
        messages = nsq.subscribe("t", "c", max_attempts=2, dead_letter=dead.append)
        in_background(list, messages)
        eventually(lambda: dead)
    assert isinstance(dead[0].error, NSQError)
    assert "may kill its consumer" in str(dead[0].error)


def test_a_batch_is_finished_in_nsqd_before_a_suspect_runs():
    frames = iter([message(1, b"good"), message(2, b"suspect", attempts=3)])

    def deliver(line):
        return b"" if line == b"RDY 0" else next(frames, b"")

    with FakeNsqd(RDY=deliver) as server, Client(server.address) as nsq:
        messages = nsq.subscribe("t", "c", max_attempts=1, dead_letter=print)
        batches = messages.batches(10, wait=600)
        next(batches).finish()
        assert next(batches)[0].body == b"suspect"
        assert not messages._consumer.acks.finished


def test_the_bare_body_goes_if_its_record_is_too_large(cluster, topic, caplog):
    nsq, body = direct(cluster), b"\xff" * (1 << 20)
    nsq.publish(topic, body)
    with nsq.subscribe(topic, "c", dead_letter=DeadLetterTopic(f"{topic}.dead")) as messages:
        next(messages).reject()
    assert drain(nsq, f"{topic}.dead", limit=1) == [body]
    assert not +totals(cluster, topic)
    assert "without its record" in caplog.text


def test_records_of_version_1_stay_readable():
    assert [unwrap(each).body for each in VERSION_1] == ['{"name": "Zoë"}'.encode(), b"\xff\x00"]


@pytest.mark.parametrize(
    "change",
    [
        {"format": None},
        {"format": "orders"},
        {"version": 2},
        {"id": None},
        {"topic": "two words"},
        {"attempts": "1"},
        {"error": "text"},
        {"body": None},
        {"body": ""},
        {"body": {"nested": 1}},
        {"body": "\ud800"},
        {"body_base64": "eA=="},
        {"body": None, "body_base64": "not base64"},
        {"body": None, "body_base64": 5},
    ],
    ids=repr,
)
def test_a_body_that_only_looks_like_a_record_is_not_one(change):
    fields = json.loads(VERSION_1[0]) | change
    data = json.dumps({name: value for name, value in fields.items() if value is not None})
    assert unwrap(data.encode()) is None


@pytest.mark.parametrize("data", [b"[]", b"5", b'"format"', b"\xff", b"[" * 100_000], ids=len)
def test_other_bodies_are_not_records(data):
    assert unwrap(data) is None


def test_retries_that_overshoot_the_window_are_not_handed_back_untried():
    frames = iter([message(1, b"a", attempts=2) + message(2, b"b", attempts=2)])
    with FakeNsqd(RDY=lambda line: next(frames, b"")) as server, Client(server.address) as nsq:
        options = {"max_attempts": 3, "dead_letter": print, "max_in_flight": 1, "duration": 5}
        with nsq.subscribe("t", "c", **options) as messages:
            for _ in "ab":
                next(messages).finish()
    assert not any(command.startswith(b"REQ") for command in server.commands)


@pytest.mark.parametrize("where", ["the block", "dead_letter", "retry_delay"])
def test_a_cancelled_error_is_a_failure_like_any_other(where):
    def cancel(message):
        raise asyncio.CancelledError

    frames = iter([message(1, b"x")])
    options = {} if where == "the block" else {where: cancel}
    with FakeNsqd(RDY=lambda line: next(frames, b"")) as server, Client(server.address) as nsq:
        taken = next(nsq.subscribe("t", "c", **options))
        if where == "the block":
            with pytest.raises(asyncio.CancelledError), taken:
                cancel(taken)
        else:
            taken.reject() if where == "dead_letter" else taken.requeue()
    (requeue,) = (command for command in server.commands if command.startswith(b"REQ"))
    assert int(requeue.split()[2]) > 500
