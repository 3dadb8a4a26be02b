"""The setup of supervised training: all that is read, checked and sized before the weights load."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jgrpo.config.idle import idle_without_sampling
from jgrpo.config.schema import Config
from jgrpo.data.loading import warn_about
from jgrpo.data.mixture import Mixture
from jgrpo.data.problem import Problem
from jgrpo.engines.sampling import Sizer, round_up
from jgrpo.learner.gradient import PolicyModel
from jgrpo.ops.losses import Objective
from jgrpo.ops.sampling import Distribution
from jgrpo.ops.surrogates import PerToken
from jgrpo.system import InputError, log
from jgrpo.training.cadence import Epoch, schedule_of
from jgrpo.training.setup.algorithm import algorithm_of
from jgrpo.training.setup.grpo import MIN_PACK_LENGTH, RunSetup, check_vocabulary, syntax_of
from jgrpo.training.setup.model import make_loader, setup_model


def _cross_entropy(logprobs: PerToken, **_: Any) -> PerToken:
    return -logprobs


@dataclasses.dataclass(frozen=True, kw_only=True)
class SftSetup(RunSetup):
    train: Mixture

    @property
    def policy(self) -> PolicyModel:
        return PolicyModel(self.model, Distribution(), self.logit_chunk)


def make_setup(config: Config, devices: Sequence[jax.Device]) -> SftSetup:
    if config.data.overlong.startswith("truncate"):
        raise InputError("a cut reply would teach a wrong end; set data.overlong to drop or error")
    loader = make_loader(config, config.sft)
    base = setup_model(config, loader, devices)
    objective = Objective(surrogate=_cross_entropy, denominator="token")
    algorithm = algorithm_of(config, base.trained_shapes)._replace(objective=objective)
    train, held_out = loader.load_both()
    for key, problems in {"data.train": train, "data.eval": held_out}.items():
        warn_about(problems, key)
        check_vocabulary(problems, base.model.architecture)
    if train.ladders:
        raise InputError("a curriculum follows rewards, which supervised training does not have")

    sampled, sampling = _to_sample(config, held_out), None
    if sampled:
        longest = max(len(problem.tokens) for problem in sampled)
        sizer = Sizer(config.rollout, base.model, loader.tokenizer)
        sampling = sizer.for_evaluation(config.eval, longest, len(sampled))
    longest = max(part.store.report.longest_example for part in [*train.parts, *held_out.parts])
    return SftSetup(
        **vars(base),
        algorithm=algorithm,
        train=train,
        held_out=held_out,
        eval_problems=sampled,
        eval_sampling=sampling,
        tool_syntax=syntax_of(loader.style, loader.tokenizer),
        pack_length=_pack_length(config, longest, base.model.architecture.context_length),
        update_tokens=config.sft.batch_size * longest,
        length_keys="--config.sft.max_tokens",
        epoch=(epoch := Epoch(len(train), config.sft.batch_size)),
        schedule=schedule_of(config, epoch),
        prompts_sha256=train.sha256,
        answers_sha256=[],
    )


def _to_sample(config: Config, held_out: Mixture) -> list[Problem]:
    """Returns the held-out problems whose responses a verifier or a reward function can score."""
    has_functions, sampled = bool(config.reward.functions), []
    for problem in held_out:
        if problem.checks or has_functions:
            sampled.append(problem)
        elif not problem.examples:
            raise InputError(f"{problem.origin} has no reply, and no reward could score one")
    for line in idle_without_sampling(config) if held_out and not sampled else ():
        log.warning("%s", line)
    return sampled


def _pack_length(config: Config, longest: int, context: int) -> int:
    if longest > context:
        raise InputError(
            f"a conversation of {longest} tokens exceeds the model's context; set sft.max_tokens "
            f"to {context} or less"
        )
    if (length := config.trainer.pack_length) is None:
        return round_up(max(longest, min(MIN_PACK_LENGTH, config.sft.batch_size * longest), 1), 32)
    if length < longest:
        raise InputError(
            f"trainer.pack_length ({length}) cannot hold the longest conversation ({longest} "
            "tokens); raise it, or lower sft.max_tokens"
        )
    return length
