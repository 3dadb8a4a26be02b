"""Having groups scored in the background: by workers, in sandboxes and by services."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from jgrpo import hosts, interrupts
from jgrpo.background import Background
from jgrpo.config.functions import Function
from jgrpo.config.schema import Config
from jgrpo.data.problem import Problem
from jgrpo.errors import InputError
from jgrpo.rewards import composition
from jgrpo.rewards.composition import Term
from jgrpo.rewards.evolution import Evolution
from jgrpo.rewards.functions import prepare_worker, run_function
from jgrpo.rewards.scores import Attempt, RewardError, Score, failure_of
from jgrpo.rewards.services import Services
from jgrpo.rewards.verifiers import table
from jgrpo.rewards.verifiers.answers import has_r1_format, without_stop
from jgrpo.rewards.worker import Pool
from jgrpo.rollout.engine import Response
from jgrpo.rollout.scored import ScoredGroup


class Pending(NamedTuple):
    """A group's scores on their way. What depends on their order happens in `result`."""

    futures: list[Future]
    finish: Callable[[], ScoredGroup]
    hurry: Callable[[], object] = lambda: None  # Sends what was held back to go with other groups.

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
    """For problems with these columns and verifiers. All that it needs is checked when it is made.

    Only training's scorer `evolves` its rubrics.
    """

    def __init__(
        self,
        config: Config,
        columns: Sequence[str],
        verifiers: Sequence[str],
        *,
        evolves: bool = False,
    ) -> None:
        self._config, self._functions = config.reward, config.reward.functions
        self._stop = config.rollout.stop
        self._names = sorted(table.names_in(verifiers))
        self.name = ", ".join([*verifiers, *map(str, self._functions)]) or "its format and ending"
        self._services = Services(config)
        self._evolution = Evolution(self._services) if evolves and config.rubrics.evolve else None
        self._resources, self._is_closed = contextlib.ExitStack(), False
        self._background = self._resources.enter_context(Background())
        warm_up = functools.partial(prepare_worker, self._names, self._functions, list(columns))
        self._pool = Pool(config.reward.workers, warm_up)
        self._resources.callback(self._pool.close)
        try:
            hosts.from_leader(self._start)
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        if self._evolution and "rubric" not in self._names:
            raise InputError("rubrics.evolve is set, but no row has the rubric verifier")
        self._background.start(table.check_needs(self._services, self._names)).result()
        if self._functions or any(table.VERIFIERS[name].score for name in self._names):
            self._pool.start(self.name)

    def get_state(self) -> dict[str, Any]:
        return {"rubrics": self._evolution.buffer.get_state()} if self._evolution else {}

    def set_state(self, state: dict[str, Any]) -> None:
        if self._evolution:
            self._evolution.buffer.set_state(state.get("rubrics", {}))

    def submit(self, problem: Problem, responses: Sequence[Response]) -> Pending:
        """An error that ends the run interrupts it at once."""
        attempts = [
            Attempt(without_stop(r.answer, self._stop), len(r.tokens), problem.question)
            for r in responses
        ]
        parts = [self._verify(*check, attempts) for check in problem.checks]
        parts += (self._call(function, problem, responses) for function in self._functions)
        labels = [truth for name, truth in problem.checks if name == "rubric" and self._evolution]
        proposals = [self._propose(label, attempts) for label in labels]

        def finish() -> ScoredGroup:
            for future in proposals:
                future.result()()
            terms = [t._replace(scores=_scores(f, t.name, len(responses))) for t, f in parts]
            return self._compose(problem, responses, terms)

        futures = [future for _, future in parts] + proposals
        for future in futures:
            future.add_done_callback(self._report)
        return Pending(futures, finish, lambda: self._background.start(self._services.gym.send()))

    def _verify(self, name: str, truth: Any, attempts: list[Attempt]) -> tuple[Term, Future]:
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
            future = self._in_pool(table.score_group, name, texts, truth)
        return Term("verifier", name, self._config.weight_of_verifiers, best, ()), future

    def _call(
        self, function: Function, problem: Problem, responses: Sequence[Response]
    ) -> tuple[Term, Future]:
        is_chat = not isinstance(problem.prompt, str)
        completions = [response.messages if is_chat else response.text for response in responses]
        ids = [list(response.tokens) for response in responses]
        name, _, options = function
        future = self._in_pool(
            run_function, name, problem.prompt, problem.columns, completions, ids
        )
        weight, best = options.get("weight", 1.0), options.get("max_score", self._config.max_score)
        return Term("function", name, weight, best, ()), future

    def _in_pool(self, function: Callable[..., list[Score]], *arguments: Any) -> Future:
        return self._pool.submit(function, *arguments, timeout=self._config.timeout)

    def _propose(self, truth: Any, attempts: list[Attempt]) -> Future[Callable[[], None]]:
        assert self._evolution
        return self._background.start(
            self._evolution.propose(table.read("rubric", truth), attempts)
        )

    def _compose(
        self, problem: Problem, responses: Sequence[Response], terms: list[Term]
    ) -> ScoredGroup:
        config = self._config
        formats = [has_r1_format(response.answer) for response in responses]
        rewards = [
            composition.reward(
                config, terms, i, has_format=formats[i], has_stopped=r.finish_reason == "stop"
            )
            for i, r in enumerate(responses)
        ]
        best = composition.max_score(config, terms)
        return ScoredGroup(
            problem, responses, rewards, best, terms, formats * (config.format != "off")
        )

    def _report(self, future: Future) -> None:
        error = None if self._is_closed or future.cancelled() else future.exception()
        if error and not isinstance(error, RewardError | TimeoutError):
            interrupts.report(error)

    def close(self) -> None:
        self._is_closed = True
        self._resources.close()


def _scores(future: Future[list[Score]], name: str, count: int) -> list[Score]:
    try:
        return future.result()
    except RewardError as error:
        return [error.failure] * count
    except TimeoutError:
        return [failure_of(TimeoutError("it took over reward.timeout"), name)] * count
