"""Rows from the best responses in a run's traces, each with a `prompt` and a `completion`."""

import glob
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jgrpo.data.accounting import Report
from jgrpo.data.problem import Row
from jgrpo.data.readers.files import open_files
from jgrpo.data.readers.reader import Reader
from jgrpo.system import InputError

_FILES = "traces/run_rollouts_*.jsonl"
_FIELDS = {"step", "prompt", "response", "reward", "finish_reason", "ground_truth"}


def open_traces(workdir: str, options: dict[str, str]) -> Reader:
    folder = Path(workdir).expanduser()
    if not any(folder.glob(_FILES)):
        raise InputError(f"{folder} has no {_FILES}; name the workdir of a GRPO run")
    try:
        per_prompt = int(options.get("per_prompt", 1))
        floor = float(options["min_reward"]) if "min_reward" in options else None
    except ValueError:
        per_prompt = 0
    if per_prompt < 1:
        raise InputError("min_reward must be a number, and per_prompt a whole one from 1")
    traces = open_files(f"{glob.escape(str(folder))}/{_FILES}", {}, "train", ())

    def rows(report: Report) -> Iterator[Row]:
        rewards = (_reward(trace) for trace in traces.rows(Report()))
        least = max(rewards, default=0) if floor is None else floor
        return _best(traces.rows(report), least, per_prompt, report)

    return Reader(traces.identity, rows)


def _reward(trace: Row) -> float:
    if not trace.values.keys() >= _FIELDS:
        raise InputError(f"{trace.origin} is not a trace, as a run writes it")
    reward = trace.values["reward"]
    return reward if isinstance(reward, int | float) else -math.inf


def _flaw(trace: Row, least: float) -> str:
    reward, values = _reward(trace), trace.values
    flaws = {
        "responses without a reward": reward == -math.inf,
        f"responses below min_reward ({least:g})": not reward >= least,
        "responses that were cut off": values["finish_reason"] != "stop",
        "responses that call tools": (values.get("request_info") or {}).get("calls"),
        "empty responses": not str(values["response"]).strip(),
    }
    return next((flaw for flaw, holds in flaws.items() if holds), "")


def _best(traces: Iterable[Row], least: float, per_prompt: int, report: Report) -> Iterator[Row]:
    """Yields each prompt's best distinct responses. Among equal rewards, the later step wins."""

    def drop(reason: str, origin: str) -> None:
        report.read += 1
        report.dropped.add(reason, origin)

    def rank(row: Row) -> tuple[Any, Any]:
        return row.values["reward"], row.values["step"]

    kept: dict[str, list[Row]] = {}
    for trace in traces:
        if flaw := _flaw(trace, least):
            drop(flaw, trace.origin)
            continue
        values = {name: trace.values[name] for name in ("prompt", "ground_truth", "reward", "step")}
        values["completion"] = text = trace.values["response"]
        rows = kept.setdefault(json.dumps(values["prompt"]), [])
        if any(row.values["completion"] == text for row in rows):
            drop("responses that repeat another", trace.origin)
            continue
        rows.append(Row(values, trace.origin))
        rows.sort(key=rank, reverse=True)
        if len(rows) > per_prompt:
            drop(f"responses beyond per_prompt ({per_prompt})", rows.pop().origin)
    for rows in kept.values():
        yield from rows
