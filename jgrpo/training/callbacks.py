"""The user's callbacks, which see each step and each evaluation, and may stop the run."""

import collections
import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jgrpo.rollout.batch_source import Rollouts
from jgrpo.rollout.metrics import Metrics
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import hosts
from jgrpo.system.plugins import Plugin

STOPPED = "stopped"  # The metric that marks the step at which a callback stopped the run.

_KEYWORDS = "step", "metrics", "groups", "is_evaluation", "log_metric", "stop"


class Group(NamedTuple):
    """A callback's copy of a prompt and its responses."""

    prompt: Any  # Text, or a list of messages.
    answer: Any
    columns: dict[str, Any]
    source: str
    responses: list[str]
    tokens: list[list[int]]
    rewards: list[float]  # NaN where a response has none.
    advantages: list[float] | None = None  # None in an evaluation, as is `outcome`.
    outcome: str | None = None


def _view(scored: ScoredGroup) -> Group:
    problem, responses = scored.problem, scored.responses
    row = copy.deepcopy((problem.prompt, problem.answer, dict(problem.columns)))
    texts, tokens = [r.text for r in responses], [list(r.tokens) for r in responses]
    return Group(*row, problem.source, texts, tokens, list(scored.rewards))


def check_arguments(callback: Plugin) -> None:
    """Checks a callback's signature. It is not rehearsed, since it may have side effects."""
    callback.check_names(_KEYWORDS)


class Callbacks(NamedTuple):
    """Calls them on the leader. Every host gets the metrics that they log, `STOPPED` among them."""

    functions: Sequence[Plugin]

    def after_step(self, step: int, metrics: Metrics, batch: object) -> Metrics:
        verdicts = batch.verdicts if isinstance(batch, Rollouts) else ()
        groups = (
            _view(v.scored)._replace(advantages=list(v.advantages), outcome=v.outcome)
            for v in verdicts
        )
        return self._call(step, metrics, groups, is_evaluation=False)

    def after_evaluation(
        self, step: int, metrics: Metrics, groups: Sequence[ScoredGroup]
    ) -> Metrics:
        return self._call(step, metrics, map(_view, groups), is_evaluation=True)

    def _call(
        self, step: int, metrics: Metrics, groups: Iterable[Group], *, is_evaluation: bool
    ) -> Metrics:
        logged: dict[str, list[float]] = collections.defaultdict(list)

        def log_metric(name: str, value: Any) -> None:
            logged[f"{'eval/' * is_evaluation}callback/{name}"].append(float(value))

        def stop() -> None:
            logged[STOPPED] = [1]

        def call() -> Metrics:
            values = step, copy.deepcopy(metrics), list(groups), is_evaluation, log_metric, stop
            for function in self.functions:
                result = function(**dict(zip(_KEYWORDS, values, strict=True)))
                with function.blaming():
                    if isinstance(result, dict) or result is True or result is np.True_:
                        raise ValueError("what it returns is not used; call log_metric or stop")
            return {name: sum(numbers) / len(numbers) for name, numbers in logged.items()}

        return hosts.from_leader(call) if self.functions else {}
