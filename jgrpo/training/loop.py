"""The training loop."""

import contextlib
import dataclasses
import logging
import time
from typing import Any

import numpy as np

from jgrpo import heap
from jgrpo.config.schema import Config
from jgrpo.rollout.scoring import by_source
from jgrpo.rollout.stream import Rollouts, Stream
from jgrpo.training.checkpoints import Checkpoints
from jgrpo.training.console import Progress, show_samples
from jgrpo.training.evaluation import Evaluation
from jgrpo.training.optimizer import TrainState, learning_rate
from jgrpo.training.records import MetricsLog, TraceLog
from jgrpo.training.update import Updater

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    config: Config
    num_steps: int
    stream: Stream
    updater: Updater
    evaluation: Evaluation | None
    checkpoints: Checkpoints
    identity: dict[str, Any]  # Goes into every checkpoint.
    metrics: MetricsLog
    traces: TraceLog

    def run(self, state: TrainState, done: int) -> TrainState:
        """Trains from the step after `done` to the last."""
        if done == 0 and self.evaluation:
            self.metrics.write(0, self._evaluate(self.evaluation, state, 0))
        with contextlib.closing(Progress(done, self.num_steps)) as progress:
            for step in range(done + 1, self.num_steps + 1):
                state, metrics = self._step(state, step)
                progress.step(step, metrics)
                if self.evaluation and self._is_due(step, self.config.eval.every):
                    metrics |= self._evaluate(self.evaluation, state, step)
                self.metrics.write(step, metrics)
                if self._is_due(step, self.config.checkpoint.every):
                    position = {"stream": self.stream.get_state()}
                    self.checkpoints.save(step, state, self.identity | position)
        return state

    def _step(self, state: TrainState, step: int) -> tuple[TrainState, dict[str, float]]:
        started = time.perf_counter()
        self.stream.engine.set_weights(state.params)
        rollouts = self.stream.next_batch()
        self._report(rollouts, step)

        sampled = time.perf_counter()
        rate = learning_rate(self.config.optimizer, step, self.num_steps)
        rng = np.random.default_rng([self.config.seed, step])
        state, metrics = self.updater.update(state, rollouts.groups, rate, rng)
        heap.trim_if_grown()
        ended = time.perf_counter()
        times = {"time/update": ended - sampled, "time/step": ended - started}
        return state, rollouts.metrics | metrics | times | {"learning_rate": rate}

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.num_steps or (every > 0 and step % every == 0)

    def _report(self, rollouts: Rollouts, step: int) -> None:
        if self.config.traces.enabled:
            self.traces.write(step, rollouts)
        if not self.evaluation and step % 10 == 1:
            show_samples(rollouts.scored[: self.config.console.samples])
        if not rollouts.groups:
            mean = rollouts.metrics["reward/mean"]
            cause = f"each group's rewards are equal (mean {mean:g})"
            cause = "no response got a reward" if np.isnan(mean) else cause
            log.warning("step %d has nothing to train on: %s", step, cause)

    def _evaluate(self, evaluation: Evaluation, state: TrainState, step: int) -> dict[str, float]:
        metrics, groups = evaluation.run(state.params)
        accuracy = f"{metrics['eval/accuracy']:.1%}"
        log.info("step %d: accuracy %s on %d held-out problems", step, accuracy, len(groups))
        sources = by_source(groups)
        for name, own in sources.items() if len(sources) > 1 else ():
            accuracy = f"{metrics[f'eval/source/{name}/accuracy']:.1%}"
            log.info("  %s: %s on %d", name, accuracy, len(own))
        show_samples(groups[: self.config.console.samples])
        return metrics
