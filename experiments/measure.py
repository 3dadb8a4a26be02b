"""Running a trainer in a process of its own, and reading what it took."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Measurement(NamedTuple):
    seconds: float
    peak_gib: float
    metrics: list[dict[str, float]]


def measure(command: Sequence[str | Path], workdir: Path, **environment: str) -> Measurement:
    """Runs `command --workdir=WORKDIR`, which must write `metrics.jsonl` there."""
    started = time.perf_counter()
    process = subprocess.Popen([*command, f"--workdir={workdir}"], env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    seconds = time.perf_counter() - started
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    lines = (workdir / "metrics.jsonl").read_text().splitlines()
    return Measurement(seconds, peak, [json.loads(line) for line in lines])
