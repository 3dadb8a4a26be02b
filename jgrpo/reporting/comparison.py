"""The report on a comparison: each variant's mean and interval over its seeds."""

import math
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from jgrpo.reporting import charts, html, seeds
from jgrpo.reporting.page import Record, read_records
from jgrpo.reporting.seeds import Estimate
from jgrpo.system import InputError
from jgrpo.system.terminal import printable
from jgrpo.workdir.comparison import Ledger
from jgrpo.workdir.folder import read_history

# The table shows the first of these that the runs have, unless the user names a metric.
_MAIN_METRICS = "eval/accuracy", "eval/teacher_kl", "eval/loss", "reward/mean", "loss"
_DATA_KEYS = "data.", "model.name", "model.revision", "sft.", "jeton.", "tools."

Variants = dict[str, dict[int, Record]]  # Each variant's finished runs, by seed.


def write_comparison(folder: Path, output: Path | None) -> str:
    """Writes the page about the finished runs, and returns a summary for the terminal."""
    ledger = Ledger.read(folder)
    variants: Variants = {}
    for name in ledger.variants:
        if workdirs := ledger.finished(name):
            records = read_records(list(workdirs.values()), 0, [ledger.metric])
            variants[name] = dict(zip(workdirs, records, strict=True))
    if not variants:
        raise InputError(f"no run in {folder} has finished; name a run's own folder to see it")
    records = [record for runs in variants.values() for record in runs.values()]
    names = charts.drawable([record.lines for record in records], [ledger.metric])
    metric = next(name for name in (ledger.metric, *_MAIN_METRICS) if name in names)
    notes = [f"no run has the metric {ledger.metric}"] * (ledger.metric not in ("", metric))
    if missing := len(ledger.variants) * len(ledger.seeds) - len(records):
        notes.append(f"{missing} of the runs have not finished, and are left out")
    notes += _edited_data(folder, records)

    rows = _table(variants, metric)
    firsts = [next(iter(runs.values())).settings | {"seed": None} for runs in variants.values()]
    html.write_page(
        output := output or folder / "report.html",
        "comparison.html",
        variants=variants,
        rows=rows,
        notes=notes,
        curves={name: _curves(variants, name) for name in dict.fromkeys([metric, *names])},
        differences=html.differences(firsts),
    )
    table = tabulate(rows, "firstrow", colalign=["left"], stralign="right", disable_numparse=True)
    warnings = "".join(f"warning: {note}\n" for note in notes)
    return printable(f"{table}\n\n{warnings}the report is in {output}")


def _edited_data(folder: Path, records: Sequence[Record]) -> list[str]:
    """Names runs that read different rows, although their settings name the same."""
    firsts: dict[str, tuple[str, str]] = {}
    for record in records:
        settings = [x for key, x in record.settings.items() if key.startswith(_DATA_KEYS)]
        digest = read_history(folder / record.name).get("data_sha256", "")
        name, expected = firsts.setdefault(repr(settings), (record.name, digest))
        if digest != expected:
            return [f"{name} and {record.name} read different rows, so the data has been edited"]
    return []


def _curves(variants: Variants, name: str) -> str:
    runs = [[record.lines for record in records.values()] for records in variants.values()]
    by_step = [seeds.against_steps(lines, name) for lines in runs]
    by_time = [seeds.against_time(lines, name) for lines in runs]
    return html.data_url(charts.bands(name, by_step, by_time))


def _table(variants: Variants, metric: str) -> list[list[str]]:
    """Returns the headings and a row for each variant. Differences are paired by seed."""
    form = ".1%" if charts.is_share(metric) else ".3g"
    lasts = {
        name: {seed: ends[-1] for seed, record in runs.items() if (ends := record.ends(metric))}
        for name, runs in variants.items()
    }
    first, baseline = next(iter(lasts.items()))
    rows = [["variant", "seeds", f"last {metric}", f"less {first}", "beyond noise", "seconds"]]
    for name, runs in variants.items():
        gaps = [x - baseline[seed] for seed, x in lasts[name].items() if seed in baseline]
        gaps = [] if name == first else gaps
        verdict = ""
        if len(gaps) > 1:
            mean, margin = Estimate.of(gaps)
            verdict = "yes" if abs(mean) > margin else "no"
        seconds = [seeds.training_seconds(record.lines)[-1] for record in runs.values()]
        values = _shown(list(lasts[name].values()), form), _shown(gaps, form, "+")
        rows.append([name, str(len(runs)), *values, verdict, _shown(seconds, ",.1f")])
    return rows


def _shown(values: Sequence[float], form: str, sign: str = "") -> str:
    if not values:
        return ""
    mean, margin = map(float, Estimate.of(values))
    return f"{mean:{sign}{form}}" + ("" if math.isnan(margin) else f" +/- {margin:{form}}")
