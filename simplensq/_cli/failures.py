"""Every way to fail, as an exit code and a line for standard error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum

from simplensq import (
    AuthError,
    BacklogError,
    ConnectError,
    NSQError,
    ProtocolError,
    PublishError,
    ServerError,
    SpoolError,
    TLSError,
)
from simplensq._cli.signals import Interrupted
from simplensq._hints import Hint, Text


class Exit(IntEnum):
    """The exit codes. A signal that cuts work short gives 128 plus its number."""

    OTHER_FAILURE = 1
    USAGE = 2
    UNREACHABLE = 3
    REFUSED = 4
    BAD_INPUT = 5
    WRITE_FAILED = 6
    DECLINED = 7
    PIPE_CLOSED = 141


# The first kind that fits decides. The library raises ValueError for a bad argument.
_CODES = {
    BacklogError: Exit.DECLINED,
    SpoolError: Exit.WRITE_FAILED,
    TLSError: Exit.REFUSED,
    AuthError: Exit.REFUSED,
    ServerError: Exit.REFUSED,
    ConnectError: Exit.UNREACHABLE,
    ProtocolError: Exit.UNREACHABLE,
    ValueError: Exit.USAGE,
}

WORDING = {
    Hint.ADDRESS_MAP: "--address-map",
    Hint.AS_LOOKUPD: "with --lookupd",
    Hint.AS_NSQD_HTTP: "with --nsqd-http",
    Hint.DEAD_LETTER: "--dead-letter",
    Hint.FINISH_EACH: "They have to stay where they are, so no others can be read",
    Hint.IDLE_TIMEOUT: "--idle-timeout",
    Hint.HTTP_FOR_EACH: "one --nsqd-http for each --nsqd",
    Hint.LOOKUPD_TOKEN: "NSQ_LOOKUPD_TOKEN",
    Hint.SPOOL_LIMIT: "--spool-limit",
    Hint.SECRET: "the secret",
    Hint.GIVE_SECRET: "set NSQ_AUTH_SECRET or give --secret-file",
    Hint.GIVE_CA: "--tls-ca",
    Hint.GIVE_CERTIFICATE: "give one with --tls-cert",
    Hint.NO_TLS: "run this command with no TLS option",
}
DESTINATION_WORDING = WORDING | {
    Hint.AS_LOOKUPD: "with --to-lookupd",
    Hint.AS_NSQD_HTTP: "with --to-nsqd-http",
    Hint.HTTP_FOR_EACH: "one --to-nsqd-http for each --to-nsqd",
    Hint.GIVE_SECRET: "give --to-secret-file",
}


class Failure(Exception):
    """Ends the command with ``code``. It has one line, or one for each server that failed."""

    def __init__(self, code: int, *lines: str) -> None:
        super().__init__(*lines)
        self.code = code
        self.lines = lines

    def adding(self, note: str) -> Failure:
        """Return the same failure with a note on how far the work got."""
        return Failure(self.code, *(f"{line} ({note})" for line in self.lines))


def explain(error: BaseException, wording: Mapping[Hint, str] = WORDING) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, Interrupted):
        return Failure(128 + error.signal, f"stopped by {error.signal.name}")
    if isinstance(error, PublishError):  # Each command says in its own terms how far it got.
        error = error.__cause__ or error
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return Failure(next(codes, Exit.OTHER_FAILURE), Text(error).worded(wording))


def combine(errors: Sequence[NSQError]) -> Failure:
    """Join the errors of several servers. A refusal decides the code, as it will recur."""
    failures = list(map(explain, errors))
    lines = [line for failure in failures for line in failure.lines]
    return Failure(max(failure.code for failure in failures), *lines)
