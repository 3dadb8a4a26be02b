"""Jeton training (see `jgrpo.jeton`): builds its parts, and runs them in the same loop as GRPO."""

import contextlib
import operator
from pathlib import Path

import jax

from jgrpo.config.idle import only_for_grpo, warn_of_idle_settings
from jgrpo.config.keys import replace_keys
from jgrpo.config.schema import KEYS, Config
from jgrpo.jeton import recipe
from jgrpo.jeton.learner import Learner
from jgrpo.jeton.loss import Distillation
from jgrpo.jeton.stream import ExampleStream
from jgrpo.models.hf.hub import folder_of
from jgrpo.system import InputError, hosts, log
from jgrpo.training.builder import Builder, warn_of_idle_keys
from jgrpo.training.run import run_to_end
from jgrpo.training.setup.jeton import JetonSetup, make_setup
from jgrpo.training.setup.pins import pinned
from jgrpo.training.weights.pretrained import Pretrained


def train(config: Config, workdir: Path) -> None:
    """Trains, or resumes from the workdir's newest checkpoint, and exports the result."""
    if lines := only_for_grpo(config):
        raise InputError("; ".join(lines))
    warn_of_idle_settings(config, "jeton.train")
    config = pinned(config, workdir)
    if config.num_steps == 0:
        saved = hosts.together(lambda: recipe.saved_recipe(folder_of(config.model)))
        for path, value in saved.items():  # The model's saved settings replace the defaults.
            if operator.attrgetter(path)(config) == KEYS[path].default != value:
                log.info("%s is %r, as the model was trained", path, value)
                config = replace_keys(config, {path: value})
    setup = hosts.together(lambda: make_setup(config, jax.devices()))
    warn_of_idle_keys(config, setup.held_out)
    run_to_end(config, setup, workdir, JetonBuilder)


class JetonBuilder(Builder[JetonSetup]):
    def source(self) -> ExampleStream:
        return self.resources.enter_context(contextlib.closing(ExampleStream(self.setup.pipeline)))

    def learner(self, pretrained: Pretrained, steps_done: int) -> Learner:
        config, setup = self.config, self.setup
        settings = Distillation(setup.model, setup.logit_chunk, setup.layers, config.jeton)
        optimizer, lanes = setup.algorithm.optimizer, config.trainer.lanes or 1
        return Learner(settings, optimizer, setup.packer, pretrained.frozen, lanes)
