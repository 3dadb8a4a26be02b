"""Curves and histograms of metrics, as images. No text is interpreted as markup."""

import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jgrpo.reporting.seeds import Band
from jgrpo.workdir.lines import Line, number

Runs = Mapping[str, Sequence[Line]]  # Each run's lines of metrics, by the run's name.

CURVES = {
    "reward/mean": "Training reward",
    "eval/accuracy": "Held-out accuracy",
    "eval/loss": "Held-out loss",
    "eval/token_accuracy": "Held-out token accuracy",
    "eval/teacher_kl": "Held-out KL to the teacher",
    "teacher/kl": "KL to the teacher",
    "response/mean_length": "Tokens in a response",
    "response/truncated": "Truncated responses",
    "reward/equal_groups": "Groups of equal rewards",
    "entropy": "Entropy",
    "kl": "KL to the initial model",
    "mismatch/mean_abs": "Sampler mismatch",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "time/step": "Seconds a step",
}
HISTOGRAMS = {"hist/length": "Tokens in a response", "hist/solve_rate": "Solve rate of a group"}

_SHARES = "accuracy", "truncated", "equal_groups"  # Endings of the metrics shown as percentages.
_OF_A_SOURCE = re.compile(r"eval/source/(?!.*/logged/)(.+)/(accuracy|loss|teacher_kl)")
_SIZE = 4.0, 2.6  # Inches, of one plot.


def color(run: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab10"](run % 10))


def title_of(name: str) -> str:
    """The title of a metric's plot, or an empty string for a metric that reports do not draw."""
    if match := _OF_A_SOURCE.fullmatch(name):
        return f"{CURVES[f'eval/{match[2]}']} on {match[1]}"
    return CURVES.get(name, "")


def is_share(name: str) -> bool:
    return name.endswith(_SHARES)


def drawable(runs: Iterable[Sequence[Line]], more: Iterable[str] = ()) -> list[str]:
    """The metrics to draw that have values. Several held-out sources each get their own."""
    lines = [line for run in runs for line in run]
    of_sources = {
        name: match[1] for line in lines for name in line if (match := _OF_A_SOURCE.fullmatch(name))
    }
    names = [*more, *CURVES, *(of_sources if len(set(of_sources.values())) > 1 else ())]
    return [name for name in dict.fromkeys(names) if points(lines, name)]


def _label(plot: Axes, name: str, axis: str = "Step") -> None:
    plot.set_title(title_of(name) or name, parse_math=False)
    plot.set_xlabel(axis)
    plot.xaxis.set_major_locator(MaxNLocator(6, integer=axis == "Step", min_n_ticks=1))
    if is_share(name):
        plot.yaxis.set_major_formatter(PercentFormatter(1))


def _draw(plot: Axes, x: Float[np.ndarray, " N"], y: Float[np.ndarray, " N"], index: int) -> None:
    plot.plot(x, y, color=color(index), marker="." if len(x) <= 50 else "", linewidth=1.3)


def _plots(count: int) -> tuple[Figure, list[Axes]]:
    """Makes a row of plots. It avoids pyplot, whose global state belongs to the user's notebook."""
    figure = Figure((_SIZE[0] * count, _SIZE[1]), layout="constrained")
    plots = list(figure.subplots(1, count, squeeze=False)[0])
    for plot in plots:
        plot.spines[["top", "right"]].set_visible(False)
        plot.grid(alpha=0.25)
    return figure, plots


def _image(figure: Figure, format: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=format, dpi=100)
    return file.getvalue()


def points(lines: Sequence[Line], name: str) -> list[tuple[int, float]]:
    return [(line["step"], x) for line in lines if not math.isnan(x := number(line, name))]


def curves(runs: Runs, names: Sequence[str], format: str) -> bytes:
    """Draws a plot for each metric, side by side, with a line for each run."""
    figure, plots = _plots(len(names))
    for plot, name in zip(plots, names, strict=True):
        for run, lines in enumerate(runs.values()):
            if xy := points(lines, name):
                steps, values = np.array(xy).T
                _draw(plot, steps, values, run)
        _label(plot, name)
    return _image(figure, format)


def bands(name: str, by_step: Sequence[Band | None], by_time: Sequence[Band | None]) -> bytes:
    """Draws each variant's mean and interval, against steps and against time, as SVG."""
    figure, plots = _plots(2)
    plots[1].sharey(plots[0])
    limits = (0.0, 1.0) if is_share(name) else (-math.inf, math.inf)
    for plot, own, axis in zip(plots, (by_step, by_time), ("Step", "Seconds"), strict=True):
        for index, (x, (mean, margin)) in ((i, band) for i, band in enumerate(own) if band):
            _draw(plot, x, mean, index)
            low, high = np.clip([mean - margin, mean + margin], *limits)
            plot.fill_between(x, low, high, color=color(index), alpha=0.12, linewidth=0)
        _label(plot, name, axis)
    return _image(figure, "svg")


def pooled(histograms: Sequence[Line], edges: Float[np.ndarray, "E"]) -> Float[np.ndarray, "E-1"]:
    """Merges histograms into shares between `edges`, taking each step's bins as evenly filled."""
    below = sum(np.interp(edges, h["edges"], np.cumsum([0, *h["counts"]])) for h in histograms)
    return np.diff(below) / sum(sum(h["counts"]) for h in histograms)


def histograms(runs: Runs, name: str, format: str) -> bytes | None:
    """Draws histograms of each run's first and last quarter. Returns None without data."""
    found = [
        [line[name] for line in lines if name in line and any(line[name]["counts"])]
        for lines in runs.values()
    ]
    if not (ends := [edge for steps in found for h in steps for edge in h["edges"]]):
        return None
    edges = np.linspace(min(ends), max(ends), 11)
    figure, (early, late) = _plots(2)
    late.sharey(early)
    for run, steps in enumerate(found):
        quarter = math.ceil(len(steps) / 4)
        for plot, part in [(early, steps[:quarter]), (late, steps[-quarter:])] if steps else ():
            shares = pooled(part, edges)
            plot.stairs(shares, edges, color=color(run), fill=True, alpha=0.15)
            plot.stairs(shares, edges, color=color(run), linewidth=1.3)
    early.set(title="First quarter of the steps", xlabel=HISTOGRAMS[name])
    late.set(title="Last quarter", xlabel=HISTOGRAMS[name])
    early.yaxis.set_major_formatter(PercentFormatter(1))
    return _image(figure, format)
