"""Handlers for worker processes. Each process imports this module, so it imports little."""

import os
import re
import sys
import threading
import time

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
    "unpicklable": lambda: fail(Unpicklable("name", threading.Lock())),
    "unprintable": lambda: fail(Unprintable()),
    "reworded": lambda: fail(Reworded("name")),
}
