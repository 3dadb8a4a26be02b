"""Reading a run's JSON Lines files (metrics and traces), even while the run appends to them."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jgrpo.system import InputError, os_errors_as

Line = dict[str, Any]
Watcher = Callable[[Line], None]  # Called with each line of metrics that a run writes.


def read_lines(path: Path) -> Iterator[tuple[int, Line]]:
    """Yields each line with its line number. A last line that is still being written is skipped."""
    with os_errors_as(InputError, f"cannot read {path}"), path.open("rb") as file:
        for place, text in enumerate(file, 1):
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                if not text.strip() or not (text.endswith(b"\n") or b"\r" in text):
                    continue
                line = None
            if not isinstance(line, dict) or type(line.get("step")) is not int:
                raise InputError(f"{path}, line {place} is not as a run writes it")
            yield place, line


def read_metrics(workdir: Path) -> Iterator[Line]:
    """Yields the lines of metrics.jsonl, if it exists, and checks that their steps increase."""
    path, last = workdir / "metrics.jsonl", -1
    for place, line in read_lines(path) if path.exists() else ():
        if line["step"] <= last:
            raise InputError(f"{path}, line {place} has step {line['step']} after step {last}")
        last = line["step"]
        yield line


def line_of(workdir: Path, step: int) -> Line:
    """Returns a step's metrics, or {} if it has no line yet."""
    return next((line for line in read_metrics(workdir) if line["step"] == step), {})


def number(line: Line, name: str) -> float:
    """Returns the metric `name`, or NaN if it is missing or not a finite number."""
    value = line.get(name)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan
