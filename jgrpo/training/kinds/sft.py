"""Supervised fine-tuning: its batch source and its learner, in the same loop as GRPO."""

import collections
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jgrpo.batching.packing import Group, Sample
from jgrpo.config.idle import for_supervised_training, warn_of_idle_settings
from jgrpo.config.schema import Config
from jgrpo.data.iterator import PromptIterator
from jgrpo.data.problem import Problem
from jgrpo.learner.descent import Descent
from jgrpo.learner.held_out import HeldOut, Sources
from jgrpo.learner.optimizer import TrainState
from jgrpo.learner.throughput import Meter
from jgrpo.learner.update import Updater
from jgrpo.models.decoder import Params
from jgrpo.rollout.batch_source import BatchSource
from jgrpo.rollout.metrics import Metrics
from jgrpo.rollout.scored import ScoredGroup
from jgrpo.system import hosts, log
from jgrpo.training import console
from jgrpo.training.builder import Builder, warn_of_idle_keys
from jgrpo.training.cadence import epochs_of
from jgrpo.training.run import run_to_end
from jgrpo.training.setup.pins import pinned
from jgrpo.training.setup.sft import SftSetup, make_setup
from jgrpo.training.weights.pretrained import Pretrained
from jgrpo.training.weights.snapshot import Snapshot

_OF_SAMPLING = "entropy", "mismatch/mean_abs", "packing/packs_per_response"


def train(config: Config, workdir: Path) -> Snapshot:
    """Trains, or resumes from the workdir's newest checkpoint, and exports the result."""
    config = for_supervised_training(config)
    warn_of_idle_settings(config, "sft")
    config = pinned(config, workdir)
    setup = hosts.together(lambda: make_setup(config, jax.devices()))
    if setup.has_jetons:
        log.warning("model.name comes from jeton training, whose mask and prompts are not used")
    warn_of_idle_keys(config, setup.held_out)
    return run_to_end(config, setup, workdir, SftBuilder)


def _groups(problems: Iterable[Problem]) -> list[Group]:
    """Each example as a prompt with one response, whose mask leaves out the user's later turns."""
    groups = []
    for tokens, is_trained in (example for problem in problems for example in problem.examples):
        start = is_trained.index(True)
        sample = Sample(tokens[start:], [math.nan] * len(tokens[start:]), 1.0, is_trained[start:])
        groups.append(Group(tokens[:start], [sample]))
    return groups


class _Rows(BatchSource[list[Problem]]):
    """The shuffled training rows. A step may span two epochs, and the last may be short."""

    def __init__(self, rows: PromptIterator | None, size: int) -> None:
        self._rows, self._size = rows, size  # None if the run only evaluates.

    @property
    def drawn(self) -> int:
        return self._rows.drawn if self._rows else 0

    def next_batch(self, version: int) -> list[Problem]:
        return [batch.draws[0].row for batch in itertools.islice(self._rows or (), self._size)]

    def get_state(self) -> dict[str, Any]:
        return {"prompts": self._rows.get_state()} if self._rows else {}

    def set_state(self, state: dict[str, Any]) -> None:
        if self._rows:
            self._rows.set_state(state["prompts"])


class _Learner(NamedTuple):
    updater: Updater
    meter: Meter
    held_out: HeldOut
    sources: Sources

    @property
    def descent(self) -> Descent:
        return self.updater.descent

    def learn(
        self, state: TrainState, batch: list[Problem], step: int, rate: float
    ) -> tuple[TrainState, Metrics]:
        groups, started = _groups(batch), time.perf_counter()
        # There is one mini-batch, so the generator has nothing to shuffle.
        state, metrics = self.updater.update(state, groups, rate, np.random.default_rng(0))
        seconds = time.perf_counter() - started
        metrics = {name: value for name, value in metrics.items() if name not in _OF_SAMPLING}
        metrics |= {"rows/trained": len(batch), "time/update": seconds}
        return state, metrics | self.meter.rates(groups, seconds)

    def evaluate(self, params: Params, groups: Sequence[ScoredGroup]) -> Metrics:
        return self.held_out.likelihood(params, self.sources)

    def summary(self, metrics: Metrics) -> str:
        return f"loss {metrics['loss']:.3f}, grad norm {metrics['grad_norm']:.2f}"


class SftBuilder(Builder[SftSetup]):
    def source(self) -> _Rows:
        config, train = self.config, self.setup.train
        if not train:
            return _Rows(None, 0)
        log.info("training rows: %s", train.contents)
        console.show_examples(train[: config.console.samples], self.setup.tokenizer)
        rows = PromptIterator(train, seed=config.seed, epochs=epochs_of(config))
        return _Rows(rows, config.sft.batch_size)

    def learner(self, pretrained: Pretrained, steps_done: int) -> _Learner:
        setup, algorithm = self.setup, self.setup.algorithm
        updater = Updater(
            setup.policy,
            algorithm.objective,
            algorithm.optimizer,
            self.config.trainer,
            pack_length=setup.pack_length,
            frozen=pretrained.frozen,
        )
        sources: dict[str, list[Group]] = collections.defaultdict(list)
        for problem in setup.held_out:
            sources[problem.source] += _groups([problem])
        held_out = HeldOut(setup.policy, setup.pack_length, setup.microbatch_rows)
        return _Learner(updater, Meter(setup.model, setup.trained_shapes), held_out, sources)
