"""GRPO training: its batch source (prompts or Atropos) and its learner, in the shared loop."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jgrpo.batching.packing import Group, Sample
from jgrpo.config.idle import warn_of_idle_settings
from jgrpo.config.schema import Config
from jgrpo.data.iterator import PromptIterator
from jgrpo.engines.native.engine import NativeEngine
from jgrpo.learner.descent import Descent
from jgrpo.learner.held_out import HeldOut
from jgrpo.learner.optimizer import TrainState
from jgrpo.learner.teacher import Teacher
from jgrpo.learner.throughput import Meter
from jgrpo.learner.update import Updater
from jgrpo.models.decoder import Params
from jgrpo.rollout.batch_source import BatchSource, Rollouts
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.curriculum import Curriculum
from jgrpo.rollout.filtering import Filter
from jgrpo.rollout.metrics import Metrics
from jgrpo.rollout.scored import ScoredGroup, by_source
from jgrpo.rollout.stream import Stream
from jgrpo.system import InputError, hosts, log
from jgrpo.training import console
from jgrpo.training.builder import Builder, warn_of_idle_keys
from jgrpo.training.cadence import epochs_of
from jgrpo.training.engine_builder import make_sampler
from jgrpo.training.run import run_to_end
from jgrpo.training.setup.grpo import GrpoSetup, make_setup
from jgrpo.training.setup.pins import pinned
from jgrpo.training.setup.programs import Call, sampling_calls, update_calls
from jgrpo.training.setup.residents import residents_of, samplings_of
from jgrpo.training.weights.pretrained import Pretrained
from jgrpo.training.weights.snapshot import Snapshot
from jgrpo.workdir.records import TraceLog


def train(config: Config, workdir: Path) -> Snapshot:
    """Trains, or resumes from the workdir's newest checkpoint, and exports the result."""
    warn_of_idle_settings(config)
    config = pinned(config, workdir)
    setup = hosts.together(lambda: make_setup(config, jax.devices()))
    if setup.has_jetons:
        log.warning(
            "model.name comes from jeton training, whose mask and prompts GRPO does not use"
        )
    warn_of_idle_keys(config, setup.train, setup.held_out)
    return run_to_end(config, setup, workdir, GrpoBuilder)


class _Learner(NamedTuple):
    config: Config
    updater: Updater
    traces: TraceLog
    meter: Meter
    teacher: Teacher | None
    held_out: HeldOut | None  # For the KL to the teacher.

    @property
    def descent(self) -> Descent:
        return self.updater.descent

    def learn(
        self, state: TrainState, batch: Rollouts, step: int, rate: float
    ) -> tuple[TrainState, Metrics]:
        config, started = self.config, time.perf_counter()
        rng = np.random.default_rng([config.seed, step])
        state, metrics = self.updater.update(state, batch.groups, rate, rng)
        seconds = time.perf_counter() - started

        if config.traces.enabled:
            self.traces.write(step, batch.verdicts)
        if not config.data.eval and step % 10 == 1:
            console.show_samples([v.scored for v in batch.verdicts[: config.console.samples]])
        computed = self.updater.computed(batch.groups)
        rates = self.meter.rates(computed, seconds / config.trainer.epochs)
        return state, metrics | batch.metrics | rates | {"time/update": seconds}

    def evaluate(self, params: Params, groups: Sequence[ScoredGroup]) -> Metrics:
        if not (self.teacher and self.held_out):
            return {}
        sources = {name: list(map(_drawn, own)) for name, own in by_source(groups).items()}
        return self.held_out.teacher_kl(params, self.teacher, sources)

    def summary(self, metrics: Metrics) -> str:
        parts = [f"reward {metrics['reward/mean']:.3f}"] * (not self.config.reward.is_absent)
        parts += (
            [f"KL to the teacher {metrics['teacher/kl']:.3f}"] if "teacher/kl" in metrics else []
        )
        parts += [f"length {metrics['response/mean_length']:.1f}"]
        return ", ".join([*parts, f"grad norm {metrics['grad_norm']:.2f}"])


def _drawn(group: ScoredGroup) -> Group:
    """A held-out group's responses, masked to the tokens that the model drew."""
    samples = [Sample(r.tokens, r.logprobs, 0.0, r.mask) for r in group.responses if r.tokens]
    return Group(group.problem.tokens, samples)


class GrpoBuilder(Builder[GrpoSetup]):
    def source(self) -> BatchSource:
        if not self.config.atropos.url:
            return self._stream()
        from jgrpo.training.kinds import atropos  # Other runs need not import its HTTP libraries.

        return atropos.stream_for(self, self._filter())

    def _stream(self) -> Stream:
        config, stream, problems = self.config, self.config.stream, self.setup.train
        collector = Collector(
            make_sampler(self.engine, self.tools, self.setup.sampling, config.seed),
            self.scorer("training", problems),
            max_staleness=config.lag if stream.max_staleness is None else stream.max_staleness,
            inflight_updates=stream.inflight_updates,
        )
        if problems.ladders and stream.no_resampling_pass_rate is not None:
            raise InputError("a curriculum cannot be combined with stream.no_resampling_pass_rate")
        prompts = PromptIterator(
            range(problems.epoch_size),
            seed=config.seed,
            epochs=epochs_of(config),
            group_size=config.rollout.group_size,
        )
        return Stream(
            problems,
            prompts,
            collector,
            self._filter(),
            stream,
            prompts_per_step=config.rollout.prompts_per_step,
            curriculum=Curriculum(problems, config.curriculum),
        )

    def _filter(self) -> Filter:
        config = self.config
        return Filter(
            self.setup.algorithm.estimator,
            config.drops_equal_rewards,
            config.stream.mask_truncated_completions,
            config.tools.mask_output,
            config.reward.format_bonus,
            needs_reward=not config.teacher.name,
            progress_weight=config.reward.progress_weight,
            progress_discount=config.reward.progress_discount,
        )

    def programs(self, pretrained: Pretrained) -> Iterator[Call]:
        reference = self.setup.model.layout.describe_params(pretrained.reference or {})
        residents = residents_of(self.config, self.setup)._replace(reference=reference)
        if isinstance(self.engine, NativeEngine):
            for sampling in reversed(samplings_of(self.config, self.setup).values()):
                yield from sampling_calls(self.engine.model, sampling, residents.params)
        # An accelerator would idle for a minute when a short micro-batch first came up.
        is_early = self.setup.model.layout.device.platform != "cpu"
        yield from update_calls(self.setup, residents, self.config.trainer, every_length=is_early)

    def learner(self, pretrained: Pretrained, steps_done: int) -> _Learner:
        config, setup = self.config, self.setup
        teacher = held_out = None
        if policy := setup.teacher_policy:
            teacher = Teacher(policy, pretrained.teacher, config.teacher)
        if teacher and setup.eval_sampling:
            longest = setup.held_out.longest + setup.eval_sampling.max_new_tokens
            held_out = HeldOut(setup.policy, max(setup.pack_length, longest), setup.microbatch_rows)
        updater = Updater(
            setup.policy,
            setup.algorithm.objective,
            setup.algorithm.optimizer,
            config.trainer,
            pack_length=setup.pack_length,
            frozen=pretrained.frozen,
            reference=pretrained.reference,
            teacher=teacher,
        )
        traces = TraceLog(self.workdir, steps_done, config.model.name)
        meter = Meter(setup.model, setup.trained_shapes)
        return _Learner(config, updater, traces, meter, teacher, held_out)
