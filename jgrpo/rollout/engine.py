"""What the stream asks of an engine."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from jgrpo.models.decoder import Params
from jgrpo.rollout.decoding import Sampling


class Response(NamedTuple):
    """By default, one that has not begun."""

    tokens: Sequence[int] = ()  # With the EOS, or the token that completed a stop string.
    logprobs: Sequence[float] = ()
    finish_reason: Literal["stop", "length", "abort"] = "abort"
    text: str = ""
    versions: Sequence[int] = ()  # For each token, the steps that its weights had been trained for.

    @property
    def is_finished(self) -> bool:
        return self.finish_reason != "abort"


class Request(NamedTuple):
    id: int  # With the seed, it decides the random numbers of the request's responses.
    prompt: Sequence[int]
    responses: Sequence[Response]  # The whole group. The unfinished ones go on where they are.


class Result(NamedTuple):
    id: int
    responses: Sequence[Response]  # Some are unfinished if the request was aborted.
    error: str = ""


class Sampler(Protocol):
    """A queue of requests with the same settings. Each gives one result, in any order."""

    def submit(self, request: Request) -> None:
        """Lower ids should go first."""

    def step(self) -> list[Result]:
        """Works or waits for a short while, and returns the requests that have ended."""

    def pause(self, *, finish: bool) -> list[Result]:
        """Gets ready for new weights. With `finish`, the responses that have begun end first.

        A sampler on the trainer's devices gives back every request. One with devices of its own
        may keep its requests, and go on while the trainer works.
        """


class Engine(Protocol):
    def set_weights(self, params: Params, version: int) -> None:
        """Later tokens come from these weights."""

    def sampler(self, sampling: Sampling, seed: int) -> Sampler: ...
