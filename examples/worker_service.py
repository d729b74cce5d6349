"""A whole service: it counts the primes below each job's "limit", on two processes.

NSQLOOKUPD_HTTP_ADDRESSES=127.0.0.1:4161 HOST=127.0.0.1 PORT=8000 python worker_service.py

It needs opentelemetry-exporter-prometheus. Once the handler is fixed, replay the dead letters:
simplensq move jobs.dead replay --to jobs --unwrap
"""

import json
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any
from wsgiref.simple_server import make_server

from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import make_wsgi_app

import simplensq

TIME_LIMIT = float(os.environ.get("TIME_LIMIT", 30))


def handle(message: simplensq.Message) -> None:
    try:
        limit = int(json.loads(message.body)["limit"])
    except (ValueError, TypeError, KeyError) as error:
        raise simplensq.Reject(f"not a job: {error!r}") from error
    primes = sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))
    sys.stdout.write(f"{primes}\n")  # With one write, the lines of two processes cannot mix.


def app(request: dict[str, Any], respond: Any) -> Iterable[bytes]:
    if request["PATH_INFO"] == "/metrics":
        return list(make_wsgi_app()(request, respond))
    stats = jobs.stats
    is_alive = stats.state != "stalled" and stats.busy_for < 2 * TIME_LIMIT + 5
    respond("200 OK" if is_alive else "503 Service Unavailable", [])
    return [stats.state.encode()]


if __name__ == "__main__":
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    with simplensq.Client.from_env(telemetry=True) as nsq:
        dead_letter = simplensq.DeadLetterTopic("jobs.dead")
        jobs = nsq.subscribe("jobs", "primes", max_attempts=2, dead_letter=dead_letter)
        server = make_server(os.environ["HOST"], int(os.environ["PORT"]), app)  # /healthz, /metrics
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with server:
            try:
                jobs.run(handle, processes=2, time_limit=TIME_LIMIT)  # It ends on SIGTERM.
            finally:
                server.shutdown()
