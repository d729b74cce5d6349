"""Do the job given as JSON, then stay alive for the harness to inspect and end."""

import importlib
import json
import logging
import os
import signal
import sys

from benchmarks.contenders.job import Job
from benchmarks.contenders.meter import Meter

LAZY_IMPORTS = {"tls": "ssl", "snappy": "snappy", "deflate": "zlib"}


class ExitOnError(logging.Handler):
    """Ends the process with the reason, where a library would log it and retry for ever."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)
        os._exit(1)


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    signal.alarm(job.time_limit)  # Do not outlive a harness that was killed.
    logging.getLogger().addHandler(ExitOnError(logging.ERROR))
    if job.transport in LAZY_IMPORTS:
        importlib.import_module(LAZY_IMPORTS[job.transport])
    module = importlib.import_module(f"{__package__}.with_{job.library.replace('-', '_')}")
    getattr(module, job.work)(job, Meter(job))
    signal.pause()


if __name__ == "__main__":
    main()
