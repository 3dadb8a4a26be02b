"""Rewards for a batch of groups, with failures counted and never taken for zeros."""

import collections
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jgrpo.config.schema import RewardConfig
from jgrpo.data.problem import Problem
from jgrpo.errors import InputError
from jgrpo.rewards.functions import (
    RewardError,
    check_function,
    load_verifiers,
    run_function,
    run_verifiers,
)
from jgrpo.rewards.worker import Worker
from jgrpo.rollout.engine import Response

log = logging.getLogger(__name__)

_GIVE_UP_AFTER = 8  # Groups in a row that could not be scored.


class ScoredGroup(NamedTuple):
    problem: Problem
    responses: Sequence[Response]
    rewards: Sequence[float]  # NaN where a response has none.
    failure: str | None = None  # "errors" or "timeouts", when that is why.


def count_failures(groups: Sequence[ScoredGroup]) -> dict[str, int]:
    """Groups lost to `errors` and to `timeouts`, and responses left `unscored` for any reason."""
    failures = collections.Counter(group.failure for group in groups)
    unscored = sum(math.isnan(reward) for group in groups for reward in group.rewards)
    return {"errors": failures["errors"], "timeouts": failures["timeouts"], "unscored": unscored}


def by_source(groups: Sequence[ScoredGroup]) -> dict[str, list[ScoredGroup]]:
    sources = collections.defaultdict(list)
    for group in groups:
        sources[group.problem.source].append(group)
    return sources


class Scorer:
    """Scores problems with the given columns and verifiers. It checks the function when made."""

    def __init__(
        self, config: RewardConfig, columns: Sequence[str], verifiers: Sequence[str]
    ) -> None:
        self._config = config
        self._failures = 0
        self.name = config.function or ", ".join(verifiers)
        warm_up: Callable[[], object] = functools.partial(load_verifiers, verifiers)
        if config.function:
            warm_up = functools.partial(check_function, self.name, list(columns))
        self._worker = Worker(warm_up)
        try:
            self._worker.start()
        except RewardError as error:
            raise InputError(f"cannot load {self.name}: {error}") from error

    def max_score(self, problem: Problem) -> float:
        """The reward that counts as solved."""
        return self._config.max_score if self._config.function else len(problem.checks)

    def score(self, problem: Problem, responses: Sequence[Response]) -> ScoredGroup:
        try:
            rewards = self._call(problem, responses)
        except TimeoutError:
            kind, cause = "timeouts", f"it took over reward.timeout ({self._config.timeout:g} s)"
        except RewardError as error:
            kind, cause = "errors", str(error)
        else:
            self._failures = 0
            return ScoredGroup(problem, responses, rewards)

        self._failures += 1
        if self._failures >= _GIVE_UP_AFTER:
            raise InputError(f"scoring failed for {self._failures} groups in a row: {cause}")
        log.warning("no rewards for %s: %s", problem.origin, cause)
        return ScoredGroup(problem, responses, [math.nan] * len(responses), kind)

    def _call(self, problem: Problem, responses: Sequence[Response]) -> list[float]:
        call = functools.partial(self._worker.call, timeout=self._config.timeout)
        texts = [response.text for response in responses]
        if self._config.function:
            ids = [response.tokens for response in responses]
            return call(run_function, self.name, problem.prompt, problem.columns, texts, ids)
        return call(run_verifiers, [tuple(check) for check in problem.checks], texts)

    def close(self) -> None:
        self._worker.close()
