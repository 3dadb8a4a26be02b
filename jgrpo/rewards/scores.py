"""The types that go into scoring and come out of it."""

import traceback
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

GIVE_UP_AFTER = 8  # Consecutive failures.


class Attempt(NamedTuple):
    """A response as a verifier sees it."""

    text: str
    num_tokens: int | None = None
    question: str = ""


class Failure(NamedTuple):
    """The reason why a response has no score. A failure never counts as a score of 0."""

    kind: Literal["errors", "timeouts", "nan"]
    cause: str
    traceback: str = ""
    is_outside: bool = False  # Whether a service or the sandbox failed, and not the user's code.


Score = float | Failure | None  # None means that a reward function skipped this response.


class Progress(NamedTuple):
    """A group's scores, and those of its responses' beginnings."""

    scores: Sequence[Score]
    progress: Sequence[np.ndarray]  # For each response, [tokens, goals]: the scores after a token.


class Logged(NamedTuple):
    """What a reward function has passed to `log_metric` and `log_extra` for one group."""

    metrics: Sequence[tuple[str, float]] = ()
    columns: Sequence[tuple[str, list[Any]]] = ()  # Each has a value for each response.


class RewardError(Exception):
    """Scoring failed for one response or group. Others may still be scored."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.cause


def failure_of(error: BaseException, where: str) -> Failure:
    if isinstance(error, RewardError):
        return error.failure
    if isinstance(error, TimeoutError):
        return Failure("timeouts", f"{where}: {error}")
    cause = f"{where}: {type(error).__name__}: {error}"
    return Failure("errors", cause, "".join(traceback.format_exception(error)))
