"""A metric's mean over the seeds of a variant, with a confidence interval."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from jgrpo.workdir.lines import Line, number

_MAX_TIMES = 200  # Points of a curve against time.


class Estimate(NamedTuple):
    mean: Float[np.ndarray, "..."]
    margin: Float[np.ndarray, "..."]  # Half of Student's 95% interval. NaN for a single seed.

    @classmethod
    def of(cls, values: Sequence) -> "Estimate":
        """`values` has a number, or a row of numbers, for each seed."""
        array, count = np.array(values, float), len(values)
        if count == 1:
            return cls(array[0], array[0] * math.nan)
        error = array.std(axis=0, ddof=1) / math.sqrt(count)
        return cls(array.mean(axis=0), scipy.special.stdtrit(count - 1, 0.975) * error)


class Band(NamedTuple):
    """A curve with its interval. It ends with the shortest run, so every point has all seeds."""

    x: Float[np.ndarray, " points"]
    y: Estimate


def training_seconds(lines: Sequence[Line]) -> Float[np.ndarray, " lines"]:
    """The time spent in steps up to each line, without start-up, evaluations and checkpoints."""
    return np.nancumsum([number(line, "time/step") for line in lines])


def against_steps(runs: Sequence[Sequence[Line]], name: str) -> Band | None:
    curves = [_curve(lines, name, np.array([line["step"] for line in lines])) for lines in runs]
    return _band(curves, functools.reduce(np.intersect1d, (x for x, _ in curves)))


def against_time(runs: Sequence[Sequence[Line]], name: str) -> Band | None:
    """Runs log at different times, so each is interpolated linearly between its own."""
    curves = [_curve(lines, name, training_seconds(lines)) for lines in runs]
    if not all(len(x) for x, _ in curves):
        return None
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    return _band(curves, np.unique(np.linspace(start, end, _MAX_TIMES * (start <= end))))


def _curve(lines: Sequence[Line], name: str, x: Float[np.ndarray, " lines"]) -> tuple:
    y = np.array([number(line, name) for line in lines])
    return x[~np.isnan(y)], y[~np.isnan(y)]


def _band(curves: Sequence[tuple], x: Float[np.ndarray, " points"]) -> Band | None:
    return Band(x, Estimate.of([np.interp(x, *curve) for curve in curves])) if len(x) else None
