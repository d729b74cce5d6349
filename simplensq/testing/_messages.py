"""Messages for unit tests, which need no server."""

from __future__ import annotations

import os
import time
from typing import Literal

from simplensq._producer.arguments import Body, check_body
from simplensq._runtime import checks
from simplensq._wire import names
from simplensq._wire.frames import MOST_ATTEMPTS
from simplensq._workers.detached import Call, detach
from simplensq.message import Message

_Outcome = Literal["finished", "requeued", "rejected"]
_OUTCOMES: dict[str, _Outcome] = {
    "finish": "finished",
    "requeue": "requeued",
    "_release": "requeued",
    "reject": "rejected",
}


class FakeMessage(Message):
    """A :class:`~simplensq.Message` from :func:`make_message`."""

    outcome: _Outcome | None = None
    """``None`` until it is acknowledged, and then "finished", "requeued" or "rejected"."""

    def _record(self, call: Call) -> None:
        self.outcome = self.outcome or _OUTCOMES.get(call.method)


def make_message(
    body: Body, *, attempts: int = 1, topic: str = "test", channel: str = "test"
) -> FakeMessage:
    """Return a ``Message`` that belongs to no server, to pass to a handler in a unit test.

    Its ``outcome`` is ``None`` at first, and then "finished", "requeued" or "rejected". As with a
    real message, only the first acknowledgement counts.

    :param body: Bytes, or a ``str`` to encode as UTF-8. It may not be empty.
    :param attempts: How many times it has been delivered, including this time.
    """
    origin = f"nsqd.test:4150/{names.check('topic', topic)}/{names.check('channel', channel)}"
    message = FakeMessage((f"{os.urandom(8).hex()}@{origin}", check_body(body)))
    detach(
        message,
        checks.integer("attempts", attempts, most=MOST_ATTEMPTS),
        time.time(),
        message._record,
    )
    return message
