"""Contenders that are timed as whole processes, from exec to exit.

Each is a command line in which ``python`` stands for the contender's own interpreter.
"""

from benchmarks.contenders.job import CHANNEL, MAX_IN_FLIGHT, host_and_port

_BARE = """
import socket
sock = socket.create_connection(("{host}", {port}))
sock.sendall(b"  V2PUB {topic}\\n\\0\\0\\0\\5hello")
sock.recv(10)
"""
_SIMPLENSQ = """
import simplensq
with simplensq.Client(OPTIONS) as nsq:
    nsq.publish("{topic}", b"hello")
"""
_ANSQ = """
import asyncio, ansq
async def main():
    connection = await ansq.open_connection("{host}", {port})
    await connection.pub("{topic}", b"hello")
    await connection.close()
asyncio.run(main())
"""
_ASYNCNSQ = """
import asyncio, asyncnsq
async def main():
    writer = await asyncnsq.create_writer("{host}", {port})
    await writer.pub("{topic}", b"hello")
    writer.close()
asyncio.run(main())
"""
_GNSQ = """
import gnsq
producer = gnsq.Producer("{address}")
producer.start()
producer.publish("{topic}", b"hello")
producer.close()
"""
_NSQ_PY = """
from nsq.client import Client
Client(nsqd_tcp_addresses=["{address}"]).pub(b"{topic}", b"hello")
"""
_PYNSQ = """
import nsq
connection = nsq.SyncConn()
connection.connect("{host}", {port})
connection.send(nsq.pub("{topic}", b"hello"))
connection.read_response()
"""

_CLI = "python -m simplensq"


def _publish_once(options: str) -> list[str]:
    return ["python", "-c", _SIMPLENSQ.replace("OPTIONS", options)]


PUBLISH_ONCE = {
    "simplensq": _publish_once('"{address}"'),
    "simplensq:spool": _publish_once('"{address}", spool="{spool}"'),
    "simplensq:lookupd": _publish_once('lookupd="{lookupd}"'),
    "simplensq:pub": f"{_CLI} pub {{topic}} hello --nsqd {{address}}".split(),
    "bare": ["python", "-c", _BARE],
    "ansq": ["python", "-c", _ANSQ],
    "asyncnsq": ["python", "-c", _ASYNCNSQ],
    "gnsq": ["python", "-c", _GNSQ],
    "nsq-py": ["python", "-c", _NSQ_PY],
    "pynsq": ["python", "-c", _PYNSQ],
}
PUBLISH_LINES = {
    "simplensq:pub": f"{_CLI} pub {{topic}} --nsqd {{address}}".split(),
    "to_nsq": ["to_nsq", "--topic={topic}", "--nsqd-tcp-address={address}"],
}
_SERVER = "--nsqd {address} --nsqd-http {http}"
_SUB = f"sub {{topic}} {CHANNEL} -n {{count}} {_SERVER}"
PRINT_LINES = {
    "simplensq:sub": f"{_CLI} {_SUB}".split(),
    "simplensq:sub_into_cat": ["sh", "-c", f'"$0" -m simplensq {_SUB} | cat', "python"],
    "nsq_tail": [
        "nsq_tail",
        "--topic={topic}",
        f"--channel={CHANNEL}",
        "--n={count}",
        "--nsqd-tcp-address={address}",
        f"--max-in-flight={MAX_IN_FLIGHT}",
    ],
}
_MOVE = f"{_CLI} move {{topic}} {CHANNEL} --to {{topic}}.moved -n {{count}} {_SERVER}"
MOVE = {"simplensq:move": _MOVE.split()}
_SUBPROCESSES = """
import subprocess
for _ in range({count}):
    subprocess.run(["true"], input=bytes(200))
"""
_RUN = f"{_CLI} run {{topic}} {CHANNEL} -n {{count}} {_SERVER} -- true"
RUN_COMMANDS = {"simplensq:run": _RUN.split(), "bare": ["python", "-c", _SUBPROCESSES]}


def fill_in(
    command: list[str], python: str, address: str, topic: str, count: int, **others: str
) -> list[str]:
    host, port = host_and_port(address)
    values = {"address": address, "host": host, "port": port, "topic": topic, "count": count}
    return [python if word == "python" else word.format(**values, **others) for word in command]
