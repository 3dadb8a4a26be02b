"""Combining the scores of verifiers and reward functions into one reward for each response."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple

import numpy as np

from jgrpo.config.sections.rewards import RewardConfig
from jgrpo.rewards.scores import Failure, Logged, Progress, RewardError, Score, failure_of


class Term(NamedTuple):
    """The scores that one verifier, reward function or length penalty gave a group."""

    kind: Literal["verifier", "function", "penalty"]
    name: str
    weight: float
    best: float  # The score that counts as solved.
    scores: Sequence[Score]
    logged: Logged = Logged()
    progress: Sequence[np.ndarray] = ()  # As in `Progress`, if that was scored.

    def filled(self, future: Future, count: int) -> "Term":
        """Returns the term with its job's result. If the job failed, so did all `count` scores."""
        try:
            result = future.result()
        except RewardError as error:
            return self._replace(scores=[error.failure] * count)
        except TimeoutError:
            failure = failure_of(TimeoutError("it took over reward.timeout"), self.name)
            return self._replace(scores=[failure] * count)
        if isinstance(result, Progress):
            return self._replace(**result._asdict())
        scores, logged = result if self.kind == "function" else (result, self.logged)
        return self._replace(scores=scores, logged=logged)


def max_score(config: RewardConfig, terms: Sequence[Term]) -> float:
    """Returns the reward that counts as solved. Penalties and all-None terms add nothing to it."""
    scored = (term for term in terms if any(score is not None for score in term.scores))
    best = sum(term.weight * term.best for term in scored if term.weight > 0)
    return best + config.format_bonus


def reward(
    config: RewardConfig, terms: Sequence[Term], index: int, *, has_format: bool, has_stopped: bool
) -> float:
    """Returns the reward of response `index`: NaN if any term failed, or if none scored it."""
    if config.non_stop_penalty is not None and not has_stopped:
        return config.non_stop_penalty
    scores = [term.scores[index] for term in terms if term.kind != "penalty"]
    if not scores and config.is_absent:
        return math.nan
    if any(isinstance(score, Failure) for score in scores) or set(scores) == {None}:
        return math.nan
    total = math.fsum(t.weight * x for t in terms if isinstance(x := t.scores[index], float | int))
    if config.format == "gate" and not has_format:
        return min(total, 0.0)  # A bad format forfeits a reward, but not a penalty.
    return total + config.format_bonus * has_format


def overlong_term(config: RewardConfig, lengths: Sequence[int], limit: int) -> Term:
    """DAPO's soft penalty, which falls from 0 to -1 over the last tokens before the `limit`."""
    room = [(limit - length) / config.overlong_buffer for length in lengths]
    scores = [min(max(share, 0.0), 1.0) - 1 for share in room]
    return Term("penalty", "overlong", config.overlong_penalty, 0.0, scores)
