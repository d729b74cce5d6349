"""asyncnsq on uvloop, with a direct handler that bypasses its queue."""

import asyncio

import asyncnsq
import uvloop

from benchmarks.contenders.job import CHANNEL, MAX_IN_FLIGHT, Job, host_and_port
from benchmarks.contenders.meter import Meter


def consume(job: Job, meter: Meter) -> None:
    async def main() -> None:
        handle = meter.start_consuming()
        reader = await asyncnsq.create_reader(job.addresses, MAX_IN_FLIGHT, **job.features)
        reader.set_message_handler(lambda message: handle(message.body), direct=True)
        await reader.subscribe(job.topic, CHANNEL)
        await asyncio.Event().wait()

    uvloop.run(main())


def publish(job: Job, meter: Meter) -> None:
    async def main() -> None:
        topic, bodies = job.topic, job.bodies()
        meter.start()
        writer = await asyncnsq.create_writer(*host_and_port(job.addresses[0]))
        for body in bodies:
            await writer.pub(topic, body)
        meter.stop()
        writer.close()

    uvloop.run(main())


def publish_lists(job: Job, meter: Meter) -> None:
    async def main() -> None:
        lists = job.lists()
        meter.start()
        writer = await asyncnsq.create_writer(*host_and_port(job.addresses[0]))
        for bodies in lists:
            await writer.mpub(job.topic, *bodies)
        meter.stop()
        writer.close()

    uvloop.run(main())
