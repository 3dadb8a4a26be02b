"""The compiled programs that score a micro-batch and add up its gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Sharding
from jaxtyping import Array, Bool, Float, Int

from jgrpo.batching.packing import LONG_PACK, Packs
from jgrpo.models.decoder import Decoder, Params, forward, output_head
from jgrpo.models.lora import overlay
from jgrpo.ops.experts.routing import Load, Routes, Routing
from jgrpo.ops.logprobs import TokenScores, token_scores
from jgrpo.ops.losses import Logprobs, Objective, Totals, aggregate, policy_loss
from jgrpo.ops.masks import Selection
from jgrpo.ops.sampling import Distribution
from jgrpo.system import runtime

LOGIT_CHUNK = 256  # Where no run has chosen one.

# A micro-batch's contribution to each metric of its mini-batch, including the `loss`. With
# experts, their `Load` is under the key "experts".
Shares = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class PolicyModel:
    """The decoder and sampling distribution that together turn parameters into logprobs."""

    model: Decoder
    distribution: Distribution
    logit_chunk: int = LOGIT_CHUNK
    replayed: tuple[int, int] | None = None  # The shape of a token's experts, if it replays them.

    @property
    def untruncated(self) -> "PolicyModel":
        """This policy without top-p, top-k and replay, as a reference or a teacher uses it."""
        whole = Distribution(temperature=self.distribution.temperature)
        return dataclasses.replace(self, distribution=whole, replayed=None)

    @property
    def logit_sharding(self) -> Sharding | None:
        layout = self.model.layout
        return layout.sharding("logit_rows", None, "vocabulary") if layout.mesh.size > 1 else None


class Lesson(NamedTuple):
    """A teacher's scores of a micro-batch, and the weights of the advantage's two parts."""

    logprobs: Float[Array, "B N"]
    weight: float
    reward_weight: float


def predicting_states(
    policy: PolicyModel, params: Params, packs: Packs
) -> tuple[Float[Array, "B N hidden"], Routes | None]:
    """The hidden state that makes each prediction in the packs, and the tokens' experts."""
    length = packs.tokens.shape[1]
    mark = jax.vmap(lambda none, sources, is_used: none.at[sources].max(is_used))
    predicts = mark(jnp.zeros(packs.tokens.shape, bool), packs.sources, packs.sequences >= 0)
    is_seen = packs.visible_until > jnp.arange(1, length + 1)
    routing = Routing(predicts | is_seen, packs.experts if policy.replayed else None)
    inputs = packs.tokens, packs.positions, packs.visible_until
    wanted = predicts if length >= LONG_PACK else None
    hidden, routes = forward(policy.model, params, *inputs, wanted, routing)
    hidden = jnp.take_along_axis(hidden, packs.sources[..., None], axis=1)
    return hidden / packs.relative_temperatures[..., None], routes  # This divides the logits too.


@functools.partial(jax.jit, static_argnames="policy")
def score(policy: PolicyModel, params: Params, packs: Packs) -> TokenScores:
    """The logprobs and entropy of each prediction in the packs."""
    return _score(policy, params, packs)[0]


@functools.partial(jax.jit, static_argnames="policy")
def _score(policy: PolicyModel, params: Params, packs: Packs) -> tuple[TokenScores, Routes | None]:
    """Also returns the tokens' experts.

    A prediction that responses share is scored once, so the backward pass adds up their weights.
    """
    keys = packs.relative_temperatures, packs.targets, packs.sources
    once = Selection.distinct(packs.sequences >= 0, keys, count=packs.tokens.shape[1])
    distinct = packs._replace(
        sources=once.pick(packs.sources),
        sequences=once.is_used - 1,
        relative_temperatures=jnp.where(once.is_used, once.pick(packs.relative_temperatures), 1),
    )
    hidden, routes = predicting_states(policy, params, distinct)
    scores = score_hidden(policy, params, hidden, once.pick(packs.targets), once.is_used)
    return policy.model.layout.place(jax.tree.map(once.spread, scores), "rows"), routes


def score_hidden(
    policy: PolicyModel,
    params: Params,
    hidden: Float[Array, "B T hidden"],
    targets: Int[Array, "B T"],
    mask: Bool[Array, "B T"],
) -> TokenScores:
    layout = policy.model.layout
    scores = token_scores(
        layout.place(hidden, "rows"),
        output_head(policy.model, params),
        targets,
        mask,
        distribution=policy.distribution,
        dtype=policy.model.dtype,
        chunk_size=policy.logit_chunk,
        logit_sharding=policy.logit_sharding,
    )
    return layout.place(scores, "rows")


def _loss(
    policy: PolicyModel,
    objective: Objective,
    params: Params,
    packs: Packs,
    old: Float[Array, "B N"] | None,
    reference: Float[Array, "B N"] | None,
    totals: Totals,
    selected: Bool[Array, "B N"] | None = None,
    lesson: Lesson | None = None,
    coverage: float = 1.0,
) -> Shares:
    """`coverage` is the share of the `totals`' tokens that is packed. Metrics average over it."""
    per_token = functools.partial(
        aggregate, sequences=packs.sequences, totals=totals, denominator="token"
    )
    scores, routes = _score(policy, params, packs)
    before = jax.lax.stop_gradient(scores.logprobs) if old is None else old
    sampler = jnp.where(jnp.isnan(packs.sampler_logprobs), before, packs.sampler_logprobs)
    anchor = sampler if objective.sampler_is_old else old
    if reference is None:  # The loss does not read it, but a user's function may expect an array.
        reference = jnp.full_like(before, jnp.nan)
    new, untruncated, entropy = scores
    logprobs = Logprobs(new, anchor, sampler, untruncated, reference, entropy)
    advantages = packs.advantages
    if lesson:  # The reverse KL at a token, estimated from the sampled token alone.
        kl = jax.lax.stop_gradient(untruncated) - lesson.logprobs
        advantages = lesson.reward_weight * advantages - lesson.weight * kl
    loss, metrics = policy_loss(
        logprobs, advantages, packs.sequences, totals, selected, objective=objective
    )
    metrics |= {"teacher/kl": per_token(kl)} if lesson else {}
    metrics["entropy"] = per_token(scores.entropy)
    metrics["mismatch/mean_abs"] = per_token(jnp.abs(before - sampler))
    shares: Shares = {name: share / coverage for name, share in metrics.items()}
    if routes and (experts := policy.model.architecture.experts):
        shares["experts"] = Load.of(routes, count=experts.total)
    return shares | {"loss": loss}


def accumulator_of(model: Decoder, loss: Callable[..., Shares]) -> jax.stages.Wrapped:
    """Jits a function that adds a micro-batch's gradient of `loss(params, *batch)` to a sum.

    The function takes `params`, the running `gradient` (which is donated) and the batch. It returns
    the new sum and the `Shares`. Parameters that are missing from `gradient` are frozen. With
    a `scale`, the backward pass works on that multiple of the loss.
    """
    layout = model.layout

    def accumulate(
        params: Params, gradient: Params, *batch: Any, scale: float = 1.0
    ) -> tuple[Params, Shares]:
        def loss_of(trained: Params) -> tuple[Array, Shares]:
            shares = loss(overlay(params, trained), *batch)
            return shares["loss"] * scale, shares

        leaves = flatten_dict(params)
        trained = unflatten_dict({path: leaves[path] for path in flatten_dict(gradient)})
        part, shares = jax.grad(loss_of, has_aux=True)(trained)
        gradient = jax.tree.map(lambda total, x: total + x / scale, gradient, part)
        return layout.place_params(gradient), layout.place(shares)

    options = runtime.compiler_options(layout.device, saves_memory=model.remat)
    return jax.jit(accumulate, donate_argnames="gradient", compiler_options=options)


@functools.lru_cache(maxsize=32)  # Each run with a user's loss adds an entry.
def accumulator(policy: PolicyModel, objective: Objective) -> jax.stages.Wrapped:
    """The gradient accumulator for the policy loss, cached so that it compiles once."""
    return accumulator_of(policy.model, functools.partial(_loss, policy, objective))
