"""Scoring groups in the background: in worker processes, in sandboxes and by remote services."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from jgrpo.config.functions import Function
from jgrpo.config.sections.rewards import ScoringConfig
from jgrpo.data.problem import Problem, as_messages
from jgrpo.engines.protocol import Response
from jgrpo.rewards import composition
from jgrpo.rewards.arguments import Group, Schedule
from jgrpo.rewards.composition import Term
from jgrpo.rewards.evolution import Evolution
from jgrpo.rewards.functions import check_form, prepare_worker, run_function, strings_of
from jgrpo.rewards.pool import Pool
from jgrpo.rewards.scores import Attempt, RewardError
from jgrpo.rewards.services import Services
from jgrpo.rewards.verifiers import table
from jgrpo.rewards.verifiers.answers.extraction import has_r1_format, without_stop
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import InputError, hosts, interrupts, log
from jgrpo.system.background import Background

_TAGS = "<answer>", "</answer>", "</think>", "<finish>", "</finish>"  # Verifiers look for these.
_MADE_UP = Response([0], [0.0], "stop", "The answer is 1.")


class Pending(NamedTuple):
    """A group's scores in progress. Side effects whose order matters are deferred to `result`."""

    futures: list[Future]
    finish: Callable[[], ScoredGroup]
    hurry: Callable[[], object] = lambda: None  # Sends the requests held back for batching.

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()

    def result(self) -> ScoredGroup:
        if not all(future.done() for future in self.futures):
            self.hurry()
        while concurrent.futures.wait(self.futures, timeout=0.1).not_done:
            interrupts.check()
        return self.finish()


class Scorer:
    """Scores responses to problems that have these columns and verifiers.

    Everything that it needs is checked when it is built. Only the training scorer evolves its
    rubrics. `cut_tokens` are the special tokens that decoding removes from a response's text.
    `decode` is for `reward.progress_weight`.
    """

    def __init__(
        self,
        config: ScoringConfig,
        columns: Sequence[str],
        verifiers: Sequence[str],
        *,
        stop: Sequence[str] = (),
        max_new_tokens: int = 0,
        is_training: bool = False,
        schedule: Schedule = Schedule(),
        cut_tokens: Mapping[int, str] | None = None,
        asks_services: bool = True,
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> None:
        self._decode = decode if is_training and config.reward.progress_weight else None
        self._is_training, self._schedule = is_training, schedule
        self._cut_tokens = dict(cut_tokens or {})  # Only those not yet warned about.
        self._config, self._functions = config.reward, config.reward.functions
        self._stop, self._max_new_tokens = stop, max_new_tokens
        self._names = sorted(table.names_in(verifiers))
        otherwise = "nothing" if config.reward.is_absent else "its format and ending"
        self.name = ", ".join([*verifiers, *map(str, self._functions)]) or otherwise
        self._services = Services(config)
        evolves = is_training and config.rubrics.evolve
        self._evolution = Evolution(self._services) if evolves else None
        self._resources, self._is_closed = contextlib.ExitStack(), False
        self._background = self._resources.enter_context(Background())
        warm_up = functools.partial(prepare_worker, self._names, self._functions, list(columns))
        self._pool = Pool(config.reward.workers, warm_up)
        self._resources.callback(self._pool.close)
        try:
            hosts.from_leader(lambda: self._start(asks_services))
        except BaseException:
            self.close()
            raise

    def _start(self, asks_services: bool) -> None:
        if self._evolution and "rubric" not in self._names:
            raise InputError("rubrics.evolve is set, but no row has the rubric verifier")
        if self._decode and not any(table.VERIFIERS[name].progress for name in self._names):
            raise InputError("reward.progress_weight is set, but no row has ifeval_guarded")
        if asks_services:
            self._background.start(table.check_needs(self._services, self._names)).result()
        if self._functions or any(table.VERIFIERS[name].score for name in self._names):
            self._pool.start(self.name)

    def rehearse(self, problems: Sequence[Problem]) -> None:
        """Checks for mistakes that would otherwise show only after the weights load, or never.

        It warns if a reward looks for a special token that decoding removes. It also calls a reward
        function on a made-up response, but only if the function's code suggests that it expects
        text and will get chat messages, or the reverse.
        """
        texts = set(_TAGS if self._names or self._config.format != "off" else ())
        groups = [self._group(problem, [_MADE_UP]) for problem in problems]
        has_called = False
        for name, *_ in self._functions:
            texts |= (strings := self._pool.submit(strings_of, name, timeout=None).result())
            wants_chat = "content" in strings
            for group in {g.is_chat: g for g in groups if g.is_chat != wants_chat}.values():
                has_called = True
                with contextlib.suppress(RewardError, TimeoutError):
                    self._in_pool(check_form, name, group).result()
        if has_called:
            self._pool.restart()
        written = "".join(texts).replace("\\", "")  # A pattern may have escaped a tag's characters.
        self._warn_of_cut([i for i, token in self._cut_tokens.items() if token in written])

    def _warn_of_cut(self, ids: Iterable[int]) -> None:
        if tokens := [self._cut_tokens.pop(i) for i in sorted(self._cut_tokens.keys() & ids)]:
            log.warning(
                "a special token is cut from a response before the reward sees it: %s; "
                "rollout.keep_special_tokens keeps it",
                " ".join(tokens),
            )

    def get_state(self) -> dict[str, Any]:
        return {"rubrics": self._evolution.buffer.get_state()} if self._evolution else {}

    def set_state(self, state: dict[str, Any]) -> None:
        if self._evolution:
            self._evolution.buffer.set_state(state.get("rubrics", {}))

    def submit(self, problem: Problem, responses: Sequence[Response]) -> Pending:
        """Starts scoring a group. A fatal error interrupts the run without waiting for `result`."""
        for response in responses if self._cut_tokens else ():
            self._warn_of_cut(itertools.compress(response.tokens, response.mask))
        attempts = [
            Attempt(without_stop(r.answer, self._stop), len(r.tokens), problem.question)
            for r in responses
        ]
        parts = [self._verify(*check, attempts, responses) for check in problem.checks]
        parts += (self._call(function, problem, responses) for function in self._functions)
        labels = [truth for name, truth in problem.checks if name == "rubric" and self._evolution]
        proposals = [self._propose(label, attempts) for label in labels]

        def finish() -> ScoredGroup:
            for future in proposals:
                future.result()()
            terms = [term.filled(future, len(responses)) for term, future in parts]
            return self._compose(problem, responses, terms)

        futures = [future for _, future in parts] + proposals
        for future in futures:
            future.add_done_callback(self._report)
        return Pending(futures, finish, lambda: self._background.start(self._services.gym.send()))

    def _verify(
        self, name: str, truth: Any, attempts: list[Attempt], responses: Sequence[Response]
    ) -> tuple[Term, Future]:
        verifier = table.VERIFIERS[name]
        future: Future
        if verifier.ask:
            expected = table.read(name, truth)
            if name == "rubric" and self._evolution:
                expected = self._evolution.buffer.extended(expected, attempts[0].question)
            best = verifier.best(expected)
            future = self._background.start(verifier.ask(self._services, attempts, expected))
        else:
            best, texts = verifier.best(None), [attempt.text for attempt in attempts]
            if (decode := self._decode) and verifier.progress:
                starts = [
                    [decode(r.tokens[:n]) for n in range(1, len(r.tokens))] for r in responses
                ]
                future = self._in_pool(table.score_progress, name, texts, truth, starts)
            else:
                future = self._in_pool(table.score_group, name, texts, truth)
        return Term("verifier", name, self._config.weight_of_verifiers, best, ()), future

    def _call(
        self, function: Function, problem: Problem, responses: Sequence[Response]
    ) -> tuple[Term, Future]:
        name, _, options = function
        future = self._in_pool(run_function, name, self._group(problem, responses))
        weight, best = options.get("weight", 1.0), options.get("max_score", self._config.max_score)
        return Term("function", name, weight, best, ()), future

    def _group(self, problem: Problem, responses: Sequence[Response]) -> Group:
        form, prompt = self._config.completions, problem.prompt
        # Uses the weights' version, not the trainer's step, as a resume rescores waiting groups.
        step = max((r.versions[-1] for r in responses if r.versions), default=0)
        return Group(
            is_chat=not isinstance(prompt, str) if form == "auto" else form == "messages",
            prompt_text=problem.question,
            prompt_messages=as_messages(prompt),
            texts=[response.text for response in responses],
            messages=[response.messages for response in responses],
            ids=[list(response.tokens) for response in responses],
            columns=problem.columns,
            answer=problem.answer,
            state=self._schedule.state(step, is_evaluation=not self._is_training),
        )

    def _in_pool(self, function: Callable[..., Any], *arguments: Any) -> Future:
        return self._pool.submit(function, *arguments, timeout=self._config.timeout)

    def _propose(self, truth: Any, attempts: list[Attempt]) -> Future[Callable[[], None]]:
        assert self._evolution
        rubric = table.read("rubric", truth)
        return self._background.start(self._evolution.propose(rubric, attempts))

    def _compose(
        self, problem: Problem, responses: Sequence[Response], terms: list[Term]
    ) -> ScoredGroup:
        config = self._config
        formats = [has_r1_format(response.answer) for response in responses]
        if config.overlong_buffer and self._is_training:
            lengths = [len(response.tokens) for response in responses]
            terms = [*terms, composition.overlong_term(config, lengths, self._max_new_tokens)]
        rewards = [
            composition.reward(
                config, terms, i, has_format=formats[i], has_stopped=r.finish_reason == "stop"
            )
            for i, r in enumerate(responses)
        ]
        best = composition.max_score(config, terms)
        reported_formats = [] if config.format == "off" else formats
        return ScoredGroup(problem, responses, rewards, best, terms, reported_formats)

    def _report(self, future: Future) -> None:
        error = None if self._is_closed or future.cancelled() else future.exception()
        if error and not isinstance(error, RewardError | TimeoutError):
            interrupts.report(error)

    def close(self) -> None:
        self._is_closed = True
        self._resources.close()
