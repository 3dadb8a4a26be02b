"""A sampler's settings and static shapes, and how they are derived from the config."""

import dataclasses
from typing import NamedTuple

from jgrpo.config.sections.rollout import MAX_RESPONSES, EvalConfig, RolloutConfig
from jgrpo.models.architecture import Architecture
from jgrpo.models.decoder import Decoder
from jgrpo.models.hf.tokenizer import Tokenizer
from jgrpo.models.layout import Layout
from jgrpo.ops.sampling import Distribution
from jgrpo.system import InputError


class Span(NamedTuple):
    """The last tokens of every prompt. Response tokens attend to no other part of the prompt."""

    length: int
    sees_response: bool  # Whether response tokens also attend to the response so far.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """A sampler's settings, and the sizes that it is compiled for."""

    distribution: Distribution
    group_size: int
    max_new_tokens: int
    eos_ids: tuple[int, ...]
    slots: int  # How many responses are decoded at once. They are split evenly among replicas.
    max_prompts: int  # The most prompts that are worth caching at once.
    max_prompt_tokens: int
    cache_bytes: int | None = None  # The KV cache's budget on each device. None sets no limit.
    takes_options: bool = False  # Whether each request's `Options` override `distribution`.
    span: Span | None = None
    records_experts: bool = False  # Whether to fill in `Response.experts`.


class Sizer(NamedTuple):
    """Builds a `Sampling` that fits the run's model and `rollout.slots`."""

    rollout: RolloutConfig
    model: Decoder
    tokenizer: Tokenizer

    def sampling(
        self, prompt: int, batch: int, group: int, new: int, distribution: Distribution
    ) -> Sampling:
        _check_context(prompt, new, self.model.architecture)
        layout = self.model.layout
        return Sampling(
            distribution=distribution,
            group_size=group,
            max_new_tokens=new,
            eos_ids=self.tokenizer.eos_ids,
            slots=round_up(min(most_slots(self.rollout, layout), batch * group), layout.replicas),
            max_prompts=batch,
            max_prompt_tokens=round_up(prompt, 16),
        )

    def for_evaluation(self, config: EvalConfig, prompt: int, count: int) -> Sampling:
        if count * config.samples > MAX_RESPONSES:
            raise InputError(
                f"{count:,} held-out problems x eval.samples is {count * config.samples:,} "
                f"responses at once, and must be at most {MAX_RESPONSES:,}; see the count of "
                "data.eval"
            )
        new = config.max_new_tokens or self.rollout.max_new_tokens
        return self.sampling(prompt, count, config.samples, new, distribution_of(config))


def most_slots(config: RolloutConfig, layout: Layout) -> int:
    """Resolves `rollout.slots`. Below the default, reading the weights is most of a step's time."""
    return config.slots or (64 if layout.device.platform == "cpu" else 256 * layout.replicas)


def recorded_choices(model: Decoder, sampling: Sampling) -> tuple[int, int] | None:
    """The shape of a token's choice of experts, if the sampler records it."""
    experts = model.architecture.experts
    return experts.choices if experts and sampling.records_experts else None


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _check_context(prompt: int, new_tokens: int, architecture: Architecture) -> None:
    if prompt + new_tokens > architecture.context_length:
        raise InputError(
            f"a prompt of {prompt} tokens and {new_tokens} new ones exceed the "
            f"model's context of {architecture.context_length}; lower max_new_tokens or "
            "data.max_prompt_tokens"
        )


def distribution_of(config: RolloutConfig | EvalConfig) -> Distribution:
    return Distribution(temperature=config.temperature, top_p=config.top_p, top_k=config.top_k)
