"""Rows from a reasoning-gym task, or from a weighted composite of tasks."""

import dataclasses
import difflib
from collections.abc import Iterator, Set
from typing import Any

import reasoning_gym
from reasoning_gym.composite import DatasetSpec
from reasoning_gym.factory import DATASETS

from jgrpo.data.problem import GymTask, Row, key_of
from jgrpo.data.readers.reader import Role
from jgrpo.errors import InputError

# Item i of a task depends on seed + i alone, so nearby seeds give nearly the same items.
_DEFAULTS = {"train": {"seed": 0, "size": 2000}, "eval": {"seed": 10**9, "size": 256}}
_PATIENCE = 1000  # Rejected items in a row, after which a task counts as used up.


def generate(name: str, options: dict[str, Any], role: Role, held_out: Set[int]) -> Iterator[Row]:
    """`size` rows. Small tasks repeat under any seed, so they are held out by their text.

    No question has its key in `held_out`, and those for evaluation all differ.
    """
    options = _DEFAULTS[role] | options
    if any(type(options[option]) is not int for option in _DEFAULTS[role]):
        raise InputError(f"gym:{name}: seed and size must be whole numbers")
    rows, taken, count, rejected = _rows(name, options), set(held_out), 0, 0
    while count < options["size"]:
        row = next(rows)
        if (key := key_of(row.values["question"])) not in taken:
            yield row
            count, rejected = count + 1, 0
        elif (rejected := rejected + 1) == _PATIENCE:
            raise InputError(
                f"gym:{name} gave only {count} {'distinct' if role == 'eval' else 'not held-out'} "
                "problems; widen the task's options, or lower the size of data.eval"
            )
        if role == "eval":
            taken.add(key)


def _rows(name: str, options: dict[str, Any]) -> Iterator[Row]:
    if name == "composite":
        specs = _members(options)
        tasks = {spec.name: GymTask(spec.name, spec.config) for spec in specs}
        options = {"seed": options["seed"], "size": options["size"], "datasets": specs}
    else:
        _check(name, options)
    try:
        dataset = reasoning_gym.create_dataset(name, **options)
        for index in range(2**63 - 1):
            entry = dict(dataset[index])
            if name == "composite":
                task = tasks[entry["metadata"]["source_dataset"]]
            else:
                task = GymTask(name, options)
            yield Row(entry, f"gym:{name}, item {index}", task)
    except Exception as error:
        raise InputError(f"gym:{name}: {type(error).__name__}: {error}") from error


def _members(options: dict[str, Any]) -> list[DatasetSpec]:
    """From `TASK=WEIGHT` and `TASK={'weight': WEIGHT, 'option': value}`."""
    specs: list[DatasetSpec] = []
    for name, given in options.items():
        if name in _DEFAULTS["train"]:
            continue
        config = dict(given) if isinstance(given, dict) else {"weight": given}
        weight = config.pop("weight", 1)
        _check(name, config)
        if type(weight) not in (int, float) or not weight > 0:
            raise InputError(f"gym:composite: the weight of {name} must be above 0, not {weight!r}")
        shared = {"seed": options["seed"] + len(specs) + 1, "size": options["size"]}
        specs.append(DatasetSpec(name, weight, shared | config))
    if not specs:
        raise InputError("name the tasks and their weights: gym:composite:chain_sum=3,gcd=1")
    return specs


def _check(name: str, options: dict[str, Any]) -> None:
    if name not in DATASETS:
        nearest = difflib.get_close_matches(name, DATASETS, n=3)
        hint = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
        raise InputError(f"reasoning-gym has no task {name!r}{hint}")
    known = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    if unknown := [option for option in options if option not in known]:
        raise InputError(f"{name} has no option {unknown[0]!r}; it has {', '.join(known)}")
