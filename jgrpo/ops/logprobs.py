"""Logprobs and entropy from hidden states, a chunk of tokens at a time.

Neither pass holds more than `chunk_size` rows of logits per pack. The backward pass starts with the
logits that the forward pass ended on, and recomputes the others. Both stop at the last chunk in
use. Autodiff cannot differentiate such a loop, hence the custom VJP.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jgrpo.ops.matmul import linear
from jgrpo.ops.sampling import Distribution, support_cutoff


class TokenScores(NamedTuple):
    """Each target token's logprobs and entropy, at the distribution's temperature."""

    logprobs: Float[Array, "B N"]  # Over the tokens that top-p and top-k keep, and the target.
    untruncated: Float[Array, "B N"]  # Over the whole vocabulary.
    entropy: Float[Array, "B N"]  # Of the untruncated distribution.


class _Settings(NamedTuple):
    distribution: Distribution
    dtype: DTypeLike
    chunk_size: int
    sharding: Sharding | None


class _Normalisers(NamedTuple):
    """What the backward pass needs to turn logits into probabilities."""

    whole: Float[Array, "B N"]  # The logsumexp over the whole vocabulary.
    support: Float[Array, "B N"]  # The logsumexp over the kept tokens.
    cutoff: Float[Array, "B N"]  # Top-p and top-k keep the logits at or above this.


def token_scores(
    hidden: Float[Array, "B N D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B N"],
    mask: Bool[Array, "B N"],
    *,
    distribution: Distribution,
    dtype: DTypeLike = jnp.float32,
    chunk_size: int = 256,
    logit_sharding: Sharding | None = None,
) -> TokenScores:
    """Scores `targets` under the logits `hidden @ head.T`. Scores are 0 where `mask` is false."""
    if distribution.temperature <= 0:
        raise ValueError(f"logprobs need a temperature above 0, not {distribution.temperature}")
    length = targets.shape[1]
    chunk_size = min(chunk_size, length)
    extra = ((0, 0), (0, -length % chunk_size))
    used = jnp.where(mask, jnp.arange(length) + 1, 1).max()
    scores = _scores(
        _Settings(distribution, dtype, chunk_size, logit_sharding),
        jnp.pad(hidden, (*extra, (0, 0))),
        head,
        jnp.pad(targets, extra),
        -(-used // chunk_size),
    )
    return jax.tree.map(lambda x: jnp.where(mask, x[:, :length], 0.0), scores)


def _read(tree: tuple, index: Array, size: int) -> tuple:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, 1), tree)


def _write(whole: Array, chunk: Array, index: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, chunk, index * chunk.shape[1], 1)


def _logits(
    settings: _Settings, hidden: Float[Array, "B C D"], head: Float[Array, "V D"]
) -> Float[Array, "B C V"]:
    logits = linear(hidden, head, settings.dtype) / settings.distribution.temperature
    if settings.sharding:
        return jax.lax.with_sharding_constraint(logits, settings.sharding)
    return logits


def _score_chunk(
    logits: Float[Array, "B C V"], targets: Int[Array, "B C"], distribution: Distribution
) -> tuple[TokenScores, _Normalisers]:
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    peak = logits.max(axis=-1)
    shifted = logits - peak[..., None]
    weights = jnp.exp(shifted)
    mass = weights.sum(axis=-1)
    entropy = jnp.log(mass) - (weights * shifted).sum(axis=-1) / mass
    whole = support = peak + jnp.log(mass)

    cutoff = support_cutoff(logits, distribution=distribution)
    if distribution.is_truncated:
        kept = (logits >= cutoff) | (targets[..., None] == jnp.arange(logits.shape[-1]))
        support = peak + jnp.log(jnp.where(kept, weights, 0).sum(axis=-1))
        # Move the cutoff halfway to the highest dropped logit, so that logits which round
        # differently in the backward pass still fall on the same side of it.
        below = jnp.where(logits < cutoff, logits, -jnp.inf).max(axis=-1, keepdims=True)
        middle = (cutoff + below) / 2
        cutoff = jnp.where(jnp.isfinite(below) & (middle <= below), cutoff, middle)
    scores = TokenScores(chosen - support, chosen - whole, entropy)
    return scores, _Normalisers(whole, support, cutoff[..., 0])


def _logit_gradient(
    distribution: Distribution,
    logits: Float[Array, "B C V"],
    targets: Int[Array, "B C"],
    normalisers: _Normalisers,
    entropy: Float[Array, "B C"],
    cotangent: TokenScores,
) -> Float[Array, "B C V"]:
    """The gradient for the logits. A logprob's is its one-hot target minus the probabilities."""
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    whole, support, cutoff = (x[..., None] for x in normalisers)
    d_logprobs, d_untruncated = cotangent.logprobs[..., None], cotangent.untruncated[..., None]
    probabilities = jnp.exp(logits - whole)
    untruncated = is_target - probabilities
    if distribution.is_truncated:
        kept = (logits >= cutoff) | is_target
        truncated = is_target - jnp.where(kept, jnp.exp(logits - support), 0)
        gradient = d_logprobs * truncated + d_untruncated * untruncated
    else:
        gradient = (d_logprobs + d_untruncated) * untruncated
    if cotangent.entropy is None:
        return gradient
    # The entropy's gradient is -p (log p + entropy).
    surprise = logits - whole + entropy[..., None]
    return gradient - cotangent.entropy[..., None] * probabilities * surprise


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(
    settings: _Settings, hidden: Array, head: Array, targets: Array, chunks: Array
) -> TokenScores:
    return _forward(settings, hidden, head, targets, chunks)[0]


def _forward(
    settings: _Settings, hidden: Array, head: Array, targets: Array, chunks: Array
) -> tuple[TokenScores, tuple]:
    narrow_head = head.astype(settings.dtype)

    def step(i: Array, results: tuple) -> tuple[tuple, Float[Array, "B C V"]]:
        states, wanted = _read((hidden, targets), i, settings.chunk_size)
        logits = _logits(settings, states, narrow_head)
        chunk = _score_chunk(logits, wanted, settings.distribution)
        return jax.tree.map(functools.partial(_write, index=i), results, chunk), logits

    zeros = [jnp.zeros(targets.shape)] * 3
    results, last = (TokenScores(*zeros), _Normalisers(*zeros)), chunks - 1
    results = jax.lax.fori_loop(0, last, lambda *both: step(*both)[0], results)
    (scores, normalisers), logits = step(last, results)
    return scores, (hidden, head, targets, last, logits, normalisers, scores.entropy)


def _backward(settings: _Settings, saved: tuple, cotangent: TokenScores) -> tuple:
    hidden, head, targets, last, last_logits, normalisers, entropy = saved
    # Most losses do not use the entropy, and then its term is not even computed.
    d_logprobs, d_untruncated, d_entropy = cotangent
    cotangent = TokenScores(
        jnp.zeros(targets.shape) if isinstance(d_logprobs, SymbolicZero) else d_logprobs,
        jnp.zeros(targets.shape) if isinstance(d_untruncated, SymbolicZero) else d_untruncated,
        None if isinstance(d_entropy, SymbolicZero) else d_entropy,  # type: ignore[arg-type]
    )

    def pull_back(i: Array, d_hidden: Array, kept: Array | None = None) -> tuple[Array, Array]:
        states, *per_token = _read(
            (hidden, targets, normalisers, entropy, cotangent), i, settings.chunk_size
        )
        logits, vjp = jax.vjp(functools.partial(_logits, settings), states, head)
        logits = logits if kept is None else kept
        d_states, d_head = vjp(_logit_gradient(settings.distribution, logits, *per_token))
        return _write(d_hidden, d_states, i), d_head

    def step(i: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        d_hidden, d_head = pull_back(i, gradients[0])
        return d_hidden, gradients[1] + d_head

    start = pull_back(last, jnp.zeros_like(hidden), last_logits)
    return *jax.lax.fori_loop(0, last, step, start), None, None


_scores.defvjp(
    lambda settings, *inputs: _forward(settings, *custom_vjp_primal_tree_values(inputs)),
    _backward,
    symbolic_zeros=True,
)
