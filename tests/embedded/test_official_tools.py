"""NSQ's own tools, which use its Go client, against the embedded servers."""

import subprocess

import pytest

from tests.embedded.harness import eventually, needs
from tests.embedded.peer import get

LINES = [f"line {number}" for number in range(50)]


def run(*command, **options):
    return subprocess.run(
        command, check=True, capture_output=True, text=True, timeout=20, **options
    ).stdout


@needs("to_nsq", "nsq_tail")
@pytest.mark.parametrize("setting", ["tls_v1,false", "snappy,true", "deflate,true", "tls_v1,true"])
def test_to_nsq_publishes_and_nsq_tail_finds_it_through_lookupd(harness, setting):
    lookupd = harness.lookupd()
    nsqd = harness.nsqd(*harness.tls_flags(), lookupd=lookupd)
    settings = [setting, f"tls_root_ca_file,{harness.folder / 'ca.pem'}"]
    run(
        *("to_nsq", "--topic=t", f"--nsqd-tcp-address={nsqd.tcp_address}"),
        *(f"--producer-opt={each}" for each in settings),
        input="".join(f"{line}\n" for line in LINES),
    )
    eventually(lambda: get(lookupd, "/lookup?topic=t")["producers"])
    output = run(
        *("nsq_tail", "--topic=t", f"--lookupd-http-address={lookupd.http_address}"),
        *(f"-n={len(LINES)}", *(f"--consumer-opt={each}" for each in settings)),
    )
    assert output.splitlines() == LINES
