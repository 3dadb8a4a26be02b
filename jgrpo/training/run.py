"""A run from start to end: build its parts, start or resume, train, and export."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from jgrpo.config.keys import replace_keys
from jgrpo.config.recorded import settings_of
from jgrpo.config.schema import Config
from jgrpo.models.kernel_check import with_checked_kernel
from jgrpo.reporting import dashboards, inline, symptoms
from jgrpo.system import RunError, hosts, interrupts, log, runtime
from jgrpo.system.errors import require_extra
from jgrpo.training.builder import Builder, Setup
from jgrpo.training.cadence import Cadence
from jgrpo.training.callbacks import Callbacks
from jgrpo.training.console import ProgressBar
from jgrpo.training.identity import check_hosts_agree, identity_of
from jgrpo.training.loop import train_steps
from jgrpo.training.recorder import Boundary, Recorder
from jgrpo.training.setup.grpo import GrpoSetup
from jgrpo.training.setup.model import on_devices
from jgrpo.training.setup.out_of_memory import advice, check_capacity
from jgrpo.training.setup.sizes import fitted
from jgrpo.training.setup.warm_up import compiling
from jgrpo.training.start import Starter
from jgrpo.training.weights.pretrained import Pretrained
from jgrpo.training.weights.snapshot import Snapshot
from jgrpo.workdir.checkpoints import Progress
from jgrpo.workdir.history import History, SettingsLog, check_for_updates
from jgrpo.workdir.kept import KeptStep
from jgrpo.workdir.lines import Watcher, read_metrics
from jgrpo.workdir.ownership import claim, open_checkpoints
from jgrpo.workdir.ranking import Ranking
from jgrpo.workdir.records import MetricsLog


def run_to_end(config: Config, setup: Setup, workdir: Path, kind: type[Builder[Setup]]) -> Snapshot:
    """Trains with the parts that `kind` builds, and exports."""
    if config.wandb.project:
        hosts.from_leader(lambda: require_extra("wandb", "wandb", "wandb.project"))
    check_hosts_agree(config, setup)
    config, setup = fitted(config, on_devices(config, setup, setup.pack_length))
    remedy = advice(config, setup)
    if isinstance(setup, GrpoSetup):
        remedy += "\npython -m jgrpo.plan, with the same flags, shows the sizes."
    hosts.together(lambda: check_capacity(config, setup, remedy))
    if setup.teacher:
        log.info("teacher: %s", config.teacher.name)
        teacher = with_checked_kernel(setup.teacher, setup.pack_length)
        setup = dataclasses.replace(setup, teacher=teacher)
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
        self.cadence = Cadence(
            self.config, self.setup.epoch, self.source, bool(self.setup.held_out)
        )
        self.ranking = Ranking(config.best)
        self._holder = config.checkpoint.dir or str(workdir.resolve())

    def complete(self) -> Snapshot:
        config, setup, workdir = self.config, self.setup, self.workdir
        pretrained = Pretrained(config, setup, needs_reference=setup.algorithm.needs_reference)
        if setup.teacher:
            pretrained.load_teacher(setup.teacher)
        identity = identity_of(config, setup, workdir) | pretrained.checksums
        starter = Starter(setup, workdir, self.cadence, self.ranking, identity)
        if resumed := starter.resume(self.origin, self._holder):
            start, saved = resumed
        elif config.branch.workdir:
            start, saved = starter.branch(self.checkpoints)
        else:
            start, saved = starter.afresh(pretrained), identity
        settings = self._record_start(start, saved, identity)
        end = self._train(start, pretrained, identity, settings)
        self._explain_end(end.step)
        if end.step == start.step:  # Nothing new was trained, so keep the checkpoint's fields.
            setup = dataclasses.replace(setup, export_fields=saved.get("export_fields", {}))
        snapshot = Snapshot(setup, str(identity["model"]), end.state.params, pretrained.frozen)
        if end.step:
            is_untrained = not end.state.moments.count
            hosts.from_leader(lambda: check_for_updates(workdir, settings.history, is_untrained))
            step, snapshot = self._chosen(end.step, snapshot)
            self._export(snapshot, step)
            settings.note_export(step, end.step)
        return snapshot

    def _record_start(self, start: Boundary, saved: Progress, identity: Progress) -> SettingsLog:
        """Writes the settings and the lease, and copies a checkpoint that is another run's."""
        is_borrowed = self.origin is not self.checkpoints
        history = History.of(max(start.step, 1), saved)
        if is_borrowed:
            history = history.branched(str(self.origin.folder), start.step, saved)
            saved = saved | {"workdir": identity["workdir"], "history": dataclasses.asdict(history)}
        if not self.cadence.is_finished(start.step):
            history = history.continued(start.step, saved, identity)
        settings = SettingsLog(self.workdir, history, start.step, saved, identity)
        if self.config.checkpoint.dir:
            hosts.from_leader(lambda: self.checkpoints.lease.take(self.workdir))
        if is_borrowed:  # The other run may remove its copy at any time.
            self.checkpoints.save(start.step, start.state, saved)
            self.checkpoints.wait()
        return settings

    def _train(
        self, start: Boundary, pretrained: Pretrained, identity: Progress, settings: SettingsLog
    ) -> Boundary:
        engine, learner = self.builder.engine, self.builder.learner(pretrained, start.step)
        programs = () if self.cadence.is_finished(start.step) else self.builder.programs(pretrained)
        recorder = Recorder(
            cadence=self.cadence,
            learner=learner,
            evaluation=self.evaluation,
            callbacks=Callbacks(self.setup.algorithm.callbacks),
            ranking=self.ranking,
            checkpoints=self.checkpoints,
            identity=identity | {"history": dataclasses.asdict(settings.history)},
            metrics=self._metrics(start.step),
            settings=settings,
            bar=ProgressBar(start.step, self.cadence.last_step(start.step)),
            workdir=self.workdir,
        )
        warm_up = compiling(programs, self.setup.model.layout.device)
        with interrupts.watching(), contextlib.closing(recorder.bar), warm_up:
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

    def _explain_end(self, step: int) -> None:
        if self.ranking.is_out_of_patience:
            log.info(
                "%d evaluations in a row gave no gain in %s, so the run ended after step %d; to "
                "go on, raise best.patience",
                *(self.config.best.patience, self.config.best.metric, step),
            )
        elif self.cadence.is_stopped:
            log.info(
                "a callback stopped the run after step %d; to go on, edit or remove that function, "
                "or raise num_steps",
                step,
            )
        if shortage := self.source.shortage():
            log.info("%s", shortage)

    def _chosen(self, last: int, snapshot: Snapshot) -> tuple[int, Snapshot]:
        """Returns the step to export, and its weights. `snapshot` has those of the `last` step."""
        best = self.ranking.announce(self.checkpoints.steps())
        if best is None or best == last or not self.config.best.export:
            return last, snapshot
        kept = KeptStep(self.checkpoints, best, self.checkpoints.progress(best))
        return best, snapshot._replace(trained=kept.arrays("params", self.setup.trained_shapes))

    def _export(self, snapshot: Snapshot, step: int) -> None:
        settings, target = self.config.export, self.workdir / "export"
        try:
            snapshot.export(settings, target)
        except RunError as error:
            raise RunError(f"{error}. The checkpoint is whole") from error
        log.info("done: the %s after step %d is in %s", settings.format, step, target)
