import re

from tests.cli.program import TERMINATED, read_until

ANY_PORTS = ["--tcp-port=0", "--http-port=0", "--lookupd-tcp-port=0", "--lookupd-http-port=0"]


def test_it_serves_until_it_is_stopped(start, run, topic):
    server = start("serve", *ANY_PORTS)
    banner = read_until(server.stdout, b"Nothing is kept on disk").decode()
    nsqd, _, _, lookupd = re.findall(r"127\.0\.0\.1:\d+", banner)
    run("pub", topic, "hello", "--nsqd", nsqd)
    assert run("sub", topic, "c", "-n1", "--lookupd", lookupd).out == b"hello\n"

    taken = f"--tcp-port={nsqd.partition(':')[2]}"
    assert "cannot listen" in run("serve", *ANY_PORTS, taken, code=1).complaint
    server.terminate()
    assert server.finish(TERMINATED).err == ""
