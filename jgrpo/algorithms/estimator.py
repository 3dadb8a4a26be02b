"""Calling an advantage estimator, built in or the user's, on each group of a batch."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jgrpo.system.plugins import Plugin

_ROUNDING = 1e-6  # The relative error of a mean in float32.


class Scores(NamedTuple):
    """What an estimator may know of a group. NaN marks a missing reward or score."""

    rewards: Sequence[float]
    lengths: Sequence[int]
    truncated: Sequence[bool]
    by_name: Mapping[str, Sequence[float]]  # Each reward function's scores, before its weight.
    weights: Mapping[str, float]


class Batch(NamedTuple):
    """All the groups of a step, with NaN for whatever a group lacks."""

    rewards: Float[np.ndarray, "groups G"]
    scores: dict[str, Float[np.ndarray, "groups G"]]


def _floats(values: Sequence[float]) -> Float[np.ndarray, " G"]:
    """Rounds to float32 but returns float64, in which the mean of equal values is exact."""
    return np.array(values, np.float32).astype(np.float64)


def are_equal(rewards: Sequence[float]) -> bool:
    values = _floats(rewards)
    return len(set(values[~np.isnan(values)])) <= 1


def _batch_of(groups: Sequence[Scores]) -> Batch:
    width = max(len(group.rewards) for group in groups)

    def stacked(rows: Sequence[Sequence[float]]) -> Float[np.ndarray, "groups G"]:
        return np.stack([_floats([*row, *[np.nan] * (width - len(row))]) for row in rows])

    rewards = stacked([group.rewards for group in groups])
    names = {name: None for group in groups for name in group.by_name}
    scores = {name: stacked([group.by_name.get(name, ()) for group in groups]) for name in names}
    for values in scores.values():
        values[np.isnan(rewards)] = np.nan
    for values in (rewards, *scores.values()):
        values.flags.writeable = False  # Every group's call sees these same arrays.
    return Batch(rewards, scores)


class Estimator(NamedTuple):
    function: Plugin
    eps: float

    def advantages(self, groups: Sequence[Scores], step: int, start: int = 0) -> list[list[float]]:
        """Returns each response's advantage, which is 0 if it has no reward.

        The groups before `start` get none, and count only in the batch's statistics.
        """
        if not groups:
            return []
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of NaN and 0 / 0.
            batch = _batch_of(groups)
            shared = {
                "weights": {name: x for group in groups for name, x in group.weights.items()},
                "batch_mean": float(np.nanmean(batch.rewards)),
                "batch_std": float(np.nanstd(batch.rewards)),
                "batch": batch,
                "step": step,
                "eps": self.eps,
            }
            return [self._of_group(group, shared).tolist() for group in groups[start:]]

    def _of_group(self, group: Scores, shared: dict) -> Float[np.ndarray, " G"]:
        rewards, advantages = _floats(group.rewards), np.zeros(len(group.rewards), np.float32)
        is_scored = ~np.isnan(rewards)
        if len(rewards) == 1 and self.function.is_built_in:  # REINFORCE: there is no baseline.
            return np.nan_to_num(rewards)
        if is_scored.sum() < min(2, len(rewards)):
            return advantages
        result = self.function.call_on(
            "rewards",
            rewards[is_scored],
            scores={name: _floats(x)[is_scored] for name, x in group.by_name.items()},
            lengths=np.array(group.lengths)[is_scored],
            truncated=np.array(group.truncated)[is_scored],
            **shared,
        )
        with self.function.blaming():
            advantages[is_scored] = _checked(result, rewards[is_scored])
        return advantages


def _checked(result: Any, rewards: Float[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    if result is None or np.shape(result) != rewards.shape:
        found = "None" if result is None else f"shape {np.shape(result)}"
        raise ValueError(
            f"it must return an advantage for each reward, of shape {rewards.shape}, not {found}"
        )
    advantages = np.asarray(result, np.float32)
    # On equal rewards, 0 / 0 or the rounding error of a mean stands for an advantage of 0.
    if are_equal(rewards.tolist()) and not (abs(advantages) > _ROUNDING * abs(rewards)).any():
        return np.zeros_like(advantages)
    if not np.isfinite(advantages).all():
        raise ValueError(f"it returned {advantages.tolist()} for the rewards {rewards.tolist()}")
    return advantages
