"""The interface between the trainer and an engine, which generates responses.

An `Engine` holds the weights and makes `Sampler`s. A sampler turns each `Request`, a prompt with
its group of responses, into a `Result`. `training/kinds/engines.py` builds the run's engine.
"""

import base64
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jgrpo.engines.sampling import Sampling
from jgrpo.models.decoder import Params
from jgrpo.ops.sampling import Distribution
from jgrpo.tools.calls import Call


class Reply(NamedTuple):
    """The tools' output within a response, `tokens[start:end]`. It is empty if no tool ran."""

    start: int
    end: int
    turn: str  # The text of the model's turn that led to this reply.
    calls: Sequence[Call]


class Response(NamedTuple):
    """One response to a prompt, finished or not. `Response()` is one that has not begun."""

    tokens: Sequence[int] = ()  # Includes the EOS, or the token that completed a stop string.
    logprobs: Sequence[float] = ()  # After temperature, top-k and top-p; if greedy, unscaled.
    finish_reason: Literal["stop", "length", "abort"] = "abort"  # "abort" means unfinished.
    text: str = ""
    versions: Sequence[int] = ()  # For each token, the version of the weights that sampled it.
    replies: Sequence[Reply] = ()  # Their tokens have logprob 0 and the previous token's version.
    last_turn: str = ""  # The model's text after the last reply. `ToolSampler` sets it.
    # If `Sampling.records_experts`, the experts that the prompt's tokens and then these went to: an
    # array `[inputs, layers with experts, active]` of `EXPERT_DTYPE`. The last token is no input.
    experts: bytes = b""

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict()
        experts = base64.b64encode(fields.pop("experts")).decode()
        return fields | {"experts": experts} if experts else fields

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Response":
        replies = [
            Reply(start, end, turn, [Call(*c) for c in calls])
            for start, end, turn, calls in saved.get("replies", ())
        ]
        experts = base64.b64decode(saved.get("experts", ""))
        return cls(**saved)._replace(replies=replies or (), experts=experts)

    @property
    def is_finished(self) -> bool:
        return self.finish_reason != "abort"

    @property
    def turn_start(self) -> int:
        return self.replies[-1].end if self.replies else 0

    @property
    def calls(self) -> list[Call]:
        return [call for reply in self.replies for call in reply.calls]

    @property
    def mask(self) -> list[bool]:
        """True for each token that the model sampled, and False for tool output."""
        mask = [True] * len(self.tokens)
        for start, end, *_ in self.replies:
            mask[start:end] = [False] * (end - start)
        return mask

    @property
    def answer(self) -> str:
        """The model's text after the last tool output, so that no call or output is graded."""
        return self.messages[-1]["content"]

    @property
    def messages(self) -> list[dict[str, str]]:
        """The turns as chat messages. The last one is always the assistant's."""
        messages, said = [], ""
        for reply in self.replies:
            said += reply.turn
            if reply.end > reply.start:
                messages.append({"role": "assistant", "content": said})
                messages += (
                    {"role": "tool", "name": c.name, "content": c.output} for c in reply.calls
                )
                said = ""
        last = said + self.last_turn if self.replies else self.text
        return [*messages, {"role": "assistant", "content": last}]


class Options(NamedTuple):
    """Sampling settings for a single request."""

    distribution: Distribution
    max_new_tokens: int  # At most the sampler's `max_new_tokens`.
    stop: Sequence[str]  # In addition to the engine's stop strings.
    seed: int  # 32 bits. It replaces the request's id in deriving the random numbers.


class Request(NamedTuple):
    id: int  # Together with the sampler's seed, it determines the responses' random numbers.
    prompt: Sequence[int]
    responses: Sequence[Response]  # The whole group, of `Sampling.group_size` responses.
    tools: Sequence[str] = ()  # The tools that the responses may call. Only `ToolSampler` reads it.
    options: Options | None = None  # Set only if `Sampling.takes_options`.

    def options_or(self, distribution: Distribution, max_new_tokens: int) -> Options:
        """Returns the request's options, or the sampler's defaults if it has none."""
        return self.options or Options(distribution, max_new_tokens, (), self.id)


class Result(NamedTuple):
    id: int
    responses: Sequence[Response]  # In the request's order. After a pause, some may be unfinished.
    error: str = ""  # Why this request failed, if it did. The other requests go on.


class Sampler(Protocol):
    """A queue of requests that share one `Sampling`.

    Each submitted request gives exactly one `Result` with its id, from `step` or `pause`, in any
    order. The caller may then submit that id again. A failure of one request goes in
    `Result.error`; to end the run, raise `RunError` or `InputError`.

    The sampler returns a group's finished responses unchanged. It extends each unfinished one:
    - Existing tokens, logprobs, versions, replies and experts are kept. Each new token gets a
      finite logprob, and the version that its weights were given in `Engine.set_weights`.
    - The response ends with "stop" at an EOS or a stop string (see `endings.find_stop`), or else
      with "length" at `max_new_tokens`, which counts the tokens that it already had.
    - Its `text` is `endings.text_of` all its tokens.
    """

    def submit(self, request: Request) -> None:
        """Queues a request without waiting for it. Lower ids should be sampled first."""

    def step(self) -> list[Result]:
        """Samples or waits briefly, and returns the requests that have finished or failed, if any.

        The caller calls this in a loop, and checks for signals between calls.
        """

    def pause(self, *, finish: bool) -> list[Result]:
        """Prepares for the update and for new weights, and returns the requests that it gives up.

        With `finish`, responses that have begun must end under their current weights, either here
        or before `Engine.set_weights` replaces those. Without it, they may be interrupted.

        A sampler on the trainer's devices frees its memory and returns every request; the caller
        resubmits the unfinished ones. A sampler on other devices may keep its requests and go on
        sampling during the update. There is no call to resume: `submit` and `step` just follow.
        """


class Engine(Protocol):
    """Holds the weights that responses are sampled from, and makes samplers that use them.

    Every process of a run makes the same calls to the engine and its samplers, from one thread, and
    must get the same results in the same order (see `hosts.from_leader`). The run's stop strings
    are not in `Sampling`: an engine gets them when it is built.
    """

    def set_weights(self, params: Params, version: int) -> None:
        """Makes every sampler use `params`, the weights after `version` training steps.

        The trainer calls this before it submits any request, and later only while the samplers are
        paused, though not always after every step. `params` is the decoder's sharded tree, with any
        LoRA adapters unmerged. The next update may reuse its buffers, so an engine that samples
        during the update needs a copy.
        """

    def sampler(self, sampling: Sampling, seed: int) -> Sampler:
        """Returns a new sampler. Training and evaluation each keep one for the whole run."""

    def take_metrics(self) -> dict[str, float]:
        """Returns the engine's metrics since the last call. They are added to each step's."""


def complete(sampler: Sampler, requests: Sequence[Request]) -> list[list[Response]]:
    """Returns each request's responses. The sampler must be idle, and errors are not reported."""
    for request in requests:
        sampler.submit(request)
    groups: dict[int, list[Response]] = {}
    while len(groups) < len(requests):
        groups |= {result.id: list(result.responses) for result in sampler.step()}
    return [groups[request.id] for request in requests]
