"""The compiled programs that score a micro-batch and add up its gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jgrpo.data.packing import Packs
from jgrpo.models.decoder import Decoder, Params, forward, output_head
from jgrpo.ops.logprobs import TokenScores, token_scores
from jgrpo.ops.losses import Logprobs, Objective, Totals, aggregate, policy_loss
from jgrpo.ops.sampling import Distribution


@dataclasses.dataclass(frozen=True)
class Policy:
    """All that turns parameters into logprobs."""

    model: Decoder
    distribution: Distribution
    logit_chunk: int = 256


@functools.partial(jax.jit, static_argnames="policy")
def score(policy: Policy, params: Params, packs: Packs) -> TokenScores:
    """The logprobs and entropy of each prediction in the packs."""
    hidden, _ = forward(policy.model, params, packs.tokens, packs.positions, packs.visible_until)
    return token_scores(
        jnp.take_along_axis(hidden, packs.sources[..., None], axis=1),
        output_head(params),
        packs.targets,
        packs.sequences >= 0,
        distribution=policy.distribution,
        dtype=policy.model.dtype,
        chunk_size=policy.logit_chunk,
    )


def _accumulate(
    policy: Policy,
    objective: Objective,
    params: Params,
    gradient: Params,
    packs: Packs,
    old: Float[Array, "B T"] | None,
    reference: Float[Array, "B T"] | None,
    totals: Totals,
) -> tuple[Params, dict[str, Float[Array, ""]]]:
    """Adds a micro-batch's share to the mini-batch's gradient, and returns that of its metrics."""
    per_token = functools.partial(
        aggregate, sequences=packs.sequences, totals=totals, denominator="token"
    )

    def loss_of(params: Params) -> tuple[Array, dict[str, Array]]:
        scores = score(policy, params, packs)
        sampler = packs.sampler_logprobs
        logprobs = Logprobs(scores.logprobs, old, sampler, scores.untruncated, reference)
        loss, metrics = policy_loss(
            logprobs, packs.advantages, packs.sequences, totals, objective=objective
        )
        mismatch = jnp.abs((scores.logprobs if old is None else old) - sampler)
        return loss, metrics | {
            "loss": loss,
            "entropy": per_token(scores.entropy),
            "mismatch/mean_abs": per_token(mismatch),
        }

    share, metrics = jax.grad(loss_of, has_aux=True)(params)
    return jax.tree.map(jnp.add, gradient, share), metrics


@functools.cache
def accumulator(policy: Policy, objective: Objective, platform: str = "cpu") -> jax.stages.Wrapped:
    """`_accumulate` for these settings, jitted, with the gradient's buffers donated."""
    options = {}
    if policy.model.remat and platform == "cpu":
        # The CPU's usual schedule recomputes every layer as early as it can, which saves nothing.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"

    def accumulate(params: Params, gradient: Params, *batch: Any) -> tuple[Params, dict]:
        return _accumulate(policy, objective, params, gradient, *batch)

    return jax.jit(accumulate, donate_argnames="gradient", compiler_options=options)
