"""The report on one run, or on several side by side."""

import collections
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jgrpo.config.keys import flatten
from jgrpo.reporting import charts, html, symptoms
from jgrpo.reporting.groups import Group, sample_groups
from jgrpo.system import InputError
from jgrpo.system.terminal import printable
from jgrpo.workdir.folder import recorded_settings
from jgrpo.workdir.lines import Line, number, read_metrics

_IN_A_STEP = {
    "time/sample": "Sampling",
    "time/score": "Scoring",
    "time/update": "Update",
    "time/drain": "Draining vLLM",
    "time/sync": "Sending weights",
}
_AFTER_A_STEP = {"time/eval": "Evaluation", "time/checkpoint": "Checkpoints"}
_NUMBERS = {"step", *symptoms.METRICS, *_IN_A_STEP, *_AFTER_A_STEP}


class Record(NamedTuple):
    """What a report shows of one run."""

    name: str
    settings: dict[str, Any]  # By dotted key.
    lines: list[Line]
    findings: list[symptoms.Finding]
    groups: list[Group]
    total_groups: int

    @property
    def seconds(self) -> dict[str, float]:
        """The total seconds of each phase, without the phases that took no time."""

        def total(name: str) -> float:
            return math.fsum(seconds for _, seconds in charts.points(self.lines, name))

        phases = {label: total(name) for name, label in _IN_A_STEP.items()}
        phases["Rest of the steps"] = total("time/step") - sum(phases.values())
        phases |= {label: total(name) for name, label in _AFTER_A_STEP.items()}
        return {label: seconds for label, seconds in phases.items() if seconds > 0}

    def ends(self, name: str) -> list[float]:
        """Returns a metric's first and last values, or fewer if it has fewer than two."""
        values = [value for _, value in charts.points(self.lines, name)]
        return values[:1] + values[1:][-1:]


def _checked(line: Line, workdir: Path, more: Collection[str]) -> Line:
    """Returns the metrics of a line that the page uses. Raises if one is malformed."""
    wanted = _NUMBERS.union(more).difference(charts.HISTOGRAMS)
    kept = {name: x for name, x in line.items() if name in wanted or charts.title_of(name)}
    wrong = [n for n, value in kept.items() if value is not None and math.isnan(number(kept, n))]
    for name in charts.HISTOGRAMS.keys() & line.keys():
        try:
            edges, counts = (np.array(line[name][part], float) for part in ("edges", "counts"))
            is_valid = edges.shape == (counts.size + 1,) and np.isfinite([*edges, *counts]).all()
            kept[name] = {"edges": edges, "counts": counts}
        except (LookupError, TypeError, ValueError):
            is_valid = False
        wrong += [name] * (not is_valid)
    if wrong:
        raise InputError(
            f"{workdir / 'metrics.jsonl'}: {wrong[0]} of step {line['step']} is not as a run "
            "writes it"
        )
    return kept


def read_records(workdirs: Sequence[Path], groups: int, more: Collection[str] = ()) -> list[Record]:
    """Reads each run, with the metrics that reports show and `more`.

    A run is named after its folder, or after its path if two names clash.
    """
    names = collections.Counter(workdir.resolve().name for workdir in workdirs)
    records = []
    for workdir in workdirs:
        settings, name = flatten(recorded_settings(workdir)), workdir.resolve().name
        if not (lines := [_checked(line, workdir, more) for line in read_metrics(workdir)]):
            raise InputError(f"{workdir} has no metrics yet")
        name = name if names[name] == 1 else str(workdir)
        found = symptoms.findings(lines)
        records.append(Record(name, settings, lines, found, *sample_groups(workdir, groups)))
    return records


def _write(records: Sequence[Record], output: Path) -> None:
    runs = {record.name: record.lines for record in records}
    names = charts.drawable(runs.values())
    drawn = {name: charts.histograms(runs, name, "svg") for name in charts.HISTOGRAMS}
    html.write_page(
        output,
        "page.html",
        records=records,
        curves={name: html.data_url(charts.curves(runs, [name], "svg")) for name in names},
        histograms={name: html.data_url(svg) for name, svg in drawn.items() if svg},
        differences=html.differences([record.settings for record in records]),
        outcomes=sorted({group.outcome for record in records for group in record.groups}),
        window=symptoms.WINDOW,
    )


def write_report(workdirs: Sequence[Path], output: Path | None, groups: int) -> None:
    if groups < 0:
        raise InputError(f"--groups must be at least 0, not {groups}")
    if len({workdir.resolve() for workdir in workdirs}) < len(workdirs):
        raise InputError("a run is given twice")

    records = read_records(workdirs, groups)
    output = output or (workdirs[0] if len(workdirs) == 1 else Path()) / "report.html"
    _write(records, output)
    for record in records:
        for name, text, first, _ in record.findings:
            print(printable(f"warning: {record.name}, at step {first}: {name}: {text}"))
    print(printable(f"the report is in {output}"))
