"""Where a run starts: at its newest checkpoint, at a step of another run, or at its model."""

import dataclasses
import functools
from pathlib import Path

from jgrpo.learner.loss_scale import LossScale
from jgrpo.learner.optimizer import TrainState, init_state, state_shapes
from jgrpo.models.decoder import Params
from jgrpo.system import InputError, hosts, log
from jgrpo.training.cadence import Cadence
from jgrpo.training.callbacks import STOPPED
from jgrpo.training.recorder import Boundary
from jgrpo.training.setup.grpo import RunSetup
from jgrpo.training.weights.pretrained import Pretrained
from jgrpo.workdir.checkpoints import Checkpoints, Progress
from jgrpo.workdir.history import History
from jgrpo.workdir.kept import parent_of
from jgrpo.workdir.lines import line_of
from jgrpo.workdir.ranking import Ranking
from jgrpo.workdir.resume import (
    check_branch,
    check_resume,
    evaluates_alike,
    ranks_alike,
    report_changes,
    stop_holds,
    training_changes,
)


@dataclasses.dataclass
class Starter:
    """Returns a run's first `Boundary`, and brings its batch source and ranking to that point."""

    setup: RunSetup
    workdir: Path
    cadence: Cadence
    ranking: Ranking
    identity: Progress

    def __post_init__(self) -> None:
        setup, self._source = self.setup, self.cadence.source
        self._optimizer, self._layout = setup.algorithm.optimizer, setup.model.layout
        self._shapes = state_shapes(self._optimizer, setup.trained_shapes, self._layout)

    def afresh(self, pretrained: Pretrained) -> Boundary:
        self.cadence.check_length(0)
        return Boundary(0, self._new_state(pretrained.trained()), self._source.get_state(), {})

    def resume(self, checkpoints: Checkpoints, holder: str) -> tuple[Boundary, Progress] | None:
        """Also returns the checkpoint's progress record. Errors name `holder` as its folder."""
        check = functools.partial(check_resume, current=self.identity, holder=holder)
        if not (newest := checkpoints.restore_newest(self._shapes, check)):
            return None
        step, state, saved = newest
        self._continue_data(step, saved)
        log.info("resuming after step %d", step)
        self._restore_stops(step, saved)
        if self.cadence.is_finished(step):
            if not self.cadence.is_stopped:
                log.info("that was its last: for more, raise num_steps or choose a new workdir")
            if unused := sorted(training_changes(saved, self.identity["config"])):
                log.warning("no step is left to train, so %s changed nothing", ", ".join(unused))
        stream, metrics = self._source.get_state(), saved.get("metrics", {})
        return Boundary(step, state, stream, metrics, _loss_scale_in(saved)), saved

    def branch(self, own: Checkpoints) -> tuple[Boundary, Progress]:
        """Copies what `branch` asks for into `own`, as the parent may remove its step any time."""
        config, identity = self.cadence.config.branch, self.identity
        parent = parent_of(config)
        check_branch(saved := parent.progress, identity, config)
        taken = ["weights", *["optimizer's state"] * config.optimizer]
        taken += ["place in the data"] * config.data
        log.info("from step %d of %s, taking its %s", parent.step, config.workdir, ", ".join(taken))
        if config.data:
            step = parent.step
            self._continue_data(step, saved | {"workdir": identity["workdir"]})
            if self.cadence.is_finished(step):
                raise InputError(f"branch.data counts on from step {step}, so raise num_steps")
            history = History.of(max(step, 1), saved).continued(step, saved, identity)
        else:
            self.cadence.check_length(step := 0)
            self._warn_of_new_start(saved)
            history = History.of(1, identity)
        origin = str(parent.checkpoints.folder), parent.step, saved
        history = history.branched(*origin, optimizer=config.optimizer, data=config.data)

        params = parent.arrays("params", self._shapes.params)
        if config.optimizer:
            state = TrainState(params, parent.arrays("moments", self._shapes.moments))
        else:
            state = self._new_state(params)
        scale = _loss_scale_in(saved) if config.optimizer else None
        start = Boundary(step, state, self._source.get_state(), {}, scale)
        progress = identity | {"stream": start.stream, "history": dataclasses.asdict(history)}
        progress |= {"loss_scale": scale._asdict()} if scale else {}
        own.save(step, state, progress)
        own.wait()
        return start, progress

    def _new_state(self, params: Params) -> TrainState:
        return init_state(self._optimizer, params, self._layout)

    def _continue_data(self, step: int, saved: Progress) -> None:
        self._source.set_state(saved["stream"])
        if report_changes(saved, self.identity):
            self._source.forget_responses()
        self.cadence.check_length(step)

    def _restore_stops(self, step: int, saved: Progress) -> None:
        """Reads the step's line too, since its evaluation may have come after its save."""
        has_callbacks = bool(self.setup.algorithm.callbacks)
        line = {}
        if has_callbacks or self.ranking.is_on:
            line = hosts.from_leader(lambda: line_of(self.workdir, step))
        is_same_metric = ranks_alike(saved, self.identity)
        if is_same_metric:
            self.ranking.restore(saved, line)
        was_stopped = has_callbacks and STOPPED in (line or saved.get("metrics", {}))
        is_held = was_stopped and stop_holds(saved, self.identity)
        self.cadence.is_stopped = is_held or self.ranking.is_out_of_patience
        # A finished run evaluates nothing more, so its ranking and its export stay as they are.
        is_comparable = self.cadence.is_finished(step) or evaluates_alike(saved, self.identity)
        if not (is_same_metric and is_comparable):
            self.ranking.restart(saved)

    def _warn_of_new_start(self, parent: Progress) -> None:
        if self.setup.algorithm.needs_reference:
            log.warning(
                "the loss's reference is model.name, and not the weights that this branch starts "
                "from; to stay near those, export that step and use it as model.name"
            )
        for name in "chat_template", "system_prompt":
            if (parent.get(name) or "") != (self.identity[name] or ""):
                log.warning("the parent was trained with another %s", name.replace("_", " "))


def _loss_scale_in(saved: Progress) -> LossScale | None:
    return LossScale(**saved["loss_scale"]) if "loss_scale" in saved else None
