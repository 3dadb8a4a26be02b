"""Ranking a run's steps by `best.metric`: which checkpoints to keep, and when to stop early."""

import math
from collections.abc import Collection
from typing import Any

from jgrpo.config.sections.outputs import BestConfig
from jgrpo.system import InputError, log
from jgrpo.workdir.lines import Line, number

_EMPTY: dict[str, list] = {"values": [], "best": [], "retired": []}


class Ranking:
    """Every checkpoint holds its state, since a run on a new machine has no earlier metrics."""

    def __init__(self, config: BestConfig) -> None:
        self._config, self.is_on = config, bool(config.metric)
        self._sign = 1 if config.wanted == "highest" else -1
        self.values: dict[int, float] = {}  # Of each evaluated step, in order. NaN if not finite.
        self._retired: list[int] = []  # Steps that were best by another measure. They stay.

    def see(self, step: int, line: Line) -> dict[str, float]:
        """Notes an evaluation, and returns the metrics of the best one so far."""
        if not self.is_on:
            return {}
        if (name := self._config.metric) not in line:
            known = ", ".join(sorted(key for key in line if key.startswith("eval/")))
            raise InputError(f"best.metric is {name!r}, but the evaluation has only {known}")
        self.values[step] = number(line, name)
        best = self.best(self.values)
        return {"best/step": best[0], "best/value": self.values[best[0]]} if best else {}

    def best(self, steps: Collection[int]) -> list[int]:
        """The `best.keep` best of `steps`, best first. Of equal steps, the earlier is better."""
        known = (step for step, x in self.values.items() if step in steps and not math.isnan(x))
        return sorted(known, key=lambda step: -self._sign * self.values[step])[: self._config.keep]

    @property
    def is_out_of_patience(self) -> bool:
        record, misses = -math.inf, 0
        for value in self.values.values():
            is_gain = self._sign * value > record + self._config.min_gain
            record, misses = (self._sign * value, 0) if is_gain else (record, misses + 1)
        return misses >= (self._config.patience or math.inf)

    def announce(self, steps: Collection[int]) -> int | None:
        """Logs and returns the best of the saved `steps`, if any of them has a value."""
        name, wanted = self._config.metric, self._config.wanted
        if not (best := self.best(steps)):
            if self.is_on:
                log.warning("no kept step has a value of %s, so none is the best", name)
            return None
        value = self.values[best[0]]
        log.info("of the kept steps, %d has the %s %s: %.4g", best[0], wanted, name, value)
        first, start = next(iter(self.values.items()))
        if self._sign * start >= self._sign * value:
            log.warning("no step is better than the first, step %d, which had %.4g", first, start)
        return best[0]

    def get_state(self, steps: Collection[int]) -> dict[str, Any]:
        """`steps` are those that are saved, or about to be."""
        values = [[step, None if math.isnan(x) else x] for step, x in self.values.items()]
        retired = [step for step in self._retired if step in steps]
        return {"values": values, "best": self.best(steps), "retired": retired}

    def restore(self, saved: dict[str, Any], line: Line) -> None:
        """Restores the state from a progress record, and from the `line` of that record's step.

        The line may be newer: a run that is stopped during an evaluation saves without its value.
        """
        state = saved.get("ranking", _EMPTY)
        self._retired = state["retired"]
        self.values = {step: math.nan if x is None else x for step, x in state["values"]}
        if self._config.metric in line:
            self.see(line["step"], line)

    def restart(self, saved: dict[str, Any]) -> None:
        """Forgets the values, which cannot be compared with new ones, but keeps the best steps."""
        state = saved.get("ranking", _EMPTY)
        self.values, self._retired = {}, sorted({*state["retired"], *state["best"]})
        if state["best"]:
            log.warning(
                "best.metric or the evaluation has changed, so the ranking starts again. The "
                "checkpoints that were best, %s, stay until you remove them",
                state["best"],
            )
