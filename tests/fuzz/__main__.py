"""Fuzz the client's parsers with atheris, one target at a time."""

import argparse
import re
import resource
import subprocess
import sys
from pathlib import Path

from tests.fuzz import corpus
from tests.fuzz.targets import TARGETS

ROOT = Path(__file__).parents[2]
MEMORY_MIB = 512


def cap_memory():
    """libFuzzer checks the resident size once a second. This stops one huge allocation too."""
    resource.setrlimit(resource.RLIMIT_AS, (4 * MEMORY_MIB << 20,) * 2)


def fuzz(name, seconds, seed):
    """Return whether the target passed."""
    folder = ROOT / "build" / "fuzz" / name
    folder.mkdir(parents=True, exist_ok=True)
    corpus.FOUND.mkdir(exist_ok=True)
    for index, data in enumerate(corpus.seeds(name) + corpus.findings(name)):
        (folder / f"seed-{index}").write_bytes(data)
    options = {
        "seed": seed,
        "max_total_time": seconds,
        "max_len": corpus.MAX_LENGTH,
        "timeout": 10,
        "rss_limit_mb": MEMORY_MIB,
        "artifact_prefix": corpus.FOUND / f"{name}-",
    }
    flags = [f"-{option}={value}" for option, value in options.items()]
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.engine", name, folder, *flags],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        preexec_fn=cap_memory,
    )
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+).*rss: (\d+)", result.stdout)
    if result.returncode or not done:
        print(f"{name:14} FAILED", *result.stdout.splitlines()[-40:], sep="\n    ", flush=True)
        return False
    runs, edges, memory = map(int, done.groups())
    print(f"{name:14} {runs:10,} inputs {edges:5} edges {memory:4} MiB", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="by default, all")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    passed = [fuzz(name, options.seconds, options.seed) for name in options.target or TARGETS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
