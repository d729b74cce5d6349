"""Reading the length-prefixed bodies of commands. A length is judged before its bytes are read."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from simplensq.testing.embedded.nsqd.options import Options
from simplensq.testing.embedded.refusal import Refusal

Read = Callable[[int], Awaitable[bytes]]


async def read_body_size(read: Read, verb: str, options: Options) -> int:
    size = _integer(await read(4))
    if size <= 0:
        raise Refusal("E_BAD_BODY", f"{verb} invalid body size {size}")
    if size > options.max_body_size:
        raise Refusal("E_BAD_BODY", f"{verb} body too big {size} > {options.max_body_size}")
    return size


async def read_message(read: Read, verb: str, options: Options, index: int | None = None) -> bytes:
    size = _integer(await read(4))
    if size <= 0:
        which = "message" if index is None else f"message({index})"
        raise Refusal("E_BAD_MESSAGE", f"{verb} invalid {which} body size {size}")
    if size > options.max_msg_size:
        raise Refusal("E_BAD_MESSAGE", f"{verb} message too big {size} > {options.max_msg_size}")
    return await read(size)


async def read_batch(read: Read, options: Options) -> list[bytes]:
    """Read a count and that many messages."""
    count = _integer(await read(4))
    if not 0 < count <= (options.max_body_size - 4) // 5:  # The smallest message takes 5 bytes.
        raise Refusal("E_BAD_BODY", f"MPUB invalid message count {count}")
    return [await read_message(read, "MPUB", options, index) for index in range(count)]


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "big", signed=True)
