"""Code shared by the scripts that drive other trainers. It needs only the standard library."""

import argparse
import collections
import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    rows: list[dict[str, Any]]  # Each has a `prompt` and an `answer`.
    steps: int
    prompts: int  # Prompts per step.
    new_tokens: int
    dtype: str  # The dtype of matmuls. Weights are float32.
    rewards: dict[str, float]  # The weight of each `module:function` of this folder.
    microbatch: int = 8  # Responses in one of TRL's backward passes.
    learning_rate: float = 1e-6
    schedule: str = "constant"
    seed: int = 0
    held_out: list[dict[str, Any]] | None = None
    eval_every: int = 0


class StepLog:
    """Writes a line for each step, in the format of jgrpo's `metrics.jsonl`."""

    def __init__(self, workdir: Path) -> None:
        workdir.mkdir(parents=True, exist_ok=True)
        self.workdir = workdir
        self.line: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.line[name] += time.perf_counter() - started

    def write(self, step: int) -> None:
        with (self.workdir / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step} | self.line) + "\n")
        self.line.clear()


def read_arguments() -> tuple[Job, StepLog]:
    parser = argparse.ArgumentParser()
    parser.add_argument("--job", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    arguments = parser.parse_args()
    return Job(**json.loads(arguments.job.read_text())), StepLog(arguments.workdir)
