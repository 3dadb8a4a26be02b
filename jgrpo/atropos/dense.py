"""Converting a reply of `/batch` to dense arrays, for use in your own training loop."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jgrpo.algorithms.advantages import standard
from jgrpo.atropos.groups import IGNORED, Limits, RejectedError, Trajectory, read_group
from jgrpo.config.sections.update import LossConfig
from jgrpo.system import InputError

_MULTIPLE = 64


class DenseBatches(NamedTuple):
    """Lists with one array per batch. Position `t` of `tokens` predicts `labels` at `t`."""

    tokens: list[Int[np.ndarray, "B T"]]
    labels: list[Int[np.ndarray, "B T"]]  # -100 where nothing is trained.
    advantages: list[Float[np.ndarray, "B #T"]]  # Per row, or per token if a group has those.
    temperatures: list[Float[np.ndarray, "B 1 1"]]
    logprobs: list[Float[np.ndarray, "B T"]] | None  # 0 without a label; NaN where one is missing.


def pad_data_to_good_offset(
    data: Mapping[str, Any], batch_size: int, extract_inference_logprobs: bool = True
) -> DenseBatches:
    """Shifts the sequences, pads them to a common multiple of 64, and splits them into batches.

    Args:
      data: The reply of `/batch`. It is not modified.
      batch_size: Rows in each batch. The last batch is padded with rows that have no labels.
      extract_inference_logprobs: If false, or if no sequence has any, `logprobs` is None.

    Raises:
      ValueError: A group is malformed.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    if not isinstance(data, Mapping) or "batch" not in data:
        raise InputError("data must be a reply of /batch, with the key 'batch'")
    rows: list[Trajectory] = []
    values: list[float | np.ndarray] = []  # Each row's advantage.
    for number, group in enumerate(data["batch"] or ()):
        try:
            rows += (trajectories := read_group(group, Limits()))
        except RejectedError as error:
            raise InputError(f"group {number}: {error}") from error
        scores = np.array([trajectory.score for trajectory in trajectories], np.float32)
        estimates = standard(scores, LossConfig.advantage_eps) if len(scores) > 1 else scores
        values += map(Trajectory.advantage, trajectories, estimates.tolist())

    longest = max((len(row.tokens) - 1 for row in rows), default=0)
    count = math.ceil(len(rows) / batch_size)
    shape = count * batch_size, max(1, math.ceil(longest / _MULTIPLE)) * _MULTIPLE + 1
    tokens, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
    advantages, logprobs = np.zeros((2, *shape), np.float32)
    temperatures = np.ones((shape[0], 1, 1), np.float32)
    for i, row in enumerate(rows):
        at = i, slice(len(row.tokens))
        tokens[at], labels[at] = row.tokens, np.where(row.is_trained, row.tokens, IGNORED)
        advantages[at if np.ndim(values[i]) else i] = values[i]
        logprobs[at], temperatures[i] = np.where(row.is_trained, row.logprobs, 0), row.temperature

    def batched(array: np.ndarray) -> list[np.ndarray]:
        return list(array.reshape(count, batch_size, *array.shape[1:]))

    is_per_token = any(map(np.ndim, values))
    has_logprobs = extract_inference_logprobs and any(np.isfinite(r.logprobs).any() for r in rows)
    return DenseBatches(
        batched(tokens[:, :-1]),
        batched(labels[:, 1:]),
        batched(advantages[:, 1:] if is_per_token else advantages[:, :1]),
        batched(temperatures),
        batched(logprobs[:, 1:]) if has_logprobs else None,
    )
