"""Building the loop's parts. A kind of training supplies only its batch source and its learner."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from jgrpo.config.idle import idle_with_rows
from jgrpo.config.schema import Config
from jgrpo.data.mixture import Mixture
from jgrpo.learner.descent import Descent
from jgrpo.learner.optimizer import TrainState
from jgrpo.models.decoder import Params
from jgrpo.rewards.verifiers.table import VERIFIERS, names_in
from jgrpo.rollout.batch_source import BatchSource
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.evaluation import Evaluation
from jgrpo.rollout.metrics import Metrics
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.rollout.scoring import Scorer
from jgrpo.system import hosts, log
from jgrpo.training.engine_builder import make_engine, make_sampler, make_tools
from jgrpo.training.setup.grpo import RunSetup
from jgrpo.training.setup.programs import Call
from jgrpo.training.weights.pretrained import Pretrained

Setup = TypeVar("Setup", bound=RunSetup)


class Learner(Protocol):
    """Turns one step's batch into an update. Each kind of training has an implementation."""

    @property
    def descent(self) -> Descent: ...

    def learn(
        self, state: TrainState, batch: Any, step: int, rate: float
    ) -> tuple[TrainState, Metrics]: ...

    def evaluate(self, params: Params, groups: Sequence[ScoredGroup]) -> Metrics:
        """Returns the held-out metrics that need logits. `groups` are the sampled responses."""

    def summary(self, metrics: Metrics) -> str:
        """Formats a step's main metrics for the progress bar."""


@dataclasses.dataclass
class Builder(abc.ABC, Generic[Setup]):
    """Builds the parts that all kinds share. Those that need closing go on `resources`."""

    config: Config
    setup: Setup
    workdir: Path
    resources: contextlib.ExitStack

    def __post_init__(self) -> None:
        config, setup = self.config, self.setup
        self.engine = make_engine(config, setup, self.workdir, self.resources)
        self.tools = make_tools(config, setup.tool_syntax, setup.tokenizer, self.resources)

    @abc.abstractmethod
    def source(self) -> BatchSource: ...

    @abc.abstractmethod
    def learner(self, pretrained: Pretrained, steps_done: int) -> Learner: ...

    def programs(self, pretrained: Pretrained) -> Iterator[Call]:
        """The programs to compile in the background, in the order in which they are needed."""
        return iter(())

    def evaluation(self) -> Evaluation | None:
        config, setup = self.config, self.setup
        if not setup.eval_sampling:
            return None
        seed = config.seed ^ 2**31  # Differs from the training seed.
        scorer = self.scorer("held-out", setup.held_out)
        sampler = make_sampler(self.engine, self.tools, setup.eval_sampling, seed)
        collector = Collector(sampler, scorer, max_staleness=0, inflight_updates=False)
        shuffle_seed = seed if config.eval.shuffle else None
        options = config.eval.samples, shuffle_seed, not config.reward.is_absent
        return Evaluation(setup.eval_problems, collector, *options)

    def scorer(self, role: str, problems: Mixture) -> Scorer:
        arguments = self.config, problems, self.setup, self.resources
        scorer = rehearsed_scorer(*arguments, is_training=role == "training")
        log.info("%s problems: %s; scored by %s", role, problems.contents, scorer.name)
        return scorer


def rehearsed_scorer(
    config: Config,
    problems: Mixture,
    setup: RunSetup,
    resources: contextlib.ExitStack,
    **options: bool,
) -> Scorer:
    """Builds a `Scorer` with `options`, and checks its reward functions before the weights load."""
    tokenizer = setup.tokenizer
    scorer = Scorer(
        config.scoring,
        list(problems.columns),
        problems.verifiers,
        stop=config.rollout.stop,
        max_new_tokens=config.rollout.max_new_tokens,
        schedule=setup.schedule,
        cut_tokens=tokenizer.cut_tokens,
        decode=functools.partial(tokenizer.decode, special_tokens=tokenizer.keeps_special_tokens),
        **options,
    )
    resources.callback(scorer.close)
    hosts.from_leader(lambda: scorer.rehearse(problems.firsts))
    return scorer


def warn_of_idle_keys(config: Config, *mixtures: Mixture) -> None:
    """Warns of verifier and curriculum settings that no row of the data uses."""
    names = names_in([name for problems in mixtures for name in problems.verifiers])
    needs = {VERIFIERS[name].needs for name in names}
    for line in idle_with_rows(config, names, needs, bool(mixtures[0].ladders)):
        log.warning("%s", line)
