"""The library and the command line each word the advice in an error."""

import pickle

import pytest

from simplensq import Client, PublishError
from simplensq._cli.failures import WORDING, explain
from simplensq._hints import Hint
from tests.support.stubs import FakeNsqd, frame


def test_the_command_line_has_words_for_every_hint():
    assert WORDING.keys() == set(Hint)


def test_a_hint_and_a_place_survive_another_error_and_pickling():
    refusal = frame(b"E_AUTH_FIRST", kind=1)
    with (
        FakeNsqd(PUB=refusal) as nsqd,
        Client(nsqd.address) as nsq,
        pytest.raises(PublishError) as raised,
    ):
        nsq.publish("t", "x")
    reason = f"nsqd {nsqd.address}: E_AUTH_FIRST: it requires a secret; "
    for error in raised.value, raised.value.__cause__:
        copy = pickle.loads(pickle.dumps(error))
        assert str(copy).startswith(reason + "pass auth_secret")
        assert reason in repr(copy)
        assert explain(copy).lines[0].startswith(reason + "set NSQ_AUTH_SECRET")


def test_a_bad_argument_is_named_in_the_words_of_each():
    with pytest.raises(ValueError, match=r"^lookupd_token must be") as raised:
        Client(lookupd="127.0.0.1:1", lookupd_token="two words")
    assert explain(raised.value).lines[0].startswith("NSQ_LOOKUPD_TOKEN must be")
