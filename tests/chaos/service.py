"""A worker on processes, on threads or on the bus, whose jobs misbehave as their bodies say.

It has no SIGTERM handler of its own. On processes it inherits orphans, as PID 1 does.
"""

import asyncio
import ctypes
import json
import logging
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import simplensq
from tests.chaos.bugs import BUGS

KINDS = ["processes", "threads", "bus"]
CHANNEL = "jobs"
PROCESSES = 3
TIME_LIMIT = 2
_SET_CHILD_SUBREAPER = 36

ARGUMENTS = json.loads(sys.argv[1]) if __name__ in ("__main__", "__mp_main__") else {}


def record(*fields):
    """Each record is one write, so those of several processes do not mix."""
    os.write(1, json.dumps(fields).encode() + b"\n")


def fail(error):
    """The data would add up if failed jobs kept their locals. Unlike bytes, no heap caches it."""
    data = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE)
    for _ in range(len(data) // mmap.PAGESIZE):
        data.write(bytes(mmap.PAGESIZE))
    raise error(len(data))


def fork(in_child):
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It may print a traceback.
        in_child()


def terminate_a_child():
    if not (pid := os.fork()):
        time.sleep(60)
    os.kill(pid, signal.SIGTERM)
    os.waitpid(pid, 0)


def leave_subprocesses():
    subprocess.run("sleep 600 & true &", shell=True, check=True)


# For each action: what the handler does, and the error that its message must get.
ANYWHERE = {
    "work": (lambda: time.sleep(0.02), None),
    "raise": (lambda: fail(ValueError), "ValueError"),
    "reject": (lambda: fail(simplensq.Reject), "Reject"),
    "cancel": (lambda: fail(asyncio.CancelledError), "CancelledError"),
    "fork and raise": (lambda: fork(lambda: fail(OSError)), None),
    "fork and exit": (lambda: fork(sys.exit), None),
    "fork and return": (lambda: fork(lambda: None), None),
    "fork and terminate": (terminate_a_child, None),
}
ACTIONS = ANYWHERE | {
    "hang": (lambda: time.sleep(600), "TimeoutError"),
    "exit": (sys.exit, "ChildProcessError"),
    "crash": (lambda: os.kill(os.getpid(), signal.SIGKILL), "ChildProcessError"),
    "leave subprocesses": (leave_subprocesses, None),
    "leave them and crash": (lambda: (leave_subprocesses(), os._exit(1)), "ChildProcessError"),
}


def work(job, subject=None):
    (number, action), pid, began = job, os.getpid(), time.monotonic()
    record("began", number)
    ACTIONS[action][0]()
    if os.getpid() == pid:
        record("ended", number, began, time.monotonic())


def handle(message):
    work(json.loads(message.body))


def dead_letter(message):
    record("dead", json.loads(message.body)[0], type(message.error).__name__)


def watch(jobs):
    while True:
        began, state = time.monotonic(), jobs.stats.state
        record("state", state, began, time.monotonic())
        time.sleep(0.02)


def set_up(folder):
    """Do as the file `start` says, like an import that needs a database."""
    fault = None
    with suppress(FileNotFoundError):
        fault = (folder / "start").read_text()
    record("starting", os.getpid(), fault)
    if fault == "fail":
        raise ConnectionRefusedError
    if fault == "hang":
        time.sleep(600)


def main(kind, nsqd, bugs, **_):
    logging.basicConfig(level=logging.CRITICAL)  # Anything on stderr fails the run.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # The handlers do fork.
    for name in bugs or ():
        BUGS[name]()
    nsq = simplensq.Client(nsqd)
    options = {"max_attempts": 1, "dead_letter": dead_letter, "backoff": None}
    if kind == "bus":
        bus = simplensq.Bus(nsq, group=CHANNEL)
        bus.process(kind, work, **options)
        bus.run()
    elif kind == "threads":
        nsq.subscribe(kind, CHANNEL, **options).run(handle, workers=4)
    else:
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        jobs = nsq.subscribe(kind, CHANNEL, **options)
        threading.Thread(target=watch, args=[jobs], daemon=True).start()
        jobs.run(handle, processes=PROCESSES, time_limit=TIME_LIMIT)


if __name__ == "__mp_main__":
    set_up(Path(ARGUMENTS["counts"]).parent)
if __name__ == "__main__":
    main(**ARGUMENTS)
