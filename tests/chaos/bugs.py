"""Ways to break the client on purpose, inside a worker, to show that the verdict can fail."""

import itertools
import os
import threading
import time

from simplensq import Client, Subscription
from simplensq._consumer.window_size import WindowSize
from simplensq._workers.calls import Caller
from simplensq._workers.pool import Pool
from simplensq._workers.process import Process


def finish_unhandled():
    loop = Subscription.__iter__

    def careless_loop(subscription):
        for count, message in enumerate(loop(subscription), 1):
            if count % 200:
                yield message
            else:
                message.finish()

    Subscription.__iter__ = careless_loop


def confirm_unsent():
    publish_many = Client.publish_many
    Client.publish_many = lambda nsq, topic, bodies: publish_many(nsq, topic, bodies[1:]) + 1


def overrun_deadline():
    close = Client.close

    def slow_close(nsq):
        time.sleep(3.2)
        close(nsq)

    Client.close = slow_close


def keep_one_slot():
    WindowSize.choose_target = lambda *arguments: None


def leave_zombies():
    Process._reap_group = lambda process: True


def hide_stall():
    Pool.report_state = lambda pool: None


def finish_failures():
    Caller._fail = lambda caller, message, error: message.finish()


def _leak(make):
    finish, calls, leaked = Client.finish, itertools.count(), []

    def leaky_finish(nsq, message_id):
        if next(calls) % 10 == 0 and len(leaked) < 500:
            leaked.append(make())
        finish(nsq, message_id)

    Client.finish = leaky_finish


def _sleeping_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


BUGS = {
    "finish-unhandled": finish_unhandled,
    "confirm-unsent": confirm_unsent,
    "overrun-deadline": overrun_deadline,
    "keep-one-slot": keep_one_slot,
    "leave-zombies": leave_zombies,
    "hide-stall": hide_stall,
    "finish-failures": finish_failures,
    "leak-descriptors": lambda: _leak(lambda: os.open(os.devnull, os.O_RDONLY)),
    "leak-threads": lambda: _leak(_sleeping_thread),
    "leak-memory": lambda: _leak(lambda: b"x" * 2**19),
}
