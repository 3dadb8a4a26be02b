"""Runs a trainer in a subprocess, and records its wall time, peak memory and metrics."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

Until = Callable[[list[dict[str, float]]], bool]  # Whether these lines of metrics are enough.


class Measurement(NamedTuple):
    seconds: float
    peak_gib: float
    # The lines of `metrics.jsonl`. Each gains `time/wall`: seconds from launch until it appeared.
    metrics: list[dict[str, float]]

    @property
    def evaluations(self) -> list[dict[str, float]]:
        return [line for line in self.metrics if "eval/accuracy" in line]

    def steady(self, name: str) -> list[float]:
        """Returns a metric's values after the first step, which compiles and warms up."""
        return [line[name] for line in self.metrics if line["step"] > 1]

    def median(self, name: str) -> float:
        return statistics.median(self.steady(name))


def measure(
    command: Sequence[str | Path], workdir: Path, until: Until | None = None, **environment: str
) -> Measurement:
    """Runs and measures `command --workdir=WORKDIR`, which must write `metrics.jsonl` there.

    The process is killed once `until` holds for its metrics.
    """
    started, path, metrics = time.perf_counter(), workdir / "metrics.jsonl", []
    process = subprocess.Popen([*command, f"--workdir={workdir}"], env=os.environ | environment)
    ended = 0
    while not ended:
        time.sleep(0.1)
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        seconds = time.perf_counter() - started
        whole = path.read_text().split("\n")[:-1] if path.exists() else []
        metrics += [json.loads(line) | {"time/wall": seconds} for line in whole[len(metrics) :]]
        has_enough = until is not None and until(metrics)
        if has_enough and not ended:
            process.kill()
            ended, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not has_enough:
        raise subprocess.CalledProcessError(process.returncode, command)
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return Measurement(seconds, peak, metrics)
