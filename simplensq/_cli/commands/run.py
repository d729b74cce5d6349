"""Run a command, with no shell, for each message of a channel.

The body is on its standard input. NSQ_MESSAGE_ID, NSQ_TOPIC and NSQ_ATTEMPTS are in its
environment. Exit code 0 finishes the message, 65 rejects it, and any other has it tried again.
"""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from simplensq import DeadLetterTopic, Message, Reject
from simplensq._cli import names, servers, signals
from simplensq._cli.arguments import add_end_options, positive, timeout, word, word_after_dashes
from simplensq._cli.failures import Exit, Failure
from simplensq._runtime import tasks
from simplensq._runtime.checks import LONGEST
from simplensq._wire.frames import MOST_ATTEMPTS
from simplensq._wire.names import check_durable

EXAMPLES = """
  simplensq run jobs work --duration 50 -- ./job.sh
  simplensq run images resize --workers 4 --max-attempts 5 --dead-letter images.dead -- ./resize
"""

_REJECTED = 65  # EX_DATAERR in sysexits.h.
_LEAST_RATE = 0.001
_UNUSABLE = (errno.ENOENT, errno.ENOEXEC, errno.EACCES)  # No later try to start it can do better.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TOPIC CHANNEL [OPTION ...] -- COMMAND [ARGUMENT ...]"
    add = parser.add_argument
    add("topic", type=word, metavar="TOPIC")
    add("channel", type=word, metavar="CHANNEL")
    add("words", type=word_after_dashes, metavar="COMMAND", nargs="+")
    add_end_options(parser)
    add("--workers", type=positive, default=1, metavar="N", help="jobs at once (default: 1)")
    add("--rate", type=_rate, metavar="N", help="start at most this many jobs a second")
    add("--time-limit", type=timeout, metavar="SECONDS", help="kill a job after this long")
    attempts = partial(positive, most=MOST_ATTEMPTS)
    add("--max-attempts", type=attempts, metavar="N", help="give a message up after N failures")
    add("--dead-letter", metavar="TOPIC", help="gets a record of each message that is given up")
    servers.configure(parser)


def run(args: argparse.Namespace) -> None:
    if args.max_attempts and not args.dead_letter:
        raise Failure(Exit.USAGE, "--max-attempts needs --dead-letter, so that nothing is lost")
    if args.dead_letter is not None and check_durable("topic", args.dead_letter) == args.topic:
        raise Failure(Exit.USAGE, "--dead-letter is the topic that is read")
    if (program := shutil.which(args.words[0])) is None:
        raise Failure(Exit.USAGE, f"cannot find {args.words[0]!r}, or it is not executable")
    given, jobs = servers.Servers(args), None
    try:
        with given.client() as nsq:
            names.report_new_channel(given, args.topic, args.channel)
            advice = "use a durable channel"
            subscription = nsq.subscribe(
                args.topic,
                args.channel,
                limit=args.count,
                idle_timeout=args.idle_timeout,
                duration=args.duration,
                rate=args.rate,
                max_attempts=args.max_attempts,
                dead_letter=DeadLetterTopic(args.dead_letter) if args.dead_letter else None,
                before_join=names.guard_backlog(nsq, args.topic, args.channel, advice),
            )
            jobs = _Jobs(program, args.words, args.time_limit, subscription.stop)
            # If this thread waited for a job, it would miss a signal that another thread gets.
            with signals.postponed(subscription.stop, jobs.kill):
                work = partial(subscription.run, jobs.handle, workers=args.workers)
                tasks.call_with_deadline("jobs", work)
    except signals.Interrupted:
        if jobs and jobs.is_killed:
            raise
        return
    if jobs.fault:
        raise jobs.fault
    if jobs.failed:
        raise Failure(Exit.OTHER_FAILURE, f"{jobs.failed} job(s) failed")


class _Jobs:
    """Each job has a session of its own, so Ctrl-C spares it and a kill takes its children too."""

    def __init__(
        self, program: str, words: list[str], time_limit: float | None, stop: Callable[[], object]
    ) -> None:
        self._program = program
        self._words = words
        self._time_limit = time_limit
        self._stop = stop
        self._environment = dict(os.environ)
        self._running: set[subprocess.Popen[bytes]] = set()
        self._counting = threading.Lock()
        self.failed = 0
        self.fault: Failure | None = None
        """Why the command cannot be started."""
        self.is_killed = False

    def handle(self, message: Message) -> None:
        try:
            self._run(message)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _UNUSABLE:
                reason = f"cannot start {self._words[0]!r}: {error.strerror}"
                self.fault = Failure(Exit.USAGE, f"{reason}; if it is a script, check its #! line")
                self._stop()
            elif not self.is_killed:
                with self._counting:
                    self.failed += 1
                raise
            message.requeue(delay=0, backoff=False)  # The message is not at fault.

    def kill(self) -> None:
        self.is_killed = True
        for process in self._running.copy():
            _kill(process)

    def _run(self, message: Message) -> None:
        variables = {
            "NSQ_MESSAGE_ID": message.id,
            "NSQ_TOPIC": message.topic,
            "NSQ_ATTEMPTS": str(message.attempts),
        }
        with _nameless_file() as body:  # Unlike a pipe, it holds up nobody if it is not read.
            body.write(message.body)
            body.seek(0)
            process = subprocess.Popen(
                self._words,
                executable=self._program,
                stdin=body,
                env=self._environment | variables,
                start_new_session=True,
            )
        self._running.add(process)
        try:
            code = process.wait(0 if self.is_killed else self._time_limit)
        except subprocess.TimeoutExpired:
            _kill(process)
            process.wait()
            raise TimeoutError(f"it was killed at --time-limit, {self._time_limit} s") from None
        finally:
            self._running.remove(process)
        if code == _REJECTED:
            raise Reject(f"exit code {code}")
        if code:
            raise ChildProcessError(
                f"exit code {code}" if code > 0 else f"killed by signal {-code}"
            )


def _rate(text: str) -> float:
    if not _LEAST_RATE <= (value := float(text)) <= LONGEST:
        raise argparse.ArgumentTypeError(f"it must be from {_LEAST_RATE} to {LONGEST}, not {text}")
    return value


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            return open(os.memfd_create("body"), "w+b")
    return tempfile.TemporaryFile()


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
