"""Policy-gradient losses over rows of packed sequences.

Every array has one entry per predicted token. `sequences` numbers the sequences of a row from 0,
and is -1 on padding.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jgrpo.ops.surrogates import SURROGATES, Metrics, PerToken, bounded

Scalar = Float[Array, ""]
Estimator = Literal["k1", "k2", "k3", "ratio_k1"]
Denominator = Literal["token", "sequence", "constant"]
ImportanceMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]

_MAX_LOG_IMPORTANCE = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """What `policy_loss` computes. `docs/reference.md` gives the settings of each named method.

    `surrogate` is `ppo`, `gspo`, `rloo`, `cispo`, `sapo` or a function. The function gets the
    keywords that `docs/research.md` lists, and must ignore those that it does not use. It returns
    each token's loss, and may add a dict of per-token metrics. `policy_loss` averages them.
    """

    surrogate: str | Callable[..., Any] = "ppo"
    clip_low: float | None = 0.2
    clip_high: float | None = 0.2
    denominator: Denominator = "sequence"
    constant_length: int = 1  # The length that the `constant` denominator gives every sequence.
    kl_coef: float = 0.0
    kl_estimator: Estimator = "k3"
    importance_cap: float | None = None
    sampler_is_old: bool = False  # Tells the caller to pass the sampler's logprobs as `old`.
    importance_mode: ImportanceMode = "token_truncate"
    off_policy_threshold: float | None = None
    entropy_coef: float = 0.0
    top_entropy_fraction: float = 1.0  # Tells the caller which tokens to pass as `selected`.

    @property
    def is_zero_without_advantage(self) -> bool:
        """Whether a response whose advantages are all 0 counts only in the denominator."""
        surrogate = self.surrogate
        is_built_in = isinstance(surrogate, str) or getattr(surrogate, "is_built_in", False)
        reads_all = self.kl_coef or self.entropy_coef or self.top_entropy_fraction < 1
        return is_built_in and not reads_all


class Logprobs(NamedTuple):
    """The sampled tokens' logprobs under each policy that a loss may need."""

    new: PerToken
    old: PerToken | None = None  # Before this batch's first update. None: the same as `new`.
    sampler: PerToken | None = None  # As the sampler reported them. `importance_cap` needs them.
    untruncated: PerToken | None = None  # `new` without top-p and top-k. None: the same as `new`.
    reference: PerToken | None = None  # The reference model's, untruncated. `kl_coef` needs them.
    entropy: PerToken | None = None  # Of the new policy, untruncated. `entropy_coef` needs it.


class Totals(NamedTuple):
    """The size of the whole mini-batch, so that its micro-batches' losses add up to its loss."""

    tokens: Scalar | float
    sequences: Scalar | float


def _sequence_sums(values: PerToken, sequences: Int[Array, "B N"]) -> PerToken:
    """Gives each token the sum of `values` over its sequence. The result on padding is junk."""

    def row(values: Float[Array, "N"], ids: Int[Array, "N"]) -> Float[Array, "N"]:
        return jax.ops.segment_sum(values, ids, num_segments=len(ids))[ids]

    return jax.vmap(row)(values, sequences)


def _sequence_lengths(sequences: Int[Array, "B N"]) -> PerToken:
    return jnp.maximum(_sequence_sums(jnp.ones(sequences.shape), sequences), 1)


def _sequence_means(values: PerToken, sequences: Int[Array, "B N"]) -> PerToken:
    return _sequence_sums(values, sequences) / _sequence_lengths(sequences)


def kl_estimate(
    logprobs: PerToken, reference: PerToken, ratio: PerToken, *, estimator: Estimator
) -> PerToken:
    """A one-sample estimate of KL(policy || reference). `ratio` is new over old policy."""
    d = bounded(logprobs - reference)
    match estimator:
        case "k1":
            return d
        case "k2":
            return d**2 / 2
        case "k3":
            return jnp.expm1(-d) + d
        case "ratio_k1":
            return ratio * d
    raise ValueError(f"unknown KL estimator {estimator!r}")


def importance_weights(
    log_ratio: PerToken, sequences: Int[Array, "B N"], *, cap: float, mode: ImportanceMode
) -> tuple[PerToken, Metrics]:
    """Corrects for a sampler that differs from the trainer. `log_ratio` is trainer over sampler."""
    if mode not in get_args(ImportanceMode):
        raise ValueError(f"unknown importance mode {mode!r}")
    if mode.startswith("sequence"):
        log_ratio = _sequence_sums(log_ratio, sequences)
    ratio = jnp.exp(bounded(log_ratio, _MAX_LOG_IMPORTANCE))
    if mode.endswith("truncate"):
        return jnp.minimum(ratio, cap), {}
    return jnp.where(ratio > cap, 0.0, ratio), {"mismatch/masked": ratio > cap}


def aggregate(
    values: PerToken,
    sequences: Int[Array, "B N"],
    totals: Totals,
    *,
    denominator: Denominator,
    constant_length: int = 1,
) -> Scalar:
    """These rows' share of the batch's mean of `values`. `denominator` picks the kind of mean."""
    count: Array | float
    match denominator:
        case "token":
            count = totals.tokens
        case "sequence":
            count = totals.sequences * _sequence_lengths(sequences)
        case "constant":
            count = totals.sequences * constant_length
        case _:
            raise ValueError(f"unknown denominator {denominator!r}")
    return jnp.where(sequences >= 0, values / jnp.maximum(count, 1), 0.0).sum()


def _needed(value: PerToken | None, message: str) -> PerToken:
    if value is None:
        raise ValueError(message)
    return value


def _surrogate_loss(
    logprobs: Logprobs, advantages: PerToken, sequences: Int[Array, "B N"], objective: Objective
) -> tuple[PerToken, Metrics]:
    """Calls the surrogate, and checks what it returns."""
    if not callable(surrogate := SURROGATES.get(objective.surrogate, objective.surrogate)):
        raise ValueError(f"unknown surrogate {surrogate!r}")
    result = surrogate(
        logprobs=logprobs.new,
        old_logprobs=logprobs.old,
        advantages=advantages,
        sampler_logprobs=logprobs.sampler,
        reference_logprobs=logprobs.reference,
        untruncated_logprobs=logprobs.untruncated,
        entropy=logprobs.entropy,
        sequence_mean=lambda x: _sequence_means(x.astype(jnp.float32), sequences),
        sequence_sum=lambda x: _sequence_sums(x.astype(jnp.float32), sequences),
        clip_low=objective.clip_low,
        clip_high=objective.clip_high,
    )
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    shape = sequences.shape
    if getattr(loss, "shape", None) != shape:
        found = f"shape {loss.shape}" if hasattr(loss, "shape") else f"{loss!r:.60}"
        raise ValueError(f"it must return a loss for each token, of shape {shape}, not {found}")
    if not isinstance(metrics, dict) or any(
        jnp.shape(x) not in ((), shape) for x in metrics.values()
    ):
        raise ValueError(f"its metrics must be a dict of numbers or of arrays of shape {shape}")
    return loss, {
        name if name == "clip_fraction" else f"loss/{name}": jnp.broadcast_to(x, shape)
        for name, x in metrics.items()
    }


def policy_loss(
    logprobs: Logprobs,
    advantages: PerToken,
    sequences: Int[Array, "B N"],
    totals: Totals,
    selected: Bool[Array, "B N"] | None = None,
    *,
    objective: Objective,
) -> tuple[Scalar, dict[str, Scalar]]:
    """These rows' share of the batch's loss, and of its per-token metrics, such as `kl`.

    If `selected` is given, other tokens have no policy term, but still count in the denominator.
    """
    # Zero the padding first: a NaN that is masked only afterwards still reaches the gradient.
    logprobs, advantages = jax.tree.map(
        lambda x: jnp.where(sequences >= 0, x, 0.0), (logprobs, advantages)
    )
    new, constant = logprobs.new, jax.lax.stop_gradient
    old = constant(new if logprobs.old is None else logprobs.old)
    whole = new if logprobs.untruncated is None else logprobs.untruncated
    sampler, reference = constant((logprobs.sampler, logprobs.reference))
    logprobs = Logprobs(new, old, sampler, whole, reference, logprobs.entropy)
    loss, metrics = _surrogate_loss(logprobs, advantages, sequences, objective)

    if selected is not None:
        loss = jnp.where(selected, loss, 0.0)
        metrics["tokens/selected_fraction"] = selected
    if objective.off_policy_threshold is not None:
        gap = _needed(sampler, "off_policy_threshold needs the sampler's logprobs") - constant(new)
        is_far = _sequence_means(gap, sequences) > objective.off_policy_threshold
        metrics["mismatch/off_policy"] = is_dropped = is_far & (advantages < 0)
        loss = jnp.where(is_dropped, 0.0, loss)
    if objective.importance_cap is not None:
        log_ratio = old - _needed(sampler, "importance_cap needs the sampler's logprobs")
        weights, more = importance_weights(
            log_ratio, sequences, cap=objective.importance_cap, mode=objective.importance_mode
        )
        loss, metrics = loss * weights, metrics | more
    if objective.kl_coef:
        metrics["kl"] = kl_estimate(
            whole,
            _needed(reference, "kl_coef needs the reference's logprobs"),
            jnp.exp(bounded(new - old)),
            estimator=objective.kl_estimator,
        )
        loss += objective.kl_coef * metrics["kl"]

    total = aggregate(
        loss,
        sequences,
        totals,
        denominator=objective.denominator,
        constant_length=objective.constant_length,
    )
    per_token = functools.partial(
        aggregate, sequences=sequences, totals=totals, denominator="token"
    )
    if objective.entropy_coef:
        entropy = _needed(logprobs.entropy, "entropy_coef needs the entropy")
        total -= objective.entropy_coef * per_token(entropy)
    return total, {name: per_token(x.astype(jnp.float32)) for name, x in metrics.items()}
