"""The built-in policy losses at each token. They have the interface of a user's `loss.kind`.

`r` is the ratio of a token's new probability to its old one, and `A` is its advantage.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

PerToken = Float[Array, "B N"]
Metrics = dict[str, PerToken]
OverResponse = Callable[[PerToken], PerToken]  # Gives each token a sum or mean over its response.

# A ratio of at most exp(20) can be squared, for the gradient's norm, without overflowing float32.
_MAX_LOG_RATIO = 20.0


def bounded(log_ratio: PerToken, bound: float = _MAX_LOG_RATIO) -> PerToken:
    return jnp.clip(log_ratio, -bound, bound)


def ppo(
    logprobs: PerToken,
    old_logprobs: PerToken,
    advantages: PerToken,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None = None,
    **_: Any,
) -> tuple[PerToken, Metrics]:
    """`-min(r A, clip(r) A)`. Where `A` is negative, `dual_clip` caps `r` (arXiv 1912.09729)."""
    ratio, low, high = jnp.exp(bounded(logprobs - old_logprobs)), 1 - clip_low, 1 + clip_high
    unclipped, clipped = -advantages * ratio, -advantages * jnp.clip(ratio, low, high)
    is_clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
    # Not `maximum`, which would halve the gradient at a ratio that lies on a bound.
    loss = jnp.where(clipped > unclipped, clipped, unclipped)
    if dual_clip is None:
        return loss, {"clip_fraction": is_clipped}
    if dual_clip <= 1:
        raise ValueError(f"dual_clip must be above 1, not {dual_clip}")
    is_capped = (ratio > dual_clip) & (advantages < 0)
    metrics = {"clip_fraction": is_clipped, "dual_clip_fraction": is_capped}
    return jnp.where(is_capped, -advantages * dual_clip, loss), metrics


def gspo(
    logprobs: PerToken,
    old_logprobs: PerToken,
    sequence_mean: OverResponse,
    dual_clip: float | None = None,
    **more: Any,
) -> tuple[PerToken, Metrics]:
    """PPO's loss with one ratio for a whole response, in the paper's token-level form."""
    mean = jax.lax.stop_gradient(sequence_mean(logprobs - old_logprobs))
    log_ratio = mean + (logprobs - jax.lax.stop_gradient(logprobs))  # Per-token gradients.
    return ppo(log_ratio, jnp.zeros_like(mean), dual_clip=dual_clip, **more)


def rloo(
    logprobs: PerToken,
    old_logprobs: PerToken,
    sequence_sum: OverResponse,
    dual_clip: float | None = None,
    **more: Any,
) -> tuple[PerToken, Metrics]:
    """PPO's loss with a whole response as one action: `r` is the product of its tokens' ratios."""
    total = jax.lax.stop_gradient(sequence_sum(logprobs - old_logprobs))
    # Each token keeps its gradient, times the length by which the `sequence` denominator divides.
    length = sequence_sum(jnp.ones_like(logprobs))
    log_ratio = total + length * (logprobs - jax.lax.stop_gradient(logprobs))
    return ppo(log_ratio, jnp.zeros_like(total), dual_clip=dual_clip, **more)


def cispo(
    logprobs: PerToken,
    old_logprobs: PerToken,
    advantages: PerToken,
    clip_low: float,
    clip_high: float,
    **_: Any,
) -> tuple[PerToken, Metrics]:
    """`-stop_gradient(clip(r)) A log p`: a clipped token keeps its gradient."""
    ratio = jnp.exp(bounded(logprobs - old_logprobs))
    weight = jax.lax.stop_gradient(jnp.clip(ratio, 1 - clip_low, 1 + clip_high))
    return -weight * advantages * logprobs, {"clip_fraction": weight != ratio}


def sapo(
    logprobs: PerToken,
    old_logprobs: PerToken,
    advantages: PerToken,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
    **_: Any,
) -> PerToken:
    """`-4 / tau sigmoid(tau (r - 1)) A`, with a temperature `tau` for each sign of `A`."""
    if min(tau_positive, tau_negative) <= 0:
        raise ValueError("tau_positive and tau_negative must be above 0")
    ratio = jnp.exp(bounded(logprobs - old_logprobs))
    tau = jnp.where(advantages > 0, tau_positive, tau_negative)
    return -4 / tau * jax.nn.sigmoid(tau * (ratio - 1)) * advantages


SURROGATES: dict[Any, Callable[..., Any]] = {f.__name__: f for f in (ppo, gspo, rloo, cispo, sapo)}
