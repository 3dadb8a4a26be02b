"""Multi-turn responses with tool calls, on top of any engine's sampler."""

import concurrent.futures
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jgrpo.engines.endings import text_of
from jgrpo.engines.protocol import Reply, Request, Response, Result, Sampler
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.system import hosts, interrupts
from jgrpo.tools.calls import Call
from jgrpo.tools.syntax import Syntax
from jgrpo.tools.toolbox import Toolbox


class Tools(NamedTuple):
    box: Toolbox  # Open only on the leader, which runs all calls.
    syntax: Syntax
    tokenizer: Tokenizer
    max_calls: int
    stop: Sequence[str]  # The user's stop strings, which end the response and not just a turn.
    waits: bool  # Whether sampling waits for all running calls, which makes it deterministic.


@dataclasses.dataclass
class _Group:
    request: Request
    responses: list[Response]
    sampling: list[int] = dataclasses.field(default_factory=list)  # Indices being sampled.
    # Running calls by response index. The engine sees these responses as finished, and skips them.
    calling: dict[int, list[concurrent.futures.Future[Call]]] = dataclasses.field(
        default_factory=dict
    )


class ToolSampler:
    """Wraps a sampler, runs the tool calls that end a turn, and resubmits with their output.

    A group goes back to the inner sampler as soon as one of its responses can continue.
    """

    def __init__(self, inner: Sampler, tools: Tools, max_new_tokens: int) -> None:
        self._inner, self._tools, self._limit = inner, tools, max_new_tokens
        self._groups: dict[int, _Group] = {}

    def submit(self, request: Request) -> None:
        self._groups[request.id] = group = _Group(request, list(request.responses))
        self._send(group)

    def step(self) -> list[Result]:
        is_sampling = any(group.sampling for group in self._groups.values())
        results = self._receive(
            self._inner.step() if is_sampling else [], 0 if is_sampling else 0.1
        )
        for group in list(self._groups.values()):
            self._send(group)
        return results + self._pop_idle()

    def pause(self, *, finish: bool) -> list[Result]:
        """Pauses the inner sampler. With `finish`, first runs every request to its last turn."""
        results = []
        while finish and self._groups:
            hosts.check()
            results += self.step()
        return results + self._receive(self._inner.pause(finish=finish), 0) + self._pop_idle()

    def _send(self, group: _Group) -> None:
        if not group.sampling:
            group.sampling = [i for i, r in enumerate(group.responses) if not r.is_finished]
            if group.sampling:
                self._inner.submit(group.request._replace(responses=list(group.responses)))

    def _pop_idle(self) -> list[Result]:
        idle = [i for i, group in self._groups.items() if not (group.sampling or group.calling)]
        return [Result(i, self._groups.pop(i).responses) for i in idle]

    def _receive(self, results: Iterable[Result], seconds: float) -> list[Result]:
        """Records sampled turns and tool outputs, and returns the results that are errors."""
        failed = []
        for result in results:
            group = self._groups[result.id]
            if result.error:
                failed.append(result)
                del self._groups[result.id]
                continue
            for index in group.sampling:
                group.responses[index] = self._after_turn(group, index, result.responses[index])
            group.sampling = []
        if any(group.calling for group in self._groups.values()):
            for (number, index), calls in hosts.from_leader(lambda: self._finished_calls(seconds)):
                group = self._groups[number]
                del group.calling[index]
                group.responses[index] = self._with_reply(group.responses[index], calls)
        return failed

    def _after_turn(self, group: _Group, index: int, response: Response) -> Response:
        tools, tokenizer = self._tools, self._tools.tokenizer
        if not response.is_finished:
            return response
        turn = response.tokens[response.turn_start :]
        response = response._replace(last_turn=text_of(tokenizer, turn, tokenizer.eos_ids))
        text = tokenizer.decode(turn, special_tokens=True)
        if response.finish_reason == "length" or any(stop in text for stop in tools.stop):
            return response
        if not (calls := tools.syntax.calls(turn, group.request.tools)):
            # A closing tag that calls nothing is only text.
            is_stray = any(stop in text for stop in tools.syntax.stop)
            return self._with_reply(response, []) if is_stray else response
        if len(response.calls) + len(calls) > tools.max_calls:
            return self._with_reply(response, [call._replace(failure="excess") for call in calls])
        group.calling[index] = list(map(tools.box.submit, calls)) if hosts.is_leader() else []
        return response

    def _finished_calls(self, seconds: float) -> list[tuple[tuple[int, int], list[Call]]]:
        waiting = {
            (number, index): futures
            for number, group in self._groups.items()
            for index, futures in group.calling.items()
        }
        every = [future for futures in waiting.values() for future in futures]
        while self._tools.waits and concurrent.futures.wait(every, 0.1).not_done:
            interrupts.check()
        if not any(all(future.done() for future in calls) for calls in waiting.values()):
            running = [future for future in every if not future.done()]
            concurrent.futures.wait(running, seconds, concurrent.futures.FIRST_COMPLETED)
        done = ((key, calls) for key, calls in waiting.items() if all(f.done() for f in calls))
        return [(key, [future.result() for future in calls]) for key, calls in done]

    def _with_reply(self, response: Response, calls: list[Call]) -> Response:
        """Appends the tools' output, which counts towards `max_new_tokens` and is cut off there."""
        tools, start = self._tools, len(response.tokens)
        is_excess = any(call.failure == "excess" for call in calls)
        new = (
            tools.syntax.reply(response.last_turn, calls)[: self._limit - start]
            if calls and not is_excess
            else []
        )
        tokens = [*response.tokens, *new]
        return Response(
            tokens,
            [*response.logprobs, *[0.0] * len(new)],
            "length" if is_excess or len(tokens) == self._limit else "abort",
            tools.tokenizer.decode(tokens),
            [*response.versions, *[response.versions[-1]] * len(new)],
            [*response.replies, Reply(start, len(tokens), response.last_turn, calls)],
            experts=response.experts,
        )
