"""Process 0 writes `metrics.jsonl` and `traces/`. A resume truncates them to its checkpoint."""

import datetime
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jgrpo.data.problem import Problem
from jgrpo.engines.protocol import Response
from jgrpo.rollout.filtering import Verdict
from jgrpo.system import InputError, RunError, hosts, log, os_errors_as
from jgrpo.workdir.history import inherited_steps
from jgrpo.workdir.lines import Watcher

_TRACES_PER_FILE = 10_000


def append_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Appends strict JSON, in which a number that is not finite becomes null."""

    def strict(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    with os_errors_as(RunError, f"cannot write {path}"):
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps({k: strict(v) for k, v in row.items()}, default=str) + "\n")
            file.flush()
            os.fsync(file.fileno())  # The lines must reach the disk before a later checkpoint does.


def _cut_after(path: Path, step: int) -> list[int]:
    """Drops unfinished lines and those after `step`. Returns the step of each line that stays."""
    size, steps = 0, []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.endswith(b"\n") or (line_step := json.loads(line)["step"]) > step:
                    break
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{path}, line {number} is damaged; remove it") from None
            size += len(line)
            steps.append(line_step)
    os.truncate(path, size)
    return steps


def _warn_of_gap(place: Path, missing: Sequence[int]) -> None:
    if missing:
        steps = f"step {missing[0]}"
        if len(missing) > 1:
            steps = f"{len(missing)} steps, from {missing[0]} to {missing[-1]}"
        log.warning("%s has no record of %s, and goes on after that gap", place, steps)


def saved_steps(workdir: Path) -> list[int]:
    """Returns the steps whose metrics show that a save began. Only the last may be incomplete."""
    if not (path := workdir / "metrics.jsonl").exists():
        return []
    with path.open("rb") as file:
        found = (re.match(rb'\{"step": (\d+),.*"time/checkpoint"', line) for line in file)
        return [int(match[1]) for match in found if match]


class MetricsLog:
    def __init__(self, workdir: Path, resumed_step: int) -> None:
        """`resumed_step` is -1 for a run that starts afresh."""
        path = self._path = workdir / "metrics.jsonl"
        self.watchers: list[Watcher] = []
        steps = hosts.from_leader(lambda: _cut_after(path, resumed_step) if path.exists() else [])
        self.last_step = max(steps, default=-1)
        # A missing line for `resumed_step` is no gap, since the checkpoint holds its metrics.
        expected = range(inherited_steps(workdir) + 1, resumed_step)
        _warn_of_gap(path, sorted(set(expected).difference(steps)))

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        line = {"step": step} | dict(sorted(metrics.items()))

        def record() -> None:
            for watch in self.watchers:  # First, as a resume never repeats a step that has a line.
                watch(line)
            append_lines(self._path, [line])

        hosts.from_leader(record)
        self.last_step = step


def request_info(problem: Problem, response: Response) -> dict[str, Any] | None:
    """Describes a response's tool calls for its trace. Returns None if it had no tools."""
    if not (problem.tools or response.replies):
        return None
    calls = response.calls
    return {
        "num_calls": sum(call.failure != "excess" for call in calls),
        "calls": [call._asdict() for call in calls],
        "mask": [int(is_drawn) for is_drawn in response.mask],
    }


class TraceLog:
    """Writes every response to `traces/`, in open-instruct's format with the text added."""

    def __init__(self, workdir: Path, resumed_step: int, model_name: str) -> None:
        self._folder, self._model_name = workdir / "traces", model_name
        self._written, self._last_step = 0, inherited_steps(workdir)
        hosts.from_leader(lambda: self._cut_after(resumed_step))

    def _cut_after(self, step: int) -> None:
        for path in sorted(self._folder.glob("run_rollouts_*.jsonl"), reverse=True):
            if steps := _cut_after(path, step):
                self._written = int(path.stem.rpartition("_")[2]) * _TRACES_PER_FILE + len(steps)
                self._last_step = steps[-1]
                break
            path.unlink()

    def write(self, step: int, verdicts: Sequence[Verdict]) -> None:
        hosts.from_leader(lambda: self._write(step, verdicts))

    def _write(self, step: int, verdicts: Sequence[Verdict]) -> None:
        _warn_of_gap(self._folder, range(self._last_step + 1, step))
        self._last_step = step
        if not self._written:
            metadata = {
                "run_name": "run",
                "git_commit": None,
                "model_name": self._model_name,
                "timestamp": datetime.datetime.now(datetime.UTC).isoformat(),
            }
            (self._folder / "run_metadata.jsonl").unlink(missing_ok=True)
            append_lines(self._folder / "run_metadata.jsonl", [metadata])
        rows = self._rows(step, verdicts)
        while chunk := list(
            itertools.islice(rows, _TRACES_PER_FILE - self._written % _TRACES_PER_FILE)
        ):
            shard = self._written // _TRACES_PER_FILE
            append_lines(self._folder / f"run_rollouts_{shard:06d}.jsonl", chunk)
            self._written += len(chunk)

    def _rows(self, step: int, verdicts: Sequence[Verdict]) -> Iterator[dict[str, Any]]:
        indices = itertools.count()
        for g, (draw, group, advantages, outcome, _) in enumerate(verdicts):
            for i, response in enumerate(group.responses):
                yield {
                    "step": step,
                    "sample_idx": next(indices),
                    "prompt_idx": g,
                    "prompt_tokens": group.problem.tokens,
                    "response_tokens": response.tokens,
                    "reward": group.rewards[i],
                    "advantage": advantages[i],
                    "finish_reason": response.finish_reason,
                    "dataset": group.problem.columns.get("dataset") or group.problem.source,
                    "ground_truth": group.problem.answer,
                    "request_info": request_info(group.problem, response),
                    "logprobs": response.logprobs,
                    "weight_versions": response.versions,
                    "group_id": draw.group_id,
                    "rollout_id": draw.rollout_ids[i],
                    "epoch": draw.epoch,
                    "outcome": outcome,
                    "source": group.problem.source,
                    "prompt": group.problem.prompt,
                    "response": response.text,
                    **group.extra(i),
                }
