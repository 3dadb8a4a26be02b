"""Sampling groups of responses through vLLM's `/v1/completions`."""

import asyncio
import base64
import concurrent.futures
import dataclasses
import io
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jgrpo.engines.endings import find_stop, text_of
from jgrpo.engines.protocol import Request, Response, Result
from jgrpo.engines.vllm.fleet import Fleet
from jgrpo.engines.vllm.member import Member
from jgrpo.engines.vllm.server import Server, ServerError, reading
from jgrpo.ops.experts.routing import EXPERT_DTYPE
from jgrpo.ops.sampling import Distribution

_ROUTE = "/v1/completions"
_MAX_STOP_STRINGS = 4  # vLLM's limit. Further stop strings are applied when a response arrives.

# Sent with every request: the model's generation_config.json would fill in whatever is left out.
_FIXED = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # Ignores the server's EOS. Ours are sent as `stop_token_ids`.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "logprobs": 0,
    "return_token_ids": True,
    "return_weight_versions": True,
}


@dataclasses.dataclass(frozen=True)
class Completer:
    fleet: Fleet
    distribution: Distribution
    max_new_tokens: int
    stop: Sequence[str] = ()
    seed: int = 0
    records_experts: bool = False

    def submit(
        self, request: Request, only: Member | None = None
    ) -> concurrent.futures.Future[Result]:
        """Samples until the whole group is finished, across aborts, retries and server changes."""
        responses = list(request.responses)
        request = request._replace(responses=responses)

        async def work(server: Server) -> Result | None:
            fresh = [i for i, response in enumerate(responses) if not response.tokens]
            begun = [[i] for i, r in enumerate(responses) if r.tokens and not r.is_finished]
            calls = (self._extend(server, request, part) for part in [fresh, *begun] if part)
            for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                if isinstance(error, ServerError) and error.status == 400:
                    return Result(request.id, responses, f"vLLM at {server.url}: {error}")
                raise error
            return Result(request.id, responses) if all(r.is_finished for r in responses) else None

        size = sum(not response.is_finished for response in responses)
        return self.fleet.submit(work, size=size, turn=request.id, only=only)

    async def _extend(self, server: Server, request: Request, indices: Sequence[int]) -> None:
        """Extends, in place, the responses at `indices`, which so far have the same tokens."""
        responses: Any = request.responses
        before = responses[indices[0]]
        distribution, limit, stop, seed = request.options_or(self.distribution, self.max_new_tokens)
        stop = [*self.stop, *stop]
        # Each continuation gets a new seed, or it would reuse the random numbers of its start.
        entropy = np.random.SeedSequence([self.seed, seed, indices[0], len(before.tokens)])
        body = _FIXED | dataclasses.asdict(distribution)
        body |= {
            "prompt": [*map(int, request.prompt), *before.tokens],
            "n": len(indices),
            "seed": int(entropy.generate_state(1, np.uint64)[0]) >> 2,  # vLLM adds 1 per choice.
            "max_tokens": limit - len(before.tokens),
            "stop": stop[:_MAX_STOP_STRINGS],
            "stop_token_ids": self.fleet.required.tokenizer.eos_ids,
        }
        reply = await server.call(_ROUTE, body, is_long=True)
        with reading(_ROUTE):
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            for index, choice in list(zip(indices, choices, strict=True)):
                response = self._joined(before, choice, limit, stop)
                if self.records_experts and choice["token_ids"]:
                    inputs = len(request.prompt) + len(response.tokens) - 1
                    experts = self._experts(choice["routed_experts"], inputs)
                    experts = before.experts + experts[len(before.experts) :]
                    response = response._replace(experts=experts)
                responses[index] = response

    def _experts(self, encoded: str | None, inputs: int) -> bytes:
        """The experts of the first `inputs` tokens, as `Response` holds them."""
        experts = self.fleet.required.architecture.experts
        assert experts
        if not encoded:
            raise ValueError("it has no routed_experts")
        routes = np.load(io.BytesIO(base64.b64decode(encoded)))[:inputs, list(experts.layers)]
        in_range = ((routes >= 0) & (routes < experts.total)).all()
        if routes.shape != (inputs, *experts.choices) or not in_range:
            raise ValueError("its routed_experts do not suit the model and the tokens")
        return routes.astype(EXPERT_DTYPE).tobytes()

    def _joined(
        self, before: Response, choice: dict[str, Any], limit: int, strings: Sequence[str]
    ) -> Response:
        if not choice["token_ids"]:
            if choice["finish_reason"] != "abort":
                raise ValueError("a finished response has no tokens")
            return before
        tokens = [*before.tokens, *choice["token_ids"]]
        logprobs = [*before.logprobs, *choice["logprobs"]["token_logprobs"]]
        versions = list(before.versions)
        for span in choice["weight_versions"]:
            if (version := self.fleet.sync_folder.version_of(span["version"])) is None:
                raise ServerError("it sampled from weights that are not this run's")
            versions += [version] * (span["end"] - span["start"])
        if not len(tokens) == len(logprobs) == len(versions) <= limit:
            raise ValueError("tokens, logprobs and versions differ in number, or are too many")
        if not all(logprob is not None and math.isfinite(logprob) for logprob in logprobs):
            raise ServerError("its logprobs are not finite")

        # A server with a lower token limit reports "length" too soon; that response is continued.
        reason: Literal["stop", "length", "abort"] = "abort"
        tokenizer = self.fleet.required.tokenizer
        stop = find_stop(tokenizer, strings, tokens, len(before.tokens), before.turn_start)
        if stop or choice["finish_reason"] == "stop":
            reason = "stop"
        elif len(tokens) == limit:
            reason = "length"
        text = text_of(tokenizer, tokens[:stop], tokenizer.eos_ids)
        return Response(
            tokens[:stop], logprobs[:stop], reason, text, versions[:stop], before.replies
        )
