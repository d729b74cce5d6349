"""Every way to fail, as an exit code and a line for standard error."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from simplensq import (
    AuthError,
    BacklogError,
    ConnectError,
    NSQError,
    ProtocolError,
    ServerError,
    SpoolError,
    TLSError,
)
from simplensq._cli.signals import Interrupted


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

# The library's advice names its keyword arguments.
OPTION_FOR_ARGUMENT = {
    "pass auth_secret": "set NSQ_AUTH_SECRET or give --secret-file",
    "auth_secret ": "the secret ",
    ", or pass tls=False": "",
    "as nsqd_http": "with --nsqd-http",
    "one nsqd_http address for each nsqd address": "one --nsqd-http for each --nsqd",
    "give nsqlookupd as lookupd": "for nsqlookupd, use --lookupd",
    "spool_limit": "--spool-limit",
    "lookupd_token": "NSQ_LOOKUPD_TOKEN",
    "or address_map": "or --address-map",
    "tls=ssl.create_default_context(cafile=...)": "--tls-ca",
    "to the SSLContext with load_cert_chain()": "with --tls-cert",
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


def explain(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, Interrupted):
        return Failure(128 + error.signal, f"stopped by {error.signal.name}")
    line = str(error)
    for argument, option in OPTION_FOR_ARGUMENT.items():
        line = line.replace(argument, option)
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return Failure(next(codes, Exit.OTHER_FAILURE), line)


def combine(errors: Sequence[NSQError]) -> Failure:
    """Join the errors of several servers. A refusal decides the code, as it will recur."""
    failures = list(map(explain, errors))
    lines = [line for failure in failures for line in failure.lines]
    return Failure(max(failure.code for failure in failures), *lines)
