"""The figures of a run, the machine that they come from, and their JSON file."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.environments import BUILD, PEERS
from simplensq._version import __version__

FULL_RUN = BUILD / "results.json"
PARTIAL_RUN = BUILD / "partial.json"


@dataclass
class Outcome:
    """How one entry did in one case."""

    medians: dict[str, float] = field(default_factory=dict)
    runs: list[dict[str, float]] = field(default_factory=list)
    unable: str = ""


@dataclass
class Results:
    setting: dict[str, str]
    cases: dict[str, dict[str, Outcome]] = field(default_factory=dict)

    def figure(self, case: str, entry: str, name: str) -> float | None:
        return self.cases.get(case, {}).get(entry, Outcome()).medians.get(name)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        cases = {
            case: {entry: Outcome(**outcome) for entry, outcome in outcomes.items()}
            for case, outcomes in saved["cases"].items()
        }
        return cls(saved["setting"], cases)


def describe_setting(python_version: str, rounds: int) -> dict[str, str]:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = f"{model[1]}, {platform.machine()}" if model else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return {
        "Hardware": f"{len(os.sched_getaffinity(0))} cores ({processor}), {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}",
        "Python": python_version,
        "Server": subprocess.check_output(["nsqd", "--version"], text=True).strip(),
        "simplensq": __version__,
        "Peers": ", ".join(pins[0].replace("==", " ") for pins in PEERS.values()),
        "Rounds": str(rounds),
    }
