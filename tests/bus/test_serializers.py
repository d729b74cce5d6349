"""A serializer of the user's, and what happens to values that fail."""

import ast
import json

import pytest

from simplensq import Bus, Client, DeadLetterTopic, ProtocolError, Reject, RemoteError
from tests.support import direct, drain, eventually, totals

LITERALS = {"encode": repr, "decode": lambda body: ast.literal_eval(body.decode())}
RAW = {"encode": bytes, "decode": bytes}

VERSION_2 = (
    '{"version":2,"id":"r-1","reply_to":"%s","expires":9000000000.5,"value_base64":"ezEsIDJ9"}'
)


def test_events_and_requests_use_the_serializer(cluster, make_bus, topic):
    values, value = [], {(1, 2): b"\xff"}
    service, user = make_bus(**LITERALS), make_bus(**LITERALS)
    service.process(topic, lambda each, subject: values.append(each))
    service.subscribe(topic, lambda each, subject: values.append(each))
    service.listen(f"{topic}.keys", lambda each: set(each))
    user.publish(topic, value)
    assert user.request(f"{topic}.keys", value) == {(1, 2)}
    eventually(lambda: values == [value, value])
    with pytest.raises(RemoteError, match="TypeError"):
        user.request(f"{topic}.keys", 5)


def test_a_request_and_its_reply_may_encode_to_nothing(make_bus, topic):
    make_bus(**RAW).listen(topic, lambda value: value)
    assert make_bus(**RAW).request(topic, b"") == b""


def test_version_2_of_the_envelope_stays_readable(cluster, make_bus, topic):
    make_bus(**LITERALS).listen(topic, sum)
    nsq = direct(cluster, 0)
    with nsq.subscribe(f"{topic}#ephemeral", "c#ephemeral", idle_timeout=10) as replies:
        nsq.publish(topic, VERSION_2 % f"{topic}#ephemeral")
        assert json.loads(next(replies).body) == {"version": 2, "id": "r-1", "value_base64": "Mw=="}


def test_services_that_disagree_get_errors_and_no_wrong_value(make_bus, topic):
    make_bus(**RAW).listen(topic, lambda value: b"\xff" + value)
    with pytest.raises(ProtocolError, match="not JSON"):
        make_bus().request(topic, 1)
    make_bus().listen(f"{topic}.json", print)
    with pytest.raises(RemoteError, match="not JSON"):
        make_bus(**LITERALS).request(f"{topic}.json", {1})


def test_values_that_fail_become_dead_letters(cluster, make_bus, topic):
    def handler(value, subject):
        if value:
            raise Reject("never") if value == "reject" else OSError("again")

    bus, dead_letter = make_bus(), DeadLetterTopic(f"{topic}.dead")
    bus.process(topic, handler, dead_letter=dead_letter, max_attempts=1)
    cluster.client().publish_many(topic, ['"reject"', '"fail"', "not json", "0"])
    records = map(json.loads, drain(direct(cluster), f"{topic}.dead", limit=3))
    assert {each["body"]: each["error"]["message"][:14] for each in records} == {
        '"reject"': "never",
        '"fail"': "again",
        "not json": "it is not JSON",
    }
    eventually(lambda: not +totals(cluster, topic, "default"))


def test_bad_options():
    with pytest.raises(ValueError, match="together"):
        Bus(Client(), encode=repr)
    with pytest.raises(TypeError, match="not 'limit'"):
        Bus(Client()).process("t", print, limit=1)
    with pytest.raises(TypeError, match="the result of encode"):
        Bus(Client(), encode=len, decode=len).publish("t", "abc")
