"""Rewards for a batch of groups, with failures counted and never taken for zeros."""

import collections
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jgrpo.config.schema import RewardConfig
from jgrpo.data.problem import Problem
from jgrpo.errors import InputError
from jgrpo.rewards.functions import RewardError, check_function, run_function, run_verifier
from jgrpo.rewards.verifiers import as_number, verify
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


def _ground_truth(problem: Problem, verifier: str) -> Any:
    if verifier == "reasoning_gym" and problem.task:
        entry = {"question": problem.prompt, **problem.columns}
        return {"task": problem.task.name, "options": problem.task.options, "entry": entry}
    if problem.columns.get("answer") is None:
        raise InputError("there is no 'answer' to verify against; add one, or set reward.function")
    return problem.columns["answer"]


def _choose_verifier(name: str, problems: Sequence[Problem]) -> str:
    """Resolves `auto`, and makes sure that every problem has an answer that suits."""
    if name == "auto" and problems[0].task:
        name = "reasoning_gym"
    elif name == "auto":
        text = next((p for p in problems if as_number(p.columns.get("answer")) is None), None)
        name = "gsm8k" if text is None else "exact_match"
        if text and any(as_number(p.columns.get("answer")) is not None for p in problems):
            log.warning(
                "%s has no plain number as its answer, so all rows use %s", text.origin, name
            )
    for problem in problems[:1] if name == "reasoning_gym" else problems:
        try:
            verify(name, "", _ground_truth(problem, name))
        except InputError as error:
            raise InputError(f"{problem.origin}: {error}") from error
    return name


class Scorer:
    """Scores the problems of one source. It checks them, and the function, when it is made."""

    def __init__(self, config: RewardConfig, problems: Sequence[Problem]) -> None:
        self._config = config
        self._failures = 0
        self.name = config.function or _choose_verifier(config.verifier, problems)
        self.max_score = config.max_score if config.function else 1.0
        warm_up: Callable[[], object]
        if config.function:
            warm_up = functools.partial(check_function, self.name, list(problems[0].columns))
        else:
            warm_up = functools.partial(
                verify, self.name, "", _ground_truth(problems[0], self.name)
            )
        self._worker = Worker(warm_up)
        try:
            self._worker.start()
        except RewardError as error:
            raise InputError(f"cannot load {self.name}: {error}") from error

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
        return call(run_verifier, self.name, texts, _ground_truth(problem, self.name))

    def close(self) -> None:
        self._worker.close()
