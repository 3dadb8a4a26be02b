"""A GRPO run's large programs, with the shapes and shardings that they will be called with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgrpo.batching.packing import Packer
from jgrpo.config.sections.update import TrainerConfig
from jgrpo.engines.native import cache, decoding
from jgrpo.engines.native.inputs import idle_chunk, idle_slots
from jgrpo.engines.sampling import Sampling
from jgrpo.learner.gradient import Lesson, accumulator, score
from jgrpo.learner.optimizer import apply_gradient
from jgrpo.models.decoder import Decoder, Params
from jgrpo.models.hf.weights import narrow_shapes
from jgrpo.ops.losses import Totals
from jgrpo.training.setup.grpo import GrpoSetup
from jgrpo.training.setup.residents import Residents


class Call(NamedTuple):
    name: str
    program: jax.stages.Wrapped
    arguments: tuple
    keywords: dict[str, Any] | None = None

    def lower(self) -> jax.stages.Lowered:
        return self.program.lower(*self.arguments, **self.keywords or {})


def sampling_calls(model: Decoder, sampling: Sampling, params: Params) -> Iterator[Call]:
    """`model` is from `sampling_model`, and `params` has the shapes of the trainer's weights."""
    params, pools = narrow_shapes(model, params), cache.shapes(model, sampling)
    slots = idle_slots(model, sampling, sampling.slots)
    key = jax.eval_shape(jax.random.key, 0)
    yield Call("decode", decoding.decode, (model, sampling, params, key, pools, slots, np.int32(1)))
    rows = idle_chunk(model, sampling)
    yield Call("prefill", decoding.prefill, (model, sampling, params, pools, rows))


def update_calls(
    setup: GrpoSetup, residents: Residents, trainer: TrainerConfig, *, every_length: bool = False
) -> Iterator[Call]:
    """For packs of full length, and with `every_length` for a short last micro-batch too."""
    layout, state = setup.model.layout, residents.state
    sizes = {"length": setup.pack_length, "rows": setup.microbatch_rows}
    shapes = Packer.for_updates(**sizes, choices=setup.policy.replayed).shapes
    gradient, *others = (
        call
        for packs in (shapes if every_length else shapes[:1])
        for call in _pack_calls(setup, residents, trainer, layout.describe(packs, "rows"))
    )
    given = setup.algorithm.optimizer, layout, state, state.params, 1.0
    yield from [gradient, Call("optimizer", apply_gradient, given), *others]


def _pack_calls(
    setup: GrpoSetup, residents: Residents, trainer: TrainerConfig, packs: Any
) -> Iterator[Call]:
    policy, objective, (state, params, *_) = setup.policy, setup.algorithm.objective, residents
    logprobs, selects = packs.sampler_logprobs, objective.top_entropy_fraction < 1
    batch = (
        packs,
        None if trainer.is_on_policy else logprobs,
        logprobs if residents.reference else None,
        Totals(1.0, 1.0),
        packs.sequences.update(dtype=bool) if selects else None,
        Lesson(logprobs, 1.0, 1.0) if setup.teacher else None,
        1.0,
    )
    scale = {"scale": 1.0} if setup.model.dtype == jnp.float16 else None
    yield Call("gradient", accumulator(policy, objective), (params, state.params, *batch), scale)
    if not trainer.is_on_policy or selects:
        yield Call("old policy", score, (policy, params, packs))
    if residents.reference:
        yield Call("reference", score, (policy.untruncated, residents.reference, packs))
    if teacher := setup.teacher_policy:
        yield Call("teacher", score, (teacher, residents.teacher, packs))
