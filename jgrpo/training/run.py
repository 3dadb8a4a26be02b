"""A run from start to end: build its parts, start or resume, train, and export."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from jgrpo.config.keys import replace_keys
from jgrpo.config.recorded import settings_of
from jgrpo.config.schema import Config
from jgrpo.learner.optimizer import init_state, state_shapes
from jgrpo.reporting import dashboards, inline, symptoms
from jgrpo.system import RunError, hosts, interrupts, log, runtime
from jgrpo.system.errors import require_extra
from jgrpo.training.builder import Builder, Setup
from jgrpo.training.cadence import Cadence, check_length, last_step
from jgrpo.training.callbacks import STOPPED, Callbacks
from jgrpo.training.console import ProgressBar
from jgrpo.training.identity import check_hosts_agree, identity_of
from jgrpo.training.loop import train_steps
from jgrpo.training.recorder import Boundary, Recorder
from jgrpo.training.setup.model import on_devices
from jgrpo.training.setup.out_of_memory import check_capacity
from jgrpo.training.weights.pretrained import Pretrained
from jgrpo.training.weights.snapshot import Snapshot
from jgrpo.workdir.checkpoints import Progress
from jgrpo.workdir.history import History, SettingsLog, check_for_updates
from jgrpo.workdir.lines import Watcher, read_metrics
from jgrpo.workdir.ownership import claim, open_checkpoints
from jgrpo.workdir.records import MetricsLog
from jgrpo.workdir.resume import check_resume, report_changes, stop_holds, training_changes


def run_to_end(
    config: Config, setup: Setup, workdir: Path, kind: type[Builder[Setup]], remedy: str
) -> Snapshot:
    """Trains with the parts that `kind` builds, and exports. `remedy` is out-of-memory advice."""
    if config.wandb.project:
        hosts.from_leader(lambda: require_extra("wandb", "wandb", "wandb.project"))
    check_hosts_agree(config, setup)
    hosts.together(lambda: check_capacity(config, setup, remedy))
    setup = on_devices(config, setup, setup.pack_length)
    with runtime.explaining_memory(remedy), contextlib.ExitStack() as resources:
        return _Run(kind(config, setup, workdir, resources)).complete()


class _Run:
    """A run in its workdir. Weights load after the parts are built, so bad input fails early."""

    def __init__(self, builder: Builder) -> None:
        config, workdir, resources = builder.config, builder.workdir, builder.resources
        self.builder, self.source, self.evaluation = builder, builder.source(), builder.evaluation()
        hosts.hold(resources, lambda: claim(workdir))
        self.checkpoints, self.origin, is_branch = open_checkpoints(
            config.checkpoint, settings_of(config), workdir, resources
        )
        self.config = replace_keys(config, {"checkpoint.dir": ""}) if is_branch else config
        self.setup, self.workdir, self.resources = builder.setup, workdir, resources
        self.cadence = Cadence(self.config, self.setup.epoch, self.source, bool(self.evaluation))
        self._holder = config.checkpoint.dir or str(workdir.resolve())

    def complete(self) -> Snapshot:
        config, setup, workdir = self.config, self.setup, self.workdir
        pretrained = Pretrained(config, setup, needs_reference=setup.algorithm.needs_reference)
        identity = identity_of(config, setup, workdir) | pretrained.checksums
        start, saved = self._resume(identity) or self._start(pretrained, identity)
        settings = self._record_start(start, saved, identity)
        end = self._train(start, pretrained, identity, settings)
        if self.cadence.is_stopped:
            log.info(
                "a callback stopped the run after step %d; to go on, edit or remove that function, "
                "or raise num_steps",
                end.step,
            )
        if shortage := self.source.shortage():
            log.info("%s", shortage)
        if end.step == start.step:  # Nothing new was trained, so keep the checkpoint's fields.
            setup = dataclasses.replace(setup, export_fields=saved.get("export_fields", {}))
        snapshot = Snapshot(setup, str(identity["model"]), end.state.params, pretrained.frozen)
        if end.step:
            is_untrained = not end.state.moments.count
            hosts.from_leader(lambda: check_for_updates(workdir, settings.history, is_untrained))
            self._export(snapshot, end.step)
            settings.note_export(end.step)
        return snapshot

    def _record_start(self, start: Boundary, saved: Progress, identity: Progress) -> SettingsLog:
        """Writes the settings, the lease and a branch's first checkpoint, once all checks pass."""
        is_new_branch = self.origin is not self.checkpoints
        history = History.of(max(start.step, 1), saved)
        if is_new_branch:
            history = history.branched(str(self.origin.folder), start.step)
            saved = saved | {"workdir": identity["workdir"], "history": dataclasses.asdict(history)}
        if not self._is_finished(start.step):
            history = history.continued(start.step, saved, identity)
        settings = SettingsLog(self.workdir, history, start.step, saved, identity)
        if self.config.checkpoint.dir:
            hosts.from_leader(lambda: self.checkpoints.lease.take(self.workdir))
        if is_new_branch:  # The other run may remove its copy at any time.
            self.checkpoints.save(start.step, start.state, saved)
            self.checkpoints.wait()
        return settings

    def _train(
        self, start: Boundary, pretrained: Pretrained, identity: Progress, settings: SettingsLog
    ) -> Boundary:
        engine, learner = self.builder.engine, self.builder.learner(pretrained, start.step)
        recorder = Recorder(
            cadence=self.cadence,
            learner=learner,
            evaluation=self.evaluation,
            callbacks=Callbacks(self.setup.algorithm.callbacks),
            checkpoints=self.checkpoints,
            identity=identity | {"history": dataclasses.asdict(settings.history)},
            metrics=self._metrics(start.step),
            settings=settings,
            bar=ProgressBar(start.step, self.cadence.last_step(start.step)),
            workdir=self.workdir,
        )
        with interrupts.watching(), contextlib.closing(recorder.bar):
            end = train_steps(start, self.source, learner, engine, self.cadence, recorder)
            self.checkpoints.wait()
        return end

    def _metrics(self, done: int) -> MetricsLog:
        metrics = MetricsLog(self.workdir, done or -1)
        hosts.from_leader(lambda: metrics.watchers.extend(self._watchers(metrics.last_step + 1)))
        return metrics

    def _watchers(self, next_step: int) -> Iterator[Watcher]:
        """Starts the callbacks that receive each line of metrics: warnings and dashboards."""
        config, workdir, start = self.config, self.workdir, self.resources.enter_context
        yield symptoms.warner(read_metrics(workdir))
        if config.tensorboard.enabled:
            yield start(dashboards.tensorboard(workdir / "tensorboard", next_step))
        if config.wandb.project:
            yield start(dashboards.weights_and_biases(config.wandb, workdir, settings_of(config)))
        if inline.is_in_a_notebook():
            yield start(inline.live_curves(read_metrics(workdir)))

    def _resume(self, identity: Progress) -> tuple[Boundary, Progress] | None:
        check = functools.partial(check_resume, current=identity, holder=self._holder)
        setup = self.setup
        shapes = state_shapes(setup.algorithm.optimizer, setup.trained_shapes, setup.model.layout)
        if not (newest := self.origin.restore_newest(shapes, check)):
            return None
        step, state, saved = newest
        self.source.set_state(saved["stream"])
        if report_changes(saved, identity):
            self.source.forget_responses()
        self._check_length(step)
        log.info("resuming after step %d", step)
        self.cadence.is_stopped = stop_holds(saved, identity) and self._was_stopped(step, saved)
        if self._is_finished(step):
            if not self.cadence.is_stopped:
                log.info("that was its last: for more, raise num_steps or choose a new workdir")
            if unused := sorted(training_changes(saved, identity["config"])):
                log.warning("no step is left to train, so %s changed nothing", ", ".join(unused))
        return Boundary(step, state, self.source.get_state(), saved.get("metrics", {})), saved

    def _was_stopped(self, step: int, saved: Progress) -> bool:
        """Looks in the step's line too, since an evaluation's callbacks run after the save."""
        if not self.setup.algorithm.callbacks:
            return False
        lines = (line for line in read_metrics(self.workdir) if line["step"] == step)
        return STOPPED in hosts.from_leader(lambda: next(lines, saved.get("metrics", {})))

    def _start(self, pretrained: Pretrained, identity: Progress) -> tuple[Boundary, Progress]:
        self._check_length(0)
        optimizer, layout = self.setup.algorithm.optimizer, self.setup.model.layout
        state = init_state(optimizer, pretrained.trained(), layout)
        return Boundary(0, state, self.source.get_state(), {}), identity

    def _is_finished(self, done: int) -> bool:
        last = last_step(self.config, self.setup.epoch, done, self.source.position)
        return self.cadence.is_stopped or done >= last

    def _check_length(self, done: int) -> None:
        # Counts the prompts drawn, not just those used: prompts in flight must fit in the run too.
        last = last_step(self.config, self.setup.epoch, done, self.source.drawn)
        check_length(self.config, last, done)
        if (step := self.config.profile.step) and not done < step <= last:
            log.warning("profile.step has no effect: this runs from step %d to %d", done + 1, last)

    def _export(self, snapshot: Snapshot, step: int) -> None:
        settings, target = self.config.export, self.workdir / "export"
        try:
            snapshot.export(settings, target)
        except RunError as error:
            raise RunError(f"{error}. The checkpoint is whole") from error
        log.info("done: the %s after step %d is in %s", settings.format, step, target)
