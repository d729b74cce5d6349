"""Message bodies: JSON-like text that compresses about as well as real events do."""

import random
from collections.abc import Sequence

POOL_BYTES = 256 * 1024  # More than a compressor can look back over.
STAMP_SIZE = 20

_KINDS = ["order.created", "order.paid", "order.shipped", "cart.updated", "user.login"]
_CITIES = ["Lagos", "Lima", "Lisbon", "Mumbai", "Osaka", "Oslo", "Perth", "Toronto"]


def make_bodies(sizes: Sequence[int]) -> list[bytes]:
    """Return distinct one-line bodies with this mix of sizes, the same ones on every call."""
    rng = random.Random(0)
    lengths = list(sizes) * (POOL_BYTES // sum(sizes) + 1)
    rng.shuffle(lengths)
    return [_body(rng, length) for length in lengths]


def as_json(body: bytes) -> bytes:
    """Return a JSON string of the same length."""
    return b'"%b"' % body[2:].replace(b'"', b"'")


def stamp(body: bytes, nanoseconds: int) -> bytes:
    """Overwrite the start of a body with the time of sending."""
    return b"%0*d%b" % (STAMP_SIZE, nanoseconds, body[STAMP_SIZE:])


def _body(rng: random.Random, length: int) -> bytes:
    text = bytearray()
    while len(text) < length:
        text += (
            f'{{"id":"{rng.getrandbits(64):016x}","kind":"{rng.choice(_KINDS)}",'
            f'"user":{rng.randrange(10**6)},"city":"{rng.choice(_CITIES)}",'
            f'"total":{rng.uniform(1, 900):.2f},"at":{rng.randrange(17 * 10**8, 18 * 10**8)}}},'
        ).encode()
    return bytes(text[:length])
