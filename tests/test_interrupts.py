"""KeyboardInterrupt at random points, in a program that then goes on with the same client.

Each scenario runs in a process of its own, so that a deadlock ends in a traceback and cannot
leave the test run's own locks held.
"""

import faulthandler
import inspect
import itertools
import logging
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from simplensq import Client, PublishError
from simplensq.admin import NsqdAdmin
from tests.support import drain, eventually, numbered

pytestmark = pytest.mark.one_backend

MAX_SIZE = 100
TOPIC = "interrupted"


class Interrupter:
    """Runs actions, and interrupts most of them, in one of two ways.

    A profile function raises after so many steps, a step being where CPython looks for signals:
    the start of a Python function or the return of a C one. A timer's signal also reaches the
    loops and the waits between those.
    """

    def __init__(self, rng):
        self._rng = rng
        self._extents = {}  # The steps and the seconds of each kind of action, when left alone.
        self._armed = False
        self._profiler = self._step  # Keep it alive: CPython 3.11 may call it after its removal.
        self.interrupts = 0
        self.replaced = None
        signal.signal(signal.SIGALRM, self._interrupt)

    def run(self, action, *args):
        """Return whether `action` came to its end."""
        faulthandler.dump_traceback_later(20, exit=True)
        self._steps, self._interrupt_at, delay = 0, None, 0
        extents = self._extents.setdefault(action.__name__, [])
        if len(extents) > 1:
            steps, seconds = self._rng.choice(extents)
            if self._rng.random() < 0.75:
                self._interrupt_at = self._rng.uniform(0, steps)
            else:
                delay = self._rng.uniform(1e-6, seconds)
        began = time.monotonic()
        try:
            try:
                self._armed = True
                signal.setitimer(signal.ITIMER_REAL, delay)
                sys.setprofile(None if delay else self._profiler)
                action(*args)
            finally:
                self._armed = False
        except KeyboardInterrupt as interrupt:
            self.interrupts += 1
            self.replaced = interrupt.__context__
            return False
        finally:
            sys.setprofile(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
        if len(extents) <= 1:
            extents.append((self._steps, time.monotonic() - began))
        return True

    def _step(self, frame, event, function):
        # An error from a profile function skips a resumed generator's `finally`; a signal does not.
        is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        # Nor does one come between a lock's __enter__ and its block, apart from a bug in 3.14.
        if is_start or (event == "c_return" and function.__name__ != "__enter__"):
            self._steps += 1
            if self._interrupt_at is not None and self._steps >= self._interrupt_at:
                self._interrupt()

    def _interrupt(self, *_):
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt


class Publishing:
    """nsqd rejects some of the bodies, so a reply that is matched to the wrong one is noticed."""

    def __init__(self, nsq, rng):
        self._nsq, self._rng = nsq, rng
        self._serial = itertools.count()
        self._confirmed = set()

    def bodies(self, count):
        bodies = [b"%d" % next(self._serial) for _ in range(count)]
        if self._rng.random() < 0.3:
            bodies[self._rng.randrange(count)] += b"." * MAX_SIZE
        return bodies

    def settle(self, bodies, call, *args):
        """Make a call that must confirm or report each of `bodies`, and note those confirmed."""
        unconfirmed = set()
        try:
            call(*args)
        except PublishError as error:
            unconfirmed = {body for _, body in error.unconfirmed}
        assert all(len(body) > MAX_SIZE for body in unconfirmed), f"{unconfirmed} were refused"
        self._confirmed.update(set(bodies) - unconfirmed)

    def publish(self):
        [body] = self.bodies(1)
        self.settle([body], self._nsq.publish, TOPIC, body)

    def check(self):
        rejected = [body for body in self._confirmed if len(body) > MAX_SIZE]
        assert not rejected, f"{rejected} looked confirmed"
        missing = self._confirmed.difference(drain(self._nsq, TOPIC))
        assert not missing, f"{missing} were confirmed and not stored"


class Consuming:
    """Finishes most messages, leaves the rest unacknowledged, and remembers which was which."""

    def __init__(self, nsq, admin, count):
        self._nsq, self._admin = nsq, admin
        self._published = numbered(count)
        self._meant, self._finished = set(), set()
        self._finishing = None
        nsq.publish_many(TOPIC, self._published)

    def by_id(self, messages):
        for message in itertools.islice(messages, 5):
            self._handle([message], self._nsq.finish, message.id)

    def by_block(self, messages):
        for message in itertools.islice(messages, 5):
            self._handle([message], _leave_block, message)

    def by_batch(self, messages):
        for batch in itertools.islice(messages.batches(3), 2):
            self._handle(batch, batch.finish)

    def finish_again(self):
        """After an interrupt in a finish, make it again, as a `finally` clause might."""
        if self._finishing:
            self._handle(*self._finishing)

    def check_closed(self):
        in_flight = self.channel().in_flight
        assert not in_flight, f"{in_flight} were left in flight"

    def check(self):
        left = set(drain(self._nsq, TOPIC))
        assert not left & self._finished, f"the finish of {left & self._finished} did not count"
        gone = set(self._published) - left - self._meant
        assert not gone, f"{gone} were finished, and not by the user"

    def channel(self):
        return self._admin.stats(TOPIC).topic(TOPIC).channel("c")

    def _handle(self, messages, finish, *args):
        bodies = {message.body for message in messages}
        if self._finishing is None:
            assert not bodies & self._finished, f"the finish of {bodies} did not count"
            if int(messages[0].body) % 10 == 0 and messages[0].attempts == 1:
                return
        self._meant |= bodies
        if finish is not _leave_block:  # An interrupted block has requeued its message.
            self._finishing = (messages, finish, *args)
        finish(*args)
        self._finishing = None
        self._finished |= bodies


def _leave_block(message):
    with message:
        pass


def publishing(nsq, admin, rng, interrupter):
    checker = Publishing(nsq, rng)

    def publish_list():
        bodies = checker.bodies(5)
        checker.settle(bodies, nsq.publish_many, TOPIC, bodies)

    def publish_iterator():
        bodies, taken = checker.bodies(5), []
        checker.settle(taken, nsq.publish_many, TOPIC, (taken.append(b) or b for b in bodies))

    def pipeline():
        bodies, taken = checker.bodies(5), []

        def block():
            with nsq.pipeline() as pipe:
                for body in bodies:
                    taken.append(body)
                    pipe.publish(TOPIC, body)

        checker.settle(taken, block)

    for _ in range(80):
        for action in (checker.publish, publish_list, publish_iterator, pipeline):
            interrupter.run(action)
            checker.publish()
    checker.check()
    checker.settle([], nsq.close)  # It reports the rejections in pipelines that were left early.


def one_pipeline(nsq, admin, rng, interrupter):
    """The next flush confirms or reports the messages that an interrupted flush waited for."""
    checker, pipe, taken, refused = Publishing(nsq, rng), nsq.pipeline(), [], []

    def publish_and_flush(bodies):
        try:
            for body in bodies:
                pipe.publish(TOPIC, body)
                taken.append(body)
            pipe.flush()
        except PublishError as error:
            refused[:] += [error]  # With no call, so that no interrupt can come before it.

    for _ in range(120):
        # Python 3.10 also handles signals on entering `except`, where one replaces the error.
        ended = interrupter.run(publish_and_flush, checker.bodies(3))
        if not ended and isinstance(interrupter.replaced, PublishError):
            refused.append(interrupter.replaced)
        publish_and_flush([])
        unconfirmed = [pair for error in refused for pair in error.unconfirmed]
        checker.settle(set(taken) - {body for _, body in unconfirmed}, pipe.flush)
        taken.clear()
        refused.clear()
    checker.check()


def one_subscription(nsq, admin, rng, interrupter):
    checker = Consuming(nsq, admin, 3000)
    with nsq.subscribe(TOPIC, "c") as messages:
        for _ in range(150):
            for loop in (checker.by_id, checker.by_block, checker.by_batch):
                interrupter.run(loop, messages)
                checker.finish_again()
    checker.check_closed()
    checker.check()


def subscribing_and_closing(nsq, admin, rng, interrupter):
    checker = Consuming(nsq, admin, 1000)
    opened = []

    def subscribe():
        opened.append(nsq.subscribe(TOPIC, "c"))

    for _ in range(40):
        while not interrupter.run(subscribe):
            pass
        messages = opened.pop()
        interrupter.run(checker.by_id, messages)
        checker.finish_again()
        if not interrupter.run(messages.close):
            messages.close()
        checker.check_closed()
        opened.clear()
    eventually(lambda: not checker.channel().clients)
    checker.check()


def closing_the_client(nsq, admin, rng, interrupter):
    """An interrupt may end the wait for a pipeline; the next close then reports its message."""
    checker, confirmed = Consuming(nsq, admin, 500), set()
    address = f"127.0.0.1:{admin.info()['tcp_port']}"
    for body in numbered(30):
        client = nsq.for_node(address)
        messages = client.subscribe(TOPIC, "c")
        checker.by_block(messages)
        pipe = client.pipeline()
        pipe.publish("other", body)
        with suppress(PublishError):
            if not interrupter.run(client.close):
                client.close()
            confirmed.add(body)
        checker.check_closed()
    checker.check()
    assert confirmed <= set(drain(nsq, "other"))


def _unless_interrupt(unraisable):
    """Python drops an interrupt that lands in a finalizer. Any other error there is ours."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


def run_scenario(scenario, tcp_address, http_address, seed, compression=""):
    rng = random.Random(seed)
    # The scenarios give the client good reasons to warn. Only its own crashes reach stderr.
    logging.getLogger("simplensq").addFilter(lambda record: record.exc_info)
    sys.unraisablehook = _unless_interrupt
    interrupter = Interrupter(random.Random(seed))
    # A client that is kept off the CPU must not take that for a fault and refuse good messages.
    with Client(tcp_address, timeout=15, compression=compression or None) as nsq:
        globals()[scenario](nsq, NsqdAdmin(http_address), rng, interrupter)
    assert interrupter.interrupts >= 5, "hardly anything was interrupted"


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer signal")
@pytest.mark.parametrize(
    ("scenario", "compression"),
    [
        (publishing, ""),
        (publishing, "deflate"),  # Its state must not get ahead of the socket.
        (one_pipeline, ""),
        (one_subscription, ""),
        (subscribing_and_closing, ""),
        (closing_the_client, ""),
    ],
)
def test_the_client_stays_sound(make_cluster, scenario, compression):
    [node] = make_cluster(lookupds=0, nsqd_flags=[f"--max-msg-size={MAX_SIZE}"]).nsqds
    arguments = [scenario.__name__, node.tcp_address, node.http_address, "1", compression]
    result = subprocess.run(
        [sys.executable, "-m", __name__, *arguments],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert not result.stderr


if __name__ == "__main__":
    run_scenario(*sys.argv[1:])
