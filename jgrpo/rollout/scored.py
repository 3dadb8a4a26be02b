"""A group of responses with their rewards, and statistics over such groups."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from jgrpo.data.problem import Problem
from jgrpo.engines.protocol import Response
from jgrpo.rewards.composition import Term
from jgrpo.rewards.scores import Failure


class ScoredGroup(NamedTuple):
    problem: Problem
    responses: Sequence[Response]
    rewards: Sequence[float]  # NaN where a response has none.
    max_score: float = 1.0  # The reward that counts as solved.
    terms: Sequence[Term] = ()
    formats: Sequence[bool] = ()  # Whether each response has the format. Empty if that is off.

    @property
    def known_rewards(self) -> list[float]:
        return [reward for reward in self.rewards if not math.isnan(reward)]

    @property
    def failures(self) -> list[Failure]:
        """The first failure of each response that a failure has left without a reward."""
        columns = zip(*(term.scores for term in self.terms), strict=True)
        found = (
            next((s for s in scores if isinstance(s, Failure)), None)
            for scores, reward in zip(columns, self.rewards, strict=False)
            if math.isnan(reward)
        )
        return list(filter(None, found))

    @property
    def solve_rate(self) -> float:
        """The mean reward as a share of the maximum, from 0 to 1; NaN if there is none."""
        if not self.known_rewards:
            return math.nan
        if self.max_score <= 0:
            return statistics.fmean(map(self.is_solved, self.known_rewards))
        return min(max(statistics.fmean(self.known_rewards) / self.max_score, 0.0), 1.0)

    def extra(self, index: int) -> dict[str, Any]:
        """Returns the `extra` field of a response's record, if a function called `log_extra`."""
        columns = {name: cells[index] for term in self.terms for name, cells in term.logged.columns}
        return {"extra": columns} if columns else {}

    def is_solved(self, reward: float) -> bool:
        return reward >= self.max_score - 1e-9


def count_failures(groups: Sequence[ScoredGroup]) -> dict[str, int]:
    """Counts groups with `errors` or `timeouts`, and responses left `unscored` for any reason."""
    kinds = collections.Counter(kind for g in groups for kind in {f.kind for f in g.failures})
    unscored = sum(math.isnan(reward) for group in groups for reward in group.rewards)
    return {"errors": kinds["errors"], "timeouts": kinds["timeouts"], "unscored": unscored}


def term_metrics(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    """Returns each verifier's and function's mean score, before weights and the format reward."""
    values: dict[str, list[float]] = collections.defaultdict(list)
    for group in groups:
        values["format/correct"] += group.formats
        for kind, name, _, best, scores, logged, _ in group.terms:
            for metric, value in logged.metrics:
                values[f"logged/{metric}"].append(value)
            known = [score for score in scores if isinstance(score, float | int)]
            values[f"{kind}/{name}/mean"] += known
            if kind == "verifier":
                values[f"verifier/{name}/correct"] += [score >= best - 1e-9 for score in known]
                values[f"verifier/{name}/format"] += group.formats
    return {name: statistics.fmean(numbers) for name, numbers in values.items() if numbers}


def by_source(groups: Sequence[ScoredGroup]) -> dict[str, list[ScoredGroup]]:
    sources = collections.defaultdict(list)
    for group in groups:
        sources[group.problem.source].append(group)
    return sources
