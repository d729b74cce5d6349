"""pynsq, with Tornado on uvloop."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import nsq
import uvloop

from benchmarks.contenders.job import CHANNEL, MAX_IN_FLIGHT, Job
from benchmarks.contenders.meter import Meter


def consume(job: Job, meter: Meter, max_in_flight: int = MAX_IN_FLIGHT) -> None:
    async def main() -> None:
        handle = meter.start_consuming()
        nsq.Reader(
            job.topic,
            CHANNEL,
            message_handler=lambda message: handle(message.body) or True,
            nsqd_tcp_addresses=job.addresses,
            max_in_flight=max_in_flight,
            tls_options={"ca_certs": job.ca_file},
            **job.features,
        )
        await asyncio.Event().wait()

    uvloop.run(main())


def one_in_flight(job: Job, meter: Meter) -> None:
    consume(job, meter, max_in_flight=1)


def publish(job: Job, meter: Meter) -> None:
    uvloop.run(_send_each(job, meter, nsq.Writer.pub, job.bodies()))


def publish_lists(job: Job, meter: Meter) -> None:
    uvloop.run(_send_each(job, meter, nsq.Writer.mpub, job.lists()))


async def _send_each(job: Job, meter: Meter, send: Callable, payloads: Iterator[Any]) -> None:
    """Send each payload from the callback that confirms the one before."""
    done = asyncio.Event()

    def send_next(connection: object = None, reply: object = None) -> None:
        if payload := next(payloads, None):
            send(writer, job.topic, payload, send_next)
        else:
            meter.stop()
            done.set()

    meter.start()
    writer = nsq.Writer(job.addresses)
    while not writer.conns:
        await asyncio.sleep(0)
    send_next()
    await done.wait()
