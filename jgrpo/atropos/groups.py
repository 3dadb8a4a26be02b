"""Validating a group from Atropos's `/batch`, and aligning each of its fields to its tokens."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jgrpo.system import InputError

IGNORED = -100  # In `masks`, a token that is not trained on.
COLDEST = 1e-5  # Lower temperatures are greedy.

Reason = Literal["malformed", "lengths", "vocabulary", "masks", "temperature", "too_long", "images"]


class RejectedError(InputError):
    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


class Limits(NamedTuple):
    vocabulary: int = 2**31
    length: float = math.inf


class Trajectory(NamedTuple):
    tokens: Int[np.ndarray, " T"]
    is_trained: Bool[np.ndarray, " T"]  # False for the first token, which nothing predicts.
    logprobs: Float[np.ndarray, " T"]  # NaN where there is none.
    score: float
    supplied: float | Float[np.ndarray, " T"] | None  # The environment's advantage, if it set one.
    temperature: float

    def advantage(self, estimated: float) -> float | Float[np.ndarray, " T"]:
        return estimated if self.supplied is None else self.supplied


def read_group(group: Any, limits: Limits, *, temperature: float = 1.0) -> list[Trajectory]:
    """Returns a group's trajectories, or raises `RejectedError`. `temperature` is the default."""
    if not (isinstance(group, Mapping) and _count(group.get("tokens"), "tokens")):
        raise RejectedError("malformed", "it has no sequences")
    if group.get("images"):
        raise RejectedError("images", "it has images, and jgrpo trains on text only")
    size = len(group["tokens"])

    def column(name: str, *, is_needed: bool = False) -> Any:
        count = _count(group.get(name), name)
        if count != size and (count or is_needed):
            raise RejectedError("lengths", f"it has {size} sequences, and {count} {name}")
        return group[name] if count else [None] * size

    scores = _numbers(column("scores", is_needed=True), "scores").tolist()
    shared = [_settings(group.get(name)) for name in ("generation_params", "group_overrides")]
    sequences = zip(group["tokens"], column("masks", is_needed=True), strict=True)
    overrides, sampled, supplied = map(column, ("overrides", "inference_logprobs", "advantages"))
    trajectories = []
    for i, score in enumerate(scores):
        tokens, is_marked = _sequence(*next(sequences), limits)
        override, given = _settings(overrides[i]), _aligned(supplied[i], is_marked, "advantages")
        logprobs = _aligned(sampled[i], is_marked, "inference_logprobs")
        if logprobs is None:
            logprobs = np.full(len(tokens), math.nan)
        is_zeroed = override.get("set_advantage_to_zero")
        trajectories.append(
            Trajectory(
                tokens,
                is_marked & (np.arange(len(tokens)) > 0),
                np.where(is_marked & (logprobs <= 0), logprobs, math.nan),  # 1.0 is a placeholder.
                score,
                0.0 if is_zeroed else given,
                _temperature([override, *shared], temperature),
            )
        )
    return trajectories


def _count(value: Any, name: str) -> int:
    if not (value is None or isinstance(value, list | tuple | np.ndarray)):
        raise RejectedError("malformed", f"its {name} are not a list")
    return 0 if value is None else len(value)


def _settings(value: Any) -> Mapping[str, Any]:
    if value and not isinstance(value, Mapping):
        raise RejectedError("malformed", f"it has {value!r:.40} in place of a dict")
    return value or {}


def _numbers(values: Any, name: str, kinds: str = "iuf") -> np.ndarray:
    """Returns `values` as an array, if it is a flat list of numbers that float32 can hold."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    is_flat = array.ndim == 1 and (array.dtype.kind in kinds or not len(array))
    if not (is_flat and (np.abs(array) <= np.finfo(np.float32).max).all()):
        wanted = "finite" if "f" in kinds else "whole"
        raise RejectedError("malformed", f"its {name} are not lists of {wanted} numbers")
    return array


def _sequence(
    tokens: Any, masks: Any, limits: Limits
) -> tuple[Int[np.ndarray, " T"], Bool[np.ndarray, " T"]]:
    """Returns a sequence's validated tokens, and which of them its mask marks for training."""
    tokens, masks = _numbers(tokens, "tokens", "iu"), _numbers(masks, "masks", "iu")
    if len(tokens) != len(masks) or not len(tokens):
        raise RejectedError(
            "lengths", f"a sequence has {len(tokens)} tokens, and its mask {len(masks)}"
        )
    if len(tokens) > limits.length:
        raise RejectedError(
            "too_long",
            f"a sequence has {len(tokens)} tokens, and a pack or the model's context takes "
            f"{limits.length}; see trainer.pack_length",
        )
    if len(odd := tokens[(tokens < 0) | (tokens >= limits.vocabulary)]):
        raise RejectedError(
            "vocabulary", f"token {odd[0]} is outside the vocabulary; is the tokenizer the model's?"
        )
    if ((masks != IGNORED) & (masks != tokens)).any():
        raise RejectedError("masks", f"a mask holds other values than {IGNORED} and its tokens")
    return tokens.astype(np.int32), masks != IGNORED


def _aligned(
    values: Any, is_marked: Bool[np.ndarray, " T"], name: str
) -> Float[np.ndarray, " T"] | None:
    """Aligns `values`, given per token or per marked token, to the tokens. Unmarked ones get 0."""
    if not (count := _count(values, name)):
        return None
    if count not in (len(is_marked), is_marked.sum()):
        raise RejectedError(
            "lengths",
            f"a sequence has {len(is_marked)} tokens, {is_marked.sum()} of them trained, and "
            f"{count} {name}",
        )
    numbers, aligned = _numbers(values, name), np.zeros(len(is_marked))
    aligned[is_marked] = numbers[is_marked] if count == len(is_marked) else numbers
    return aligned


def _temperature(settings: list[Mapping[str, Any]], default: float) -> float:
    stated = (level["temperature"] for level in settings if level.get("temperature") is not None)
    value = next(stated, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not COLDEST <= value < 1e30:
        raise RejectedError("temperature", f"a temperature must be above 0, not {value!r:.40}")
    return float(value)
