"""The teacher of on-policy distillation, which scores the tokens that the student has sampled."""

from typing import NamedTuple

import jax.numpy as jnp

from jgrpo.batching.packing import Packs
from jgrpo.config.sections.model import TeacherConfig
from jgrpo.learner.gradient import Lesson, PolicyModel, score
from jgrpo.models.decoder import Params


class Teacher(NamedTuple):
    policy: PolicyModel
    params: Params
    config: TeacherConfig

    def lesson(self, packs: Packs) -> Lesson:
        logprobs = score(self.policy, self.params, self.readable(packs)).logprobs
        return Lesson(logprobs, self.config.weight, self.config.reward_weight)

    def readable(self, packs: Packs) -> Packs:
        """Clips ids to the teacher's embedding, which may have fewer unused rows at its end."""
        last = self.policy.model.architecture.vocab_size - 1
        tokens, targets = (jnp.minimum(ids, last) for ids in (packs.tokens, packs.targets))
        return packs._replace(tokens=tokens, targets=targets)
