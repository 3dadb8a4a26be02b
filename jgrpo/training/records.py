"""`metrics.jsonl` and `traces/`: lines that a resumed run cuts back to its checkpoint."""

import datetime
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jgrpo.rollout.stream import Rollouts

_TRACES_PER_FILE = 10_000


def _append(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Appends strict JSON, in which a number that is not finite becomes null."""

    def strict(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    with path.open("a", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps({k: strict(v) for k, v in row.items()}, default=str) + "\n")


def _cut_after(path: Path, step: int) -> int:
    """Removes the lines of later steps, and one that was left unfinished. Counts the rest."""
    size = count = 0
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size, count = size + len(line), count + 1
    os.truncate(path, size)
    return count


class MetricsLog:
    def __init__(self, workdir: Path, resumed_step: int) -> None:
        """`resumed_step` is -1 for a run that starts afresh."""
        self._path = workdir / "metrics.jsonl"
        if self._path.exists():
            _cut_after(self._path, resumed_step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        _append(self._path, [{"step": step} | dict(sorted(metrics.items()))])


class TraceLog:
    """Every response, with the fields and file names of open-instruct's traces, and its text."""

    def __init__(self, workdir: Path, resumed_step: int, model_name: str) -> None:
        self._folder, self._model_name = workdir / "traces", model_name
        self._written = 0
        for path in sorted(self._folder.glob("run_rollouts_*.jsonl"), reverse=True):
            if count := _cut_after(path, resumed_step):
                self._written = int(path.stem.rpartition("_")[2]) * _TRACES_PER_FILE + count
                break
            path.unlink()

    def write(self, step: int, rollouts: Rollouts) -> None:
        if not self._written:
            self._folder.mkdir(exist_ok=True)
            metadata = {
                "run_name": "run",
                "git_commit": None,
                "model_name": self._model_name,
                "timestamp": datetime.datetime.now(datetime.UTC).isoformat(),
            }
            (self._folder / "run_metadata.jsonl").write_text(json.dumps(metadata) + "\n")
        rows = self._rows(step, rollouts)
        while chunk := list(
            itertools.islice(rows, _TRACES_PER_FILE - self._written % _TRACES_PER_FILE)
        ):
            shard = self._written // _TRACES_PER_FILE
            _append(self._folder / f"run_rollouts_{shard:06d}.jsonl", chunk)
            self._written += len(chunk)

    def _rows(self, step: int, rollouts: Rollouts) -> Iterator[dict[str, Any]]:
        for g, group in enumerate(rollouts.scored):
            for i, response in enumerate(group.responses):
                yield {
                    "step": step,
                    "sample_idx": g * len(group.responses) + i,
                    "prompt_idx": g,
                    "prompt_tokens": group.problem.tokens,
                    "response_tokens": response.tokens,
                    "reward": group.rewards[i],
                    "advantage": rollouts.advantages[g][i],
                    "finish_reason": response.finish_reason,
                    "dataset": group.problem.columns.get("dataset") or group.problem.source,
                    "ground_truth": group.problem.answer,
                    "request_info": None,
                    "logprobs": response.logprobs,
                    "source": group.problem.source,
                    "prompt": group.problem.prompt,
                    "response": response.text,
                }
