"""Runs one target under atheris: ``python -m tests.fuzz.engine TARGET [libFuzzer's options]``."""

import logging
import sys

import atheris

with atheris.instrument_imports(include=["simplensq", "snappy", "http"]):
    from tests.fuzz.targets import TARGETS

logging.disable()
program, name, *options = sys.argv
atheris.Setup([program, *options], atheris.instrument_func(TARGETS[name]))
atheris.Fuzz()
