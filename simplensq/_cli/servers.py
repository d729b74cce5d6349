"""The options that say which servers to use and how, and the client that they describe."""

from __future__ import annotations

import argparse
import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from simplensq import Client
from simplensq._cli import terminal
from simplensq._cli.arguments import timeout
from simplensq._cli.failures import Exit, Failure
from simplensq._runtime import logs
from simplensq._settings import from_environment

if TYPE_CHECKING:
    import ssl

    from simplensq.admin import ClusterAdmin, ClusterStats

_DEFAULTS = """\
Repeat an address option, or put commas between its addresses. With none of the three, the
addresses come from NSQD_TCP_ADDRESSES and NSQLOOKUPD_HTTP_ADDRESSES, or else it is 127.0.0.1:4150.
"""
_ADDRESS_OPTIONS = {
    "--nsqd": "the TCP address of an nsqd, or unix:///path",
    "--lookupd": "the HTTP address or URL of an nsqlookupd",
    "--nsqd-http": "the HTTP address or URL of each --nsqd, in order (default: the next port)",
}
_DESTINATION = """\
Without these, the messages stay in the same cluster. Another cluster gets the same TLS options,
but not the secret or the lookupd token.
"""
_MAX_SECRET = 1 << 20
_QUICK_TIMEOUT = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("servers", _DEFAULTS).add_argument
    for option, meaning in _ADDRESS_OPTIONS.items():
        add(option, action="append", metavar="ADDR", help=meaning)
    add(
        "--address-map",
        action="append",
        type=_pair,
        default=[],
        metavar="FROM=TO",
        help="connect to TO where nsqlookupd advertises the host:port FROM",
    )
    add("--timeout", type=timeout, default=5, metavar="SECONDS", help="for one step (default: 5)")
    add("--tls", action="store_true", help="insist on TLS, as the next three options do too")
    add("--tls-ca", metavar="FILE", help="trust this CA instead of the system's")
    add("--tls-cert", metavar="FILE", help="a client certificate")
    add("--tls-key", metavar="FILE", help="its key, if that is in a file of its own")
    add("--compression", choices=["snappy", "deflate"], help="compress the connections to nsqd")
    add("--secret-file", metavar="FILE", help="holds the auth secret (default: NSQ_AUTH_SECRET)")
    add("-v", "--verbose", action="store_true", help="report connections made and lost")


def configure_destination(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("another cluster", _DESTINATION).add_argument
    for option in _ADDRESS_OPTIONS:
        add(f"--to{option[1:]}", action="append", metavar="ADDR", help=f"like {option}")
    add("--to-secret-file", metavar="FILE", help="like --secret-file")


class Servers:
    """The shared options as arguments of ``Client``, with the files that they name read once."""

    def __init__(self, args: argparse.Namespace) -> None:
        secret = _read_secret("--secret-file", args.secret_file)
        given = {"nsqd": args.nsqd, "lookupd": args.lookupd, "auth_secret": secret}
        # The addresses in the environment do not go with --nsqd-http.
        given |= from_environment(given, has_nsqd=bool(args.nsqd_http))
        self._options: dict[str, Any] = given | {
            "nsqd_http": args.nsqd_http,
            "address_map": dict(args.address_map),
            "timeout": args.timeout,
            "tls": _tls_context(args),
            "lookupd_tls": _lookupd_tls_context(args, given["lookupd"]),
            "compression": args.compression,
        }
        if args.verbose:
            terminal.show_log("INFO")
        else:
            logs.on_load.append(partial(terminal.show_log, "WARNING"))

    @property
    def has_lookupd(self) -> bool:
        return bool(self._options["lookupd"])

    def destination(self, args: argparse.Namespace) -> Servers:
        """Return the cluster that the options of ``configure_destination`` describe."""
        if not (args.to_nsqd or args.to_lookupd):
            if args.to_nsqd_http or args.to_secret_file:
                raise Failure(Exit.USAGE, "another cluster needs --to-nsqd or --to-lookupd")
            return self
        other = copy.copy(self)
        other._options = self._options | {
            "nsqd": args.to_nsqd,
            "lookupd": args.to_lookupd,
            "nsqd_http": args.to_nsqd_http,
            "lookupd_tls": _lookupd_tls_context(args, args.to_lookupd),
            "lookupd_token": None,
            "auth_secret": _read_secret("--to-secret-file", args.to_secret_file),
        }
        return other

    def client(self, **others: Any) -> Client:
        options = self._options | others
        if options["nsqd_http"] and not (options["nsqd"] or options["lookupd"]):
            raise Failure(Exit.USAGE, "messages do not travel over --nsqd-http; give --nsqd too")
        return Client(**options)

    def admin(self, **others: Any) -> ClusterAdmin:
        from simplensq.admin import ClusterAdmin

        options = self._options | others
        del options["auth_secret"], options["compression"]  # These apply only to TCP.
        return ClusterAdmin(**options)

    def quick_stats(self, topic: str) -> ClusterStats:
        """Ask for an optional check. A firewall at the HTTP port must not hold up the work."""
        return self.admin(timeout=min(self._options["timeout"], _QUICK_TIMEOUT)).stats(topic)


def _pair(text: str) -> tuple[str, str]:
    advertised, equals, reachable = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("it must look like 'nsqd:4150=127.0.0.1:14150'")
    return advertised, reachable


def _read_secret(option: str, path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_SECRET)
    except OSError as error:  # The path is left out, as it may be the secret, given by mistake.
        raise Failure(Exit.USAGE, f"cannot read {option}: {error.strerror}") from None
    if secret := content.removeprefix("\ufeff".encode()).rstrip(b"\r\n"):
        return secret
    raise Failure(Exit.USAGE, f"{option} is empty")


def _lookupd_tls_context(args: argparse.Namespace, lookupd: object) -> ssl.SSLContext | None:
    context = _tls_context(args) if "https://" in str(lookupd).lower() else None
    if context:  # A proxy with a public certificate may stand in front of a private CA's cluster.
        context.load_default_certs()
    return context


def _tls_context(args: argparse.Namespace) -> ssl.SSLContext | None:
    if not args.tls and (args.tls_ca, args.tls_cert, args.tls_key) == (None, None, None):
        return None
    if args.tls_key and not args.tls_cert:
        raise Failure(Exit.USAGE, "--tls-key needs --tls-cert")
    import ssl

    def refuse_passphrase() -> str:  # OpenSSL would prompt for it.
        raise Failure(Exit.USAGE, "the TLS key is encrypted; give one that is not")

    loading = "--tls-ca"
    try:
        context = ssl.create_default_context(cafile=args.tls_ca)
        loading = "--tls-cert with its key"
        if args.tls_cert:
            context.load_cert_chain(args.tls_cert, args.tls_key, refuse_passphrase)
    except OSError as error:
        raise Failure(Exit.USAGE, f"cannot load {loading} as PEM: {error.strerror}") from None
    return context
