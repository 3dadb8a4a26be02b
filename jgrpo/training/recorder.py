"""What the loop does between steps: it saves checkpoints, evaluates, and logs the metrics."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jgrpo.learner.descent import DivergedError
from jgrpo.learner.loss_scale import LossScale
from jgrpo.learner.optimizer import TrainState
from jgrpo.rollout.evaluation import Evaluation
from jgrpo.rollout.metrics import Metrics
from jgrpo.system import RunError, hosts, log
from jgrpo.training import console
from jgrpo.training.builder import Learner
from jgrpo.training.cadence import Cadence
from jgrpo.training.callbacks import STOPPED, Callbacks
from jgrpo.workdir.checkpoints import Checkpoints
from jgrpo.workdir.history import SettingsLog
from jgrpo.workdir.ranking import Ranking
from jgrpo.workdir.records import MetricsLog


class Boundary(NamedTuple):
    """The whole state of a run between two steps, which is what a checkpoint saves."""

    step: int
    state: TrainState
    stream: dict[str, Any]  # The batch source's state: prompt order, exclusions and buffer.
    # This step's metrics. They are logged after its checkpoint and evaluation, so a resume can
    # still finish the line.
    metrics: Metrics
    loss_scale: LossScale | None = None  # In float16, once a step has been taken.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recorder:
    cadence: Cadence
    learner: Learner
    evaluation: Evaluation | None
    callbacks: Callbacks
    ranking: Ranking
    checkpoints: Checkpoints
    identity: dict[str, Any]  # Goes into every checkpoint.
    metrics: MetricsLog
    settings: SettingsLog
    bar: console.ProgressBar
    workdir: Path

    def owes_evaluation(self, at: Boundary) -> bool:
        """Whether `begin` may evaluate, and so needs the engine to have the weights."""
        return self.metrics.last_step < at.step and self.cadence.has_evaluation

    def begin(self, at: Boundary) -> None:
        """Evaluates and logs step 0, or a resumed step, if metrics.jsonl has no line for it yet."""
        if self.metrics.last_step < at.step and (line := self._evaluated(at, at.metrics)):
            self.metrics.write(at.step, line)

    def call_back(self, at: Boundary, batch: object) -> None:
        """Runs the callbacks on a step. What they log joins its metrics, and so its checkpoint."""
        at.metrics.update(self._obey(self.callbacks.after_step(at.step, at.metrics, batch)))

    def finish_step(self, at: Boundary) -> None:
        summary, seconds = self.learner.summary(at.metrics), at.metrics["time/step"]
        self.bar.step(at.step, self.cadence.last_step(at.step), summary, seconds)
        saves = self.cadence.saves(at.step, at.metrics.get("updates/skipped", 0))
        # The save overlaps the evaluation, unless that decides which checkpoints are kept.
        saves_first = saves and not self.ranking.is_on
        line = self._evaluated(at, at.metrics | (self._save(at) if saves_first else {}))
        if not saves_first and (saves or self.cadence.is_stopped or self._is_among_best(at.step)):
            line |= self._save(at)
        self.metrics.write(at.step, line)

    def save_after_stop(self, at: Boundary, cause: BaseException) -> None:
        """Saves `at`, unless training diverged or an unfinished update has donated its arrays."""
        is_donated = any(array.is_deleted() for array in jax.tree.leaves(at.state))
        if not at.step or is_donated or isinstance(cause, DivergedError):
            return
        try:
            self._save(at)
            self.checkpoints.wait()
            self.settings.note_save(at.step)
            log.info("saved step %d", at.step)
        except RunError as error:
            if error is not cause:
                log.warning("%s", error)

    def profiling(self, step: int) -> contextlib.AbstractContextManager:
        if step != self.cadence.config.profile.step or not hosts.is_leader():
            return contextlib.nullcontext()
        log.info("profiling step %d into %s", step, folder := self.workdir / "profile")
        return jax.profiler.trace(folder, create_perfetto_trace=True)

    def _is_among_best(self, step: int) -> bool:
        if step not in self.ranking.values:
            return False
        self.checkpoints.wait()
        return step in self.ranking.best([*self.checkpoints.steps(), step])

    def _save(self, at: Boundary) -> Metrics:
        started = time.perf_counter()
        self.learner.descent.check(at.state)
        progress = self.identity | {"stream": at.stream, "metrics": at.metrics}
        progress |= {"loss_scale": at.loss_scale._asdict()} if at.loss_scale else {}
        self.checkpoints.wait()  # Until the last save is on disk, `steps` may list it too early.
        self.cadence.source.release(min(steps := self.checkpoints.steps(), default=0))
        progress["ranking"] = ranking = self.ranking.get_state([*steps, at.step])
        self.checkpoints.save(at.step, at.state, progress, ranking["best"] + ranking["retired"])
        if self.settings.is_behind(at.step):
            self.checkpoints.wait()
            self.settings.catch_up()
        return {"time/checkpoint": time.perf_counter() - started}

    def _evaluated(self, at: Boundary, metrics: Metrics) -> Metrics:
        """Returns `metrics` with those of an evaluation and its callbacks, if one is due."""
        is_first = not at.metrics  # Step 0, or the step at which a branch starts.
        if not self.cadence.evaluates(step := at.step, is_first=is_first):
            return metrics
        started = time.perf_counter()
        results, groups = self.evaluation.run(step) if self.evaluation else ({}, [])
        results |= self.learner.evaluate(self.learner.descent.weights(at.state), groups)
        metrics = metrics | results | {"time/eval": time.perf_counter() - started}
        console.show_evaluation(step, results, groups, self.cadence.config.console.samples)
        metrics |= self._obey(self.callbacks.after_evaluation(step, metrics, groups))
        metrics |= self.ranking.see(step, metrics)
        self.cadence.is_stopped |= self.ranking.is_out_of_patience
        return metrics

    def _obey(self, logged: Metrics) -> Metrics:
        self.cadence.is_stopped |= STOPPED in logged
        return logged
