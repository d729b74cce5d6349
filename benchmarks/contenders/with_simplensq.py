"""simplensq, with default options."""

import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice

import simplensq
from benchmarks.contenders.job import CHANNEL, DELAY, LIST_LENGTH, Job
from benchmarks.contenders.meter import Meter

_LAZY_IMPORTS = simplensq.Subscription, simplensq.Bus, simplensq.Spool


def _client(job: Job) -> simplensq.Client:
    if job.transport == "plain":
        return simplensq.Client(job.addresses, telemetry="telemetry" in job.work)
    if job.transport == "tls":
        import ssl

        return simplensq.Client(job.addresses, tls=ssl.create_default_context(cafile=job.ca_file))
    return simplensq.Client(job.addresses, compression=job.transport)


def consume(job: Job, meter: Meter, **options: object) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq:
        for message_id, body in nsq.subscribe(job.topic, CHANNEL, **options):
            handle(body)
            nsq.finish(message_id)


dedupe = partial(consume, dedupe=True)
one_in_flight = partial(consume, max_in_flight=1)
at_rate = partial(consume, rate=20_000)


def requeue(job: Job, meter: Meter) -> None:
    """Requeue every message that is timed, and then finish them all."""
    handle = meter.start_consuming()
    with _client(job) as nsq, nsq.subscribe(job.topic, CHANNEL) as messages:
        for message_id, body in islice(messages, job.count):
            handle(body)
            nsq.requeue(message_id, delay=0, backoff=False)
        for message in messages:
            message.finish()


def telemetry(job: Job, meter: Meter) -> None:
    """The plain loop, with the SDK collecting its metrics every second."""
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider, export

    with open(os.devnull, "w") as nowhere:
        reader = export.PeriodicExportingMetricReader(
            export.ConsoleMetricExporter(out=nowhere), 1000
        )
        metrics.set_meter_provider(MeterProvider([reader]))
        _client(job).close()  # This imports the telemetry before the clock starts.
        consume(job, meter)


def batches(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq:
        for batch in nsq.subscribe(job.topic, CHANNEL).batches(LIST_LENGTH):
            with batch:
                for message in batch:
                    handle(message.body)


def run(job: Job, meter: Meter, workers: int = 1) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq:
        nsq.subscribe(job.topic, CHANNEL).run(lambda message: handle(message.body), workers=workers)


def run4(job: Job, meter: Meter) -> None:
    run(job, meter, workers=4)


def run_with_telemetry(job: Job, meter: Meter) -> None:
    """No SDK is set up."""
    _client(job).close()
    run(job, meter)


def _compute(seconds: float, message: object) -> None:
    if seconds:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass


def _time_finishes(messages: simplensq.Subscription, job: Job, meter: Meter) -> None:
    """Time the work from its first finish, which leaves out the start of the processes."""

    def watch() -> None:
        while not (first := messages.stats.finished):
            time.sleep(0.002)
        meter.start()
        while (last := messages.stats.finished) < job.count:
            time.sleep(0.01)
        meter.stop(last - first)

    threading.Thread(target=watch, daemon=True).start()


def processes(job: Job, meter: Meter, count: int | None = 2) -> None:
    with _client(job) as nsq, nsq.subscribe(job.topic, CHANNEL) as messages:
        _time_finishes(messages, job, meter)
        messages.run(partial(_compute, job.pause), processes=count)


def one_worker(job: Job, meter: Meter) -> None:
    processes(job, meter, count=None)


def executor(job: Job, meter: Meter) -> None:
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(2) as pool, _client(job) as nsq:
        pool.submit(int).result()
        _time_finishes(messages := nsq.subscribe(job.topic, CHANNEL), job, meter)
        for message in messages:
            future = pool.submit(_compute, job.pause, message.body)
            future.add_done_callback(lambda _, message=message: message.finish())


def publish(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    meter.start()
    with _client(job) as nsq:
        for body in bodies:
            nsq.publish(topic, body)
        meter.stop()


def pipeline(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    meter.start()
    with _client(job) as nsq:
        with nsq.pipeline() as pipe:
            for body in bodies:
                pipe.publish(topic, body)
        meter.stop()


def publish_lists(job: Job, meter: Meter) -> None:
    lists = job.lists()
    meter.start()
    with _client(job) as nsq:
        for bodies in lists:
            nsq.publish_many(job.topic, bodies)
        meter.stop()


def delayed_lists(job: Job, meter: Meter) -> None:
    lists = job.lists()
    meter.start()
    with _client(job) as nsq:
        for bodies in lists:
            nsq.publish_many(job.topic, bodies, delay=DELAY)
        meter.stop()


def delayed_pipeline(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    meter.start()
    with _client(job) as nsq:
        with nsq.pipeline() as pipe:
            for number, body in enumerate(bodies):
                pipe.publish(topic, body, delay=DELAY + number % LIST_LENGTH)
        meter.stop()


def one_list(job: Job, meter: Meter) -> None:
    bodies = list(job.bodies())
    meter.start()
    with _client(job) as nsq:
        nsq.publish_many(job.topic, bodies)
        meter.stop()


def generator(job: Job, meter: Meter) -> None:
    bodies = job.bodies()
    meter.start()
    with _client(job) as nsq:
        nsq.publish_many(job.topic, (body for body in bodies))
        meter.stop()


@contextmanager
def _spool_path() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield os.path.join(folder, "spool.db")


@contextmanager
def _in_an_outage(spool: str) -> Iterator[simplensq.Client]:
    """Yield a client whose only node refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with simplensq.Client(address, spool=spool, timeout=0.01) as nsq:
            yield nsq


def with_spool(job: Job, meter: Meter) -> None:
    topic, bodies = job.topic, job.bodies()
    with _spool_path() as spool:
        meter.start()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            for body in bodies:
                nsq.publish(topic, body)
        meter.pause()
    meter.report()


def into_spool(job: Job, meter: Meter) -> None:
    lists = job.lists()
    with _spool_path() as spool:
        with _in_an_outage(spool) as nsq:
            meter.start()
            for bodies in lists:
                nsq.publish_many(job.topic, bodies)
            meter.pause()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            nsq.spool.flush()
    meter.report()


def one_into_spool(job: Job, meter: Meter) -> None:
    with _spool_path() as spool:
        with _in_an_outage(spool) as nsq:
            meter.start()
            for body in job.bodies():
                nsq.publish(job.topic, body)
            meter.pause()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            nsq.spool.flush()
    meter.report()


def flush_spool(job: Job, meter: Meter) -> None:
    with _spool_path() as spool:
        with _in_an_outage(spool) as nsq:
            nsq.publish_many(job.topic, job.bodies())
        meter.start()
        with simplensq.Client(job.addresses, spool=spool) as nsq:
            nsq.spool.flush()
        meter.pause()
    meter.report()


def request(job: Job, meter: Meter) -> None:
    values = (body.decode() for body in job.bodies())
    with _client(job) as nsq:
        bus = simplensq.Bus(nsq)
        meter.start()
        for value in values:
            if bus.request(job.topic, value) != value:
                raise ValueError("a request got another's reply")
        meter.stop()
        bus.close()


def listen(job: Job, meter: Meter) -> None:
    with _client(job) as nsq:
        bus = simplensq.Bus(nsq)
        bus.listen(job.topic, lambda value: value)
        bus.run()


def bus(job: Job, meter: Meter) -> None:
    handle = meter.start_consuming()
    with _client(job) as nsq, simplensq.Bus(nsq, group=CHANNEL) as bus:
        for subject in job.topic_names:
            bus.process(subject, lambda value, subject: handle(value))
        bus.run()
