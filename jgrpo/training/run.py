"""A run from start to end: its parts are built, it starts or resumes, and it is exported."""

import contextlib
import logging
from pathlib import Path

import jax
from jax.sharding import Mesh

from jgrpo import runtime
from jgrpo.config.schema import Config
from jgrpo.config.validation import idle_settings
from jgrpo.data.iterator import PromptIterator
from jgrpo.data.mixture import Mixture
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hub import model_folder
from jgrpo.models.weights import export_model, load_params, narrow_params, param_shapes
from jgrpo.rollout.decoding import Sampling
from jgrpo.rollout.native import NativeEngine
from jgrpo.rollout.scoring import Scorer
from jgrpo.rollout.stream import Stream
from jgrpo.training import workdir as workdirs
from jgrpo.training.checkpoints import Checkpoints
from jgrpo.training.evaluation import Evaluation
from jgrpo.training.gradient import Policy
from jgrpo.training.loop import Loop
from jgrpo.training.methods import method_of, objective_of
from jgrpo.training.optimizer import TrainState, init_state
from jgrpo.training.plan import Plan, epochs_of, last_step, make_plan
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

        self.stream = Stream(
            PromptIterator(
                plan.train,
                seed=config.seed,
                epochs=epochs_of(config),
                group_size=config.rollout.group_size,
            ),
            self._engine(plan.sampling),
            self._scorer("training", plan.train),
            prompts_per_step=config.rollout.prompts_per_step,
            advantages=method_of(config.loss).advantages,
            filter_equal_rewards=config.stream.filter_equal_rewards,
        )
        self.evaluation = None
        if plan.eval_sampling:
            scorer = self._scorer("held-out", plan.held_out)
            self.evaluation = Evaluation(plan.held_out, self._engine(plan.eval_sampling), scorer)

    def complete(self, workdir: Path) -> None:
        config, plan = self.config, self.plan
        checkpoints = Checkpoints(workdir, config.checkpoint.keep)
        self.resources.callback(checkpoints.close)
        identity = workdirs.identity(config, plan)
        done = max(checkpoints.steps(), default=0)
        if done:
            saved = checkpoints.progress(done)
            workdirs.check_resume(saved, identity, workdir)
            self.stream.set_state(saved["stream"])
        num_steps = last_step(config, len(plan.train), done, self.stream.prompts.drawn)
        state = self._initial_state(checkpoints, done)
        workdirs.write_config(workdir, config)

        loop = Loop(
            config=config,
            num_steps=num_steps,
            stream=self.stream,
            updater=self._updater(),
            evaluation=self.evaluation,
            checkpoints=checkpoints,
            identity=identity,
            metrics=MetricsLog(workdir, done or -1),
            traces=TraceLog(workdir, done, config.model.name),
        )
        state = loop.run(state, done)
        if num_steps:
            plan.tokenizer.use_template(plan.chat_template)
            export_model(
                state.params,
                plan.folder,
                workdir / "export",
                config.export.dtype,
                tokenizer=plan.tokenizer,
            )
            log.info("done: the model after step %d is in %s", num_steps, workdir / "export")

    def _initial_state(self, checkpoints: Checkpoints, done: int) -> TrainState:
        sharding = runtime.replicated(self.mesh)
        if not done:
            return jax.device_put(init_state(self._pretrained()), sharding)
        log.info("resuming after step %d", done)
        return checkpoints.state(done, param_shapes(self.model), sharding)

    def _pretrained(self) -> Params:
        folder = model_folder(self.config.model.name, weights=True)
        return load_params(folder, self.model, runtime.replicated(self.mesh))

    def _engine(self, sampling: Sampling) -> NativeEngine:
        stop, seed = self.config.rollout.stop, self.config.seed
        return NativeEngine(
            self.model, self.plan.tokenizer, self.mesh, sampling, stop=stop, seed=seed
        )

    def _scorer(self, role: str, problems: Mixture) -> Scorer:
        scorer = Scorer(self.config.reward, list(problems.columns), problems.verifiers)
        self.resources.callback(scorer.close)
        parts = ", ".join(f"{len(part.rows)} of {part.source.name}" for part in problems.parts)
        log.info("%s problems: %s; scored by %s", role, parts, scorer.name)
        return scorer

    def _updater(self) -> Updater:
        config = self.config
        reference = None
        if config.loss.kl_coef:
            reference = narrow_params(self._pretrained(), self.model.dtype)
        return Updater(
            Policy(self.model, self.plan.sampling.distribution, config.trainer.logit_chunk),
            objective_of(config.loss, config.rollout.max_new_tokens),
            config.optimizer,
            config.trainer,
            self.mesh,
            pack_length=self.plan.pack_length,
            reference=reference,
        )
