"""What the stream asks of an engine."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from jgrpo.models.decoder import Params


class Request(NamedTuple):
    id: int  # With the run's seed, it decides the random numbers of the request's responses.
    prompt: Sequence[int]


class Response(NamedTuple):
    tokens: list[int]  # With the EOS, or the token that completed a stop string.
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    text: str


class Engine(Protocol):
    def set_weights(self, params: Params) -> None:
        """Later responses come from these weights."""

    def generate(self, requests: Sequence[Request]) -> list[list[Response]]:
        """A group of responses for each request, in the requests' order."""
