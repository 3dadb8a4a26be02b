"""What runs in the reward worker: a verifier or the user's function, on one group."""

import asyncio
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jgrpo.errors import InputError
from jgrpo.rewards.verifiers import verify
from jgrpo.userfiles import describe, load_function, split_function

ARGUMENTS = ("prompts", "completions", "completion_ids")


class RewardError(Exception):
    """Scoring one group failed. Other groups may still succeed."""


def load_verifiers(names: Sequence[str]) -> None:
    if any("reasoning_gym" in name for name in names):
        importlib.import_module("reasoning_gym")


def run_verifiers(checks: Sequence[tuple[str, Any]], responses: list[str]) -> list[float]:
    """For each response, the sum of its scores under each verifier and ground truth."""
    rewards = [0.0] * len(responses)
    for name, ground_truth in checks:
        try:
            for i, response in enumerate(responses):
                rewards[i] += verify(name, response, ground_truth)
        except Exception as error:
            raise RewardError(f"the {name} verifier: {type(error).__name__}: {error}") from None
    return rewards


@functools.cache
def _load(spec: str) -> tuple[Path, Callable[..., Any]]:
    path, name = split_function(spec, "reward.function")
    return path, load_function(path, name)


def check_function(spec: str, columns: list[str]) -> None:
    """Loads the user's function, and makes sure that it takes what it will be given."""
    if clash := [name for name in columns if name in ARGUMENTS]:
        raise InputError(f"the column {clash[0]!r} has the name of a reward function's argument")
    names = [*ARGUMENTS, *columns]
    try:
        inspect.signature(_load(spec)[1]).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"{spec} is called with {', '.join(names)} (**kwargs takes those that it does not "
            f"need): {error}"
        ) from None


def run_function(
    spec: str,
    prompt: str | list[dict[str, str]],
    columns: dict[str, Any],
    responses: list[str],
    ids: list[list[int]],
) -> list[float]:
    """Calls the user's function as TRL would. NaN stands for a sample that it skipped."""
    path, function = _load(spec)
    count = len(responses)
    chats = [[{"role": "assistant", "content": text}] for text in responses]
    try:
        result = function(
            prompts=[prompt] * count,
            completions=responses if isinstance(prompt, str) else chats,
            completion_ids=ids,
            **{name: [value] * count for name, value in columns.items()},
        )
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
    except (Exception, SystemExit) as error:
        raise RewardError(describe(error, path)) from None

    try:
        rewards = [_as_reward(value) for value in result]
    except (TypeError, ValueError, OverflowError):
        rewards = []
    if len(rewards) != count or isinstance(result, dict | set):
        raise InputError(
            f"{spec} must return a finite number or None for each of its {count} completions, "
            f"not {result!r:.200}"
        )
    return rewards


def _as_reward(value: Any) -> float:
    # Beyond 1e18, the squares in a group's float32 deviation overflow.
    if isinstance(value, str | bytes) or (value is not None and abs(value) > 1e18):
        raise ValueError(value)
    return math.nan if value is None else float(value)
