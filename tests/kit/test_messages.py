"""make_message() gives a handler all that a real message does."""

from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest

from simplensq import Batch, Message, Reject
from simplensq.testing import make_message


def test_it_has_the_attributes_of_a_message():
    message = make_message("é", attempts=3, topic="orders", channel="billing#ephemeral")
    message_id, body = message
    assert isinstance(message, Message)
    assert (body, message.attempts) == ("é".encode(), 3)
    assert (message.topic, message.channel) == ("orders", "billing#ephemeral")
    assert abs(datetime.now(timezone.utc) - message.timestamp) < timedelta(minutes=1)
    assert message_id != make_message("é").id
    message.touch()
    assert (message.outcome, message.error) == (None, None)


@pytest.mark.parametrize(
    ("method", "outcome"), [("finish", "finished"), ("requeue", "requeued"), ("reject", "rejected")]
)
def test_the_first_acknowledgement_counts(method, outcome):
    message = make_message(b"x")
    getattr(message, method)()
    message.requeue(delay=1)
    message.finish()
    assert message.outcome == outcome


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (None, "finished"),
        (OSError(), "requeued"),
        (Reject("why"), "rejected"),
        (SystemExit(), "requeued"),
    ],
)
def test_a_with_block(error, outcome):
    with suppress(OSError, SystemExit), make_message(b"x") as message:
        if error:
            raise error
    assert message.outcome == outcome
    assert message.error is (error if isinstance(error, Exception) else None)


def test_a_batch():
    with Batch(map(make_message, "abc")) as batch:
        batch[1].reject("why")
    assert [message.outcome for message in batch] == ["finished", "rejected", "finished"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"body": {"id": 1}}, TypeError),
        ({"body": b""}, ValueError),
        ({"attempts": 0}, ValueError),
        ({"topic": "a/b"}, ValueError),
        ({"channel": ""}, ValueError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        make_message(**{"body": b"x", **options})
