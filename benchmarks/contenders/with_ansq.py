"""ansq on uvloop, through its connections: its Reader is fixed at RDY 1."""

import asyncio

import ansq
import uvloop

from benchmarks.contenders.job import CHANNEL, MAX_IN_FLIGHT, Job, host_and_port
from benchmarks.contenders.meter import Meter


def consume(job: Job, meter: Meter) -> None:
    async def main() -> None:
        features = job.features
        features.pop("output_buffer_size", None)  # ansq has no such setting.
        queue: asyncio.Queue = asyncio.Queue()
        options = ansq.ConnectionOptions(
            message_queue=queue, features=ansq.ConnectionFeatures(**features)
        )
        handle = meter.start_consuming()
        connections = [
            await ansq.open_connection(*host_and_port(address), connection_options=options)
            for address in job.addresses
        ]
        for connection in connections:
            await connection.subscribe(job.topic, CHANNEL, MAX_IN_FLIGHT // len(connections))
        while True:
            message = await queue.get()
            handle(message.body)
            await message.fin()

    uvloop.run(main())


def publish(job: Job, meter: Meter) -> None:
    async def main() -> None:
        topic, bodies = job.topic, job.bodies()
        meter.start()
        connection = await ansq.open_connection(*host_and_port(job.addresses[0]))
        for body in bodies:
            await connection.pub(topic, body)
        meter.stop()
        await connection.close()

    uvloop.run(main())


def publish_lists(job: Job, meter: Meter) -> None:
    async def main() -> None:
        lists = job.lists()
        meter.start()
        connection = await ansq.open_connection(*host_and_port(job.addresses[0]))
        for bodies in lists:
            await connection.mpub(job.topic, *bodies)
        meter.stop()
        await connection.close()

    uvloop.run(main())
