"""The built-in advantage estimators. They have the interface of a user's `loss.advantages`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jgrpo.algorithms.estimator import Batch
from jgrpo.ops.advantages import group_advantages

PerResponse = Float[np.ndarray, " G"]

_group_advantages = jax.jit(group_advantages, static_argnames=("kind", "eps"))


def standard(rewards: PerResponse, eps: float, **_: Any) -> PerResponse:
    return np.asarray(_group_advantages(rewards, kind="standard", eps=eps))


def centered(rewards: PerResponse, **_: Any) -> PerResponse:
    return np.asarray(_group_advantages(rewards, kind="centered"))


def rloo(rewards: PerResponse, **_: Any) -> PerResponse:
    return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)


def batch(rewards: PerResponse, batch_std: float, eps: float, **_: Any) -> PerResponse:
    return (rewards - rewards.mean()) / (batch_std + eps)


def per_reward(
    scores: Mapping[str, PerResponse],
    weights: Mapping[str, float],
    batch: Batch,
    eps: float,
    **_: Any,
) -> PerResponse:
    """The weighted sum of each function's standardised scores, standardised over the batch."""

    def summed(scores: Mapping[str, Float[np.ndarray, "*groups G"]]) -> np.ndarray:
        parts = [
            weights[name] * (x - np.nanmean(x, -1)[..., None]) / (np.nanstd(x, -1) + eps)[..., None]
            for name, x in scores.items()
        ]
        total = np.nansum(parts, axis=0)
        # Scores that cancel leave a trace of `eps`, which the batch's deviation could blow up.
        return np.where(abs(total) > 1e-6 * np.nansum(np.abs(parts), axis=0), total, 0.0)

    # Every group's sums have a mean of 0, so the batch's mean need not be subtracted.
    return summed(scores) / (summed(batch.scores)[~np.isnan(batch.rewards)].std() + eps)


def pass_at_k(rewards: PerResponse, eps: float, k: int, **_: Any) -> PerResponse:
    """Gives each subset of `k` responses its best reward, and standardises over all subsets.

    A response's advantage is the mean over the subsets that hold it. For rewards of 0 and 1 this
    is the paper's closed form.
    """
    size, ordered = len(rewards), np.sort(rewards)
    k = min(int(k), size)  # Some responses may have no reward.
    # The share of subsets whose best response has each rank.
    shares = np.array([math.comb(rank, k - 1) / math.comb(size, k) for rank in range(size)])
    gaps = ordered - ordered[-1]  # So that equal rewards give exactly 0.
    mean = shares @ gaps
    deviation = np.sqrt(shares @ (gaps - mean) ** 2)
    # A subset that holds a response has it as its best, or else a response of a higher rank.
    as_best = shares * size / k * gaps
    beaten = as_best * (k - 1) / np.maximum(np.arange(size), 1)
    expected = as_best + beaten[::-1].cumsum()[::-1] - beaten
    return (expected - mean)[np.searchsorted(ordered, rewards)] / (deviation + eps)
