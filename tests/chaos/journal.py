"""What the workers record. It goes straight to files, so it survives SIGKILL."""

import json
import mmap
import time
from collections import defaultdict
from contextlib import contextmanager


def body_of(number):
    """Bodies differ in length, and a few span several TLS records and snappy chunks."""
    return b"%d:" % number * (20_000 if number % 10_007 == 0 else 1 + number % 23)


def number_of(body):
    number = int(body[: body.index(b":")])
    if body != body_of(number):
        raise ValueError(f"message {number} is damaged: {body[:200]!r}")
    return number


class Counts:
    """A count for each message number, in a mapped file that has one writer at a time."""

    def __init__(self, path):
        with open(path, "r+b") as file:
            self._counts = mmap.mmap(file.fileno(), 0)

    def __len__(self):
        return len(self._counts)

    def add(self, number):
        self._counts[number] = min(self._counts[number] + 1, 255)


class Stopwatch:
    """Logs each call that raised, and each that was the slowest of its kind so far."""

    def __init__(self, file):
        self._file = file
        self._worst = defaultdict(float)

    @contextmanager
    def time(self, call):
        began, raised = time.monotonic(), True
        try:
            yield
            raised = False
        finally:
            seconds = time.monotonic() - began
            if raised or seconds > self._worst[call]:
                self._worst[call] = max(self._worst[call], seconds)
                print(json.dumps([call, seconds, raised]), file=self._file, flush=True)


def read_calls(path):
    """Return what a stopwatch logged, as `(call, seconds, raised)`."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
