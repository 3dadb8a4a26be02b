"""The setup of a GRPO run: everything that is read, checked and sized before the weights load."""

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jgrpo.batching.trees import common_start
from jgrpo.config.schema import Config
from jgrpo.data.loading import warn_about
from jgrpo.data.mixture import Mixture
from jgrpo.data.problem import Problem
from jgrpo.data.rows.style import Style
from jgrpo.engines.sampling import Sampling, Sizer, distribution_of, recorded_choices, round_up
from jgrpo.learner.gradient import PolicyModel
from jgrpo.models.architecture import Architecture
from jgrpo.models.decoder import Decoder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.rewards.arguments import Schedule
from jgrpo.rewards.verifiers.table import names_in
from jgrpo.system import InputError, log
from jgrpo.tools.syntax import Syntax, Tags, Template
from jgrpo.training.cadence import Epoch, schedule_of
from jgrpo.training.setup.algorithm import Algorithm, algorithm_of, rehearse_estimator
from jgrpo.training.setup.model import ModelSetup, make_loader, setup_model
from jgrpo.training.setup.teacher import teacher_of

MIN_PACK_LENGTH = 512
_LONGEST_FOR_A_START = 4096
_PROBES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSetup(ModelSetup):
    """The part of the setup that all kinds of training share."""

    algorithm: Algorithm
    held_out: Mixture
    eval_problems: Sequence[Problem]  # `held_out`, as the model is to see it.
    eval_sampling: Sampling | None
    tool_syntax: Syntax | None = None
    teacher: Decoder | None = None
    pack_length: int
    update_tokens: int  # The most tokens in one update.
    length_keys: str  # The flags that make sequences shorter, for advice on memory.
    epoch: Epoch
    schedule: Schedule  # For the reward functions.
    prompts_sha256: str  # A resume is refused if the training prompts have changed.
    answers_sha256: list[str]  # A resume only warns if their answers have changed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrpoSetup(RunSetup):
    train: Mixture
    longest_prompt: int  # In tokens, among the training prompts.
    sampling: Sampling

    @property
    def policy(self) -> PolicyModel:
        replayed = recorded_choices(self.model, self.sampling)
        return PolicyModel(self.model, self.sampling.distribution, self.logit_chunk, replayed)

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt with its response, in training or in an evaluation."""
        longest = self.longest_prompt + self.sampling.max_new_tokens
        if not self.eval_sampling:
            return longest
        return max(longest, self.held_out.longest + self.eval_sampling.max_new_tokens)

    @property
    def teacher_policy(self) -> PolicyModel | None:
        """The teacher at the policy's temperature, so that a perfect student has its logits."""
        whole = self.policy.untruncated
        return dataclasses.replace(whole, model=self.teacher) if self.teacher else None


def make_setup(
    config: Config,
    devices: Sequence[jax.Device],
    show: Callable[[str, Mixture, Tokenizer], None] | None = None,
) -> GrpoSetup:
    """Loads the data and sizes the run. If given, `show` replaces the warnings about the data."""
    loader, rollout = make_loader(config), config.rollout
    base = setup_model(config, loader, devices)
    algorithm = algorithm_of(config, base.trained_shapes)
    sizer = Sizer(rollout, base.model, loader.tokenizer)
    _warn_of_open_turns(config, loader.tokenizer)
    train, held_out = loader.load_both()
    for key, problems in {"data.train": train, "data.eval": held_out}.items():
        if show:
            show(key, problems, loader.tokenizer)
        else:
            warn_about(problems, key)
        check_vocabulary(problems, base.model.architecture)
    rehearse_estimator(config, algorithm.estimator, names_in(train.verifiers))

    longest = config.data.max_prompt_tokens if config.atropos.url else (train or held_out).longest
    in_flight = rollout.prompts_per_step * (1 + config.stream.async_steps)
    sampling = sizer.sampling(
        longest, in_flight, rollout.group_size, rollout.max_new_tokens, distribution_of(rollout)
    )
    if config.atropos.url:
        sampling = dataclasses.replace(sampling, takes_options=True, max_prompts=sampling.slots)
    sampling = dataclasses.replace(sampling, records_experts=_replays(config, base.model))
    eval_sampling = None
    if held_out:
        eval_sampling = sizer.for_evaluation(config.eval, held_out.longest, len(held_out))

    group = longest + rollout.group_size * rollout.max_new_tokens
    setup = GrpoSetup(
        **vars(base),
        held_out=held_out,
        eval_problems=held_out,
        epoch=(epoch := Epoch(train.epoch_size, rollout.prompts_per_step)),
        schedule=schedule_of(config, epoch),
        prompts_sha256=train.sha256,
        answers_sha256=[part.store.report.answers_sha256 for part in train.parts],
        tool_syntax=syntax_of(loader.style, loader.tokenizer),
        train=train,
        longest_prompt=longest,
        sampling=sampling,
        eval_sampling=eval_sampling,
        pack_length=_pack_length(config, longest, _common_start(train)),
        update_tokens=rollout.prompts_per_step * group // config.trainer.minibatches,
        length_keys="--config.rollout.max_new_tokens or --config.data.max_prompt_tokens",
        algorithm=algorithm,
    )
    if not config.teacher.name:
        return setup
    return dataclasses.replace(setup, teacher=teacher_of(config, base, setup.longest_sequence))


def _replays(config: Config, model: Decoder) -> bool:
    """Whether the update replays the sampler's choice of experts."""
    is_wanted = config.rollout.replay_experts
    if not model.architecture.experts:
        if not is_wanted:
            log.warning("rollout.replay_experts has no effect, because the model has no experts")
        return False
    if is_wanted and config.atropos.url:
        log.warning("Atropos's groups do not hold the sampler's experts, so none are replayed")
    return is_wanted and not config.atropos.url


def syntax_of(style: Style, tokenizer: Tokenizer) -> Syntax | None:
    """Returns the syntax of the model's tool calls, or None if it has no tools."""
    if not style.catalogue.schemas:
        return Tags(tokenizer, style.catalogue.names) if style.catalogue.names else None
    return Template(tokenizer, tokenizer.template or "", style.template_kwargs, style.catalogue)


def _warn_of_open_turns(config: Config, tokenizer: Tokenizer) -> None:
    """Warns if ending a turn does not stop sampling, as with a chat template on a base model."""
    closing = tokenizer.turns.ending
    (ids,) = tokenizer.encode([closing], add_special_tokens=False)
    mark = re.match(r"\s*(<[^\s<>']+>)", closing)
    if mark and not (config.rollout.stop or set(ids) & set(tokenizer.eos_ids)):
        log.warning(
            "the chat template ends a turn with %s, which is not one token of this model, so a "
            "response runs past it; set --config.rollout.stop='%s'",
            *[mark[1]] * 2,
        )


def check_vocabulary(problems: Mixture, architecture: Architecture) -> None:
    token, origin = max((part.store.report.top_token for part in problems.parts), default=(0, ""))
    if token >= architecture.vocab_size:
        raise InputError(
            f"{origin}: token {token} is beyond the model's vocab_size "
            f"({architecture.vocab_size}); the tokenizer does not match the model"
        )


def _common_start(problems: Mixture) -> int:
    """How many tokens a prompt usually shares with another, judging by a few of them."""
    some = problems[:: max(1, len(problems) // _PROBES)]
    pairs = itertools.pairwise(map(np.array, sorted({tuple(problem.tokens) for problem in some})))
    return statistics.median_low([common_start(*pair) for pair in pairs] or [0])


def _pack_length(config: Config, prompt: int, common: int = 0) -> int:
    """Checks or chooses the pack length. Long packs need more memory; short ones repeat prompts."""
    rollout = config.rollout
    # A response's last token is never an input, but an Atropos group may have no shared prompt.
    needed = prompt + rollout.max_new_tokens - (not config.atropos.url)
    if config.trainer.pack_length is None:
        response = rollout.max_new_tokens - 1
        share = group = prompt + rollout.group_size * response
        # Fit a short group whole. Otherwise keep the repeated prompt to a quarter of the pack.
        if group > 2 * MIN_PACK_LENGTH and response:
            share = max(MIN_PACK_LENGTH, min(group, 4 * prompt))
            # If over half of one more full-length response fits, round up so as not to waste it.
            share = max(share, prompt + round((share - prompt) / response) * response)
        # The same goes for a start that all prompts share, if an update has that many groups.
        groups = math.ceil(rollout.prompts_per_step / config.trainer.minibatches)
        tree = min(4 * common, common + groups * (group - common), _LONGEST_FOR_A_START)
        wanted = max(needed, MIN_PACK_LENGTH, share, tree)
        return round_up(min(wanted, rollout.prompts_per_step * group), 32)
    if config.trainer.pack_length < needed:
        raise InputError(
            f"trainer.pack_length ({config.trainer.pack_length}) cannot hold the longest prompt "
            f"({prompt} tokens) with a full response; it must be at least {needed}"
        )
    return config.trainer.pack_length
