"""A run from start to end: its parts are built, it starts or resumes, and it is exported."""

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import safetensors
from jax.sharding import Mesh

from jgrpo import interrupts, runtime
from jgrpo.config.schema import Config
from jgrpo.config.validation import idle_settings
from jgrpo.data.iterator import PromptIterator
from jgrpo.data.mixture import Mixture
from jgrpo.errors import InputError, RunError
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hub import model_folder
from jgrpo.models.weights import export_model, load_params, narrow_params, param_shapes
from jgrpo.rollout.collector import Collector
from jgrpo.rollout.decoding import Sampling
from jgrpo.rollout.filtering import Filter
from jgrpo.rollout.native import NativeEngine
from jgrpo.rollout.scoring import Scorer
from jgrpo.rollout.stream import Stream
from jgrpo.training import workdir as workdirs
from jgrpo.training.checkpoints import Checkpoints, checkpoint_folder
from jgrpo.training.checksums import array_checksum
from jgrpo.training.evaluation import Evaluation
from jgrpo.training.gradient import Policy
from jgrpo.training.loop import Boundary, Loop
from jgrpo.training.methods import method_of, objective_of
from jgrpo.training.optimizer import init_state
from jgrpo.training.plan import Plan, check_length, epochs_of, last_step, make_plan
from jgrpo.training.records import MetricsLog, TraceLog
from jgrpo.training.update import Updater

log = logging.getLogger(__name__)


def train(config: Config, workdir: Path, mesh: Mesh | None = None) -> None:
    """Trains, or resumes from the workdir's newest checkpoint, and exports the result."""
    for line in idle_settings(config):
        log.warning("%s", line)
    with contextlib.ExitStack() as resources:
        run = _Run(config, make_plan(config), mesh or runtime.make_mesh(), resources)
        resources.enter_context(workdirs.claim(workdir))
        run.complete(workdir)


class _Run:
    """Builds the loop's parts, the weights last, so that bad input fails early."""

    def __init__(
        self, config: Config, plan: Plan, mesh: Mesh, resources: contextlib.ExitStack
    ) -> None:
        self.config, self.plan, self.mesh, self.resources = config, plan, mesh, resources
        dtype = runtime.compute_dtype(config.model.dtype)
        self.model = Decoder(
            plan.architecture, dtype, runtime.attention_dtype(dtype), config.trainer.remat
        )
        log.info(
            "model: %s, in %s on %s", config.model.name, dtype, mesh.devices.flat[0].device_kind
        )
        if jax.device_count() > mesh.size:
            log.warning("using %d of the %d devices", mesh.size, jax.device_count())

        self.engine = NativeEngine(self.model, plan.tokenizer, mesh, stop=config.rollout.stop)
        self.stream = self._stream()
        self.evaluation = self._evaluation(plan.eval_sampling) if plan.eval_sampling else None

    def complete(self, workdir: Path) -> None:
        config, plan = self.config, self.plan
        checkpoints = self._checkpoints(workdir)
        reference, checksum = self._reference() if config.loss.kl_coef else (None, None)
        identity = workdirs.identity(config, plan, workdir, checksum)
        start = self._resume(checkpoints, identity, workdir) or self._start()
        workdirs.write_config(workdir, config)

        loop = Loop(
            config=config,
            num_problems=len(plan.train),
            engine=self.engine,
            stream=self.stream,
            updater=self._updater(reference),
            evaluation=self.evaluation,
            checkpoints=checkpoints,
            identity=identity,
            metrics=MetricsLog(workdir, start.step or -1),
            traces=TraceLog(workdir, start.step, config.model.name),
        )
        with interrupts.watching():
            end = loop.run(start)
        if self.stream.is_exhausted and (shortage := self.stream.prompts.shortage()):
            log.info("%s: each reached stream.no_resampling_pass_rate", shortage)
        if end.step:
            self._export(end, workdir / "export")

    def _checkpoints(self, workdir: Path) -> Checkpoints:
        settings = self.config.checkpoint
        folder = checkpoint_folder(workdir, settings.dir)
        if settings.dir and not settings.dir.startswith("gs://"):
            local, own = Path(folder), workdir.resolve()
            if local == own or local.is_relative_to(own / "export"):
                raise InputError(f"checkpoint.dir must be a folder of its own, unlike {local}")
            self.resources.enter_context(workdirs.lock(local))
        checkpoints = Checkpoints(folder, settings.keep)
        self.resources.callback(checkpoints.close)
        workdirs.check_checkpoints(workdir, self.config, checkpoints.steps())
        return checkpoints

    def _resume(
        self, checkpoints: Checkpoints, identity: dict[str, Any], workdir: Path
    ) -> Boundary | None:
        check = functools.partial(workdirs.check_resume, current=identity, workdir=workdir)
        sharding = runtime.replicated(self.mesh)
        if not (newest := checkpoints.restore_newest(param_shapes(self.model), sharding, check)):
            return None
        step, state, saved = newest
        self.stream.set_state(saved["stream"])
        if workdirs.report_changes(saved, identity):
            self.stream.forget_responses()
        self._check_length(step)
        log.info("resuming after step %d", step)
        return Boundary(step, state, self.stream.get_state(), saved.get("metrics", {}))

    def _start(self) -> Boundary:
        self._check_length(0)
        state = jax.device_put(init_state(self._pretrained()), runtime.replicated(self.mesh))
        return Boundary(0, state, self.stream.get_state(), {})

    def _check_length(self, done: int) -> None:
        # By the prompts drawn, not those used: the ones in flight must be within the run too.
        drawn = self.stream.prompts.position
        check_length(self.config, last_step(self.config, len(self.plan.train), done, drawn), done)

    def _export(self, end: Boundary, target: Path) -> None:
        plan, dtype = self.plan, self.config.export.dtype
        plan.tokenizer.use_template(plan.chat_template)
        try:
            export_model(end.state.params, plan.folder, target, dtype, tokenizer=plan.tokenizer)
        except (OSError, safetensors.SafetensorError) as error:
            raise RunError(f"cannot write {target}: {error}. The checkpoint is whole") from error
        log.info("done: the model after step %d is in %s", end.step, target)

    def _pretrained(self) -> Params:
        folder = model_folder(self.config.model.name, weights=True)
        return load_params(folder, self.model, runtime.replicated(self.mesh))

    def _stream(self) -> Stream:
        config, own, problems = self.config, self.config.stream, self.plan.train
        collector = Collector(
            self.engine.sampler(self.plan.sampling, config.seed),
            self._scorer("training", problems),
            max_staleness=own.async_steps if own.max_staleness is None else own.max_staleness,
            inflight_updates=own.inflight_updates,
        )
        prompts = PromptIterator(
            problems,
            seed=config.seed,
            epochs=epochs_of(config),
            group_size=config.rollout.group_size,
        )
        group_filter = Filter(
            method_of(config.loss).advantages,
            own.filter_equal_rewards,
            own.mask_truncated_completions,
        )
        size = config.rollout.prompts_per_step
        return Stream(problems, prompts, collector, group_filter, own, prompts_per_step=size)

    def _evaluation(self, sampling: Sampling) -> Evaluation:
        seed, problems = self.config.seed ^ 2**31, self.plan.held_out  # Not the seed of training.
        sampler, scorer = self.engine.sampler(sampling, seed), self._scorer("held-out", problems)
        collector = Collector(sampler, scorer, max_staleness=0, inflight_updates=False)
        shuffle_seed = seed if self.config.eval.shuffle else None
        return Evaluation(problems, collector, sampling.group_size, shuffle_seed)

    def _scorer(self, role: str, problems: Mixture) -> Scorer:
        scorer = Scorer(self.config.reward, list(problems.columns), problems.verifiers)
        self.resources.callback(scorer.close)
        parts = ", ".join(f"{len(part.rows)} of {part.source.name}" for part in problems.parts)
        log.info("%s problems: %s; scored by %s", role, parts, scorer.name)
        return scorer

    def _reference(self) -> tuple[Params, str]:
        """The KL term's weights, and their checksum."""
        params = self._pretrained()
        return narrow_params(params, self.model.dtype), array_checksum(params)

    def _updater(self, reference: Params | None) -> Updater:
        config = self.config
        return Updater(
            Policy(self.model, self.plan.sampling.distribution, config.trainer.logit_chunk),
            objective_of(
                config.loss, config.rollout.max_new_tokens, is_async=config.stream.async_steps > 0
            ),
            config.optimizer,
            config.trainer,
            self.mesh,
            pack_length=self.plan.pack_length,
            reference=reference,
        )
