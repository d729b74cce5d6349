"""Handlers for worker processes. Each process imports this module, so it imports little."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress

import simplensq


class Unpicklable(simplensq.Reject):
    def __init__(self, field, lock):
        super().__init__(f"no {field}")
        self.lock = lock


class Reworded(Exception):
    def __init__(self, field):
        super().__init__(f"no {field}")


class Unprintable(Exception):
    def __str__(self):
        raise NotImplementedError


class Cancelled(BaseException):
    """Like `asyncio.CancelledError`, it is not an `Exception`."""


ALIVE = weakref.WeakSet()


class Data:
    def __init__(self):
        ALIVE.add(self)


def note(folder, name):
    with open(os.path.join(folder, name), "a") as file:
        print(os.getpid(), file=file)


def obey(folder, message):
    """Note the try in a file that is named after the body, and do as the body's first word says."""
    note(folder, name := message.body.decode())
    while name == "touch":
        message.touch()
    ACTIONS.get(name.split()[0], lambda: None)()


def spin_beside_a_subprocess(folder, message):
    sleeper = os.posix_spawnp("sleep", ["sleep", "60"], os.environ)
    with open(os.path.join(folder, "pids.new"), "w") as file:
        print(os.getpid(), sleeper, file=file)
    os.rename(file.name, os.path.join(folder, "pids"))
    if message.body != b"SIGTERM":
        re.fullmatch("(a+)+b", "a" * 40)  # This holds the GIL for hours.


def acknowledge(nsq, message):
    assert (message.attempts, message.channel, message.timestamp.year > 2020) == (1, "c", True)
    if message.body == b"by id":
        nsq.requeue(message.id, delay=600)
    elif message.body == b"reject":
        message.reject("no")
    elif message.body == b"finish":
        message.touch()
        nsq.finish(message.id)
        os._exit(1)
    elif message.body == b"late":
        threading.Timer(0.05, message.reject).start()
    else:
        time.sleep(0.1)


def fail_with_data(message):
    """Fail with a `Data` in each place that can keep one, and say how many others were alive."""

    def inner(message, data):
        raise KeyError(locals().keys() and "inner")

    def generate(message, data):
        yield inner(message, Data())

    gc.disable()
    count, data = len(ALIVE), Data()
    try:
        inner(message, Data()) if int(message.body) % 2 else next(generate(message, Data()))
    except KeyError as error:
        failure = ValueError(count if data else None)
        raise failure from error


def fork(message):
    """Fork a child that does as the body says, and fail with that child's exit code."""
    if not message.body.startswith(b"child"):
        return
    action = message.body.split()[1]
    if pid := os.fork():
        if action == b"terminated":
            os.kill(pid, signal.SIGTERM)
        raise ValueError(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    if action == b"raises":
        os.execv("/no/such/program", ["x"])
    elif action == b"exits":
        sys.exit(7)
    elif action == b"finishes":
        message.finish()
    elif action == b"terminated":
        time.sleep(5)


def prepare(folder):
    """An initializer that does as the file `start` says, if there is one."""
    action = ""
    with suppress(FileNotFoundError), open(os.path.join(folder, "start")) as file:
        action = file.read()
    note(folder, "starts")
    ACTIONS.get(action, lambda: None)()


def leave_subprocesses():
    subprocess.run("sleep 60 & true &", shell=True, check=True)


def return_a_generator(message):
    return (each for each in message)


def fail(error):
    raise error


ACTIONS = {
    "slow": lambda: time.sleep(0.4),
    "hang": lambda: time.sleep(60),
    "exit": lambda: sys.exit(3),
    "kill": lambda: os.kill(os.getpid(), 9),
    "raise": lambda: fail(KeyError("tea")),
    "cancelled": lambda: fail(Cancelled("stop")),
    "orphans": lambda: (leave_subprocesses(), os._exit(1)),
    "unpicklable": lambda: fail(Unpicklable("name", threading.Lock())),
    "unprintable": lambda: fail(Unprintable()),
    "reworded": lambda: fail(Reworded("name")),
}
