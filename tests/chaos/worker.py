"""A publishing or consuming process, written as a user would write it. SIGTERM ends it."""

import json
import logging
import random
import signal
import ssl
import sys
import time
from contextlib import suppress

import simplensq
from tests.chaos.bugs import BUGS
from tests.chaos.journal import Counts, Stopwatch, body_of, number_of

TOPIC, CHANNEL = "chaos", "counts"
TIMERS = {"timeout": 2, "heartbeat_interval": 1, "msg_timeout": 2, "lookupd_poll_interval": 1}
WITH_SPOOL = ", with a spool"
SLOW_JOBS = [(49_999, 2.5), (4_999, 0.2), (101, 0.001)]  # One in so many takes so many seconds.
FAILS_ONCE = 503


def consume(nsq, handled, stopwatch):
    subscription = None
    while subscription is None:
        with suppress(simplensq.ConnectError), stopwatch.time("subscribe"):
            subscription = nsq.subscribe(TOPIC, CHANNEL)
    signal.signal(signal.SIGTERM, lambda *_: subscription.stop())
    for message in subscription:
        message_id, body = message
        number = number_of(body)
        if pause := next((seconds for every, seconds in SLOW_JOBS if number % every == 1), 0):
            time.sleep(pause)
        if number % FAILS_ONCE == 2 and message.attempts == 1:
            nsq.requeue(message_id, delay=0.1)
        else:
            handled.add(number)
            nsq.finish(message_id)


def publish(nsq, confirmed, stopwatch, *, first, step, rate, seed):
    """Send every `step`th number, `rate` of them a second, and send again what is unconfirmed."""
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    rng, began = random.Random(seed), time.monotonic()
    numbers, taken, bodies = range(first, len(confirmed), step), 0, []
    while not signals:
        call = rng.choice(list(CALLS))
        if not bodies:
            count = 1 if call == "publish" else rng.randint(1, rate // 10)
            bodies = [body_of(number) for number in numbers[taken : taken + count]]
            taken += count
            time.sleep(max(began + taken / rate - time.monotonic(), 0))
        batch = bodies[:1] if call == "publish" else bodies
        unconfirmed = []
        try:
            with stopwatch.time(call + (WITH_SPOOL if nsq.spool is not None else "")):
                CALLS[call](nsq, batch)
        except simplensq.PublishError as error:
            if nsq.spool is not None and "its disk is full" not in str(error):
                raise AssertionError(f"despite the spool: {error}") from error
            unconfirmed = [body for _, body in error.unconfirmed]
            if error.confirmed + len(unconfirmed) > len(batch):
                raise AssertionError(f"of {len(batch)} messages: {error}") from error
            batch = batch[: error.confirmed + len(unconfirmed)] if call == "pipeline" else batch
        for body in set(batch).difference(unconfirmed):
            confirmed.add(number_of(body))
        bodies = unconfirmed + bodies[len(batch) :]


def _through_pipeline(nsq, bodies):
    """A failure can end the block early; the pipeline has then taken only the first bodies."""
    with nsq.pipeline() as pipe:
        for body in bodies:
            pipe.publish(TOPIC, body)


CALLS = {
    "publish": lambda nsq, bodies: nsq.publish(TOPIC, *bodies),
    "publish_many": lambda nsq, bodies: nsq.publish_many(TOPIC, bodies),
    "pipeline": _through_pipeline,
}


def main(role, job, client, ca_file, counts, bugs):
    logging.basicConfig(level=logging.ERROR)  # Anything on stderr fails the run.
    for name in bugs or ():
        BUGS[name]()
    stopwatch = Stopwatch(sys.stdout)
    nsq = simplensq.Client(tls=ssl.create_default_context(cafile=ca_file), **client, **TIMERS)
    {"publisher": publish, "consumer": consume}[role](nsq, Counts(counts), stopwatch, **job)
    with stopwatch.time("close"):
        nsq.close()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
