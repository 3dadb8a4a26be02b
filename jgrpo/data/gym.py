"""Problems from a reasoning-gym task, written `gym:TASK:option=value,...`."""

import ast
import dataclasses
import difflib
from collections.abc import Set
from typing import Any

import reasoning_gym
from reasoning_gym.factory import DATASETS

from jgrpo.data.problem import GymTask, Problem
from jgrpo.errors import InputError

# Item i of a task depends on seed + i alone, so nearby seeds give nearly the same items.
_TRAIN_DEFAULTS = {"seed": 0, "size": 2000}
_EVAL_DEFAULTS = {"seed": 10**9, "size": 256}
_PATIENCE = 1000  # Rejected items in a row, after which a task counts as used up.


def evaluation_problems(spec: str) -> list[Problem]:
    """`size` problems that all differ."""
    return _generate(spec, _EVAL_DEFAULTS, held_out=frozenset(), distinct=True)


def training_problems(spec: str, held_out: Set[str]) -> list[Problem]:
    """`size` problems, none with a text in `held_out`: small tasks repeat under any seed."""
    return _generate(spec, _TRAIN_DEFAULTS, held_out, distinct=False)


def _generate(
    spec: str, defaults: dict[str, int], held_out: Set[str], *, distinct: bool
) -> list[Problem]:
    task = _parse(spec, defaults)
    problems: list[Problem] = []
    taken, index, rejected = set(held_out), 0, 0
    try:
        dataset = reasoning_gym.create_dataset(task.name, **task.options)
        while len(problems) < task.options["size"] and rejected < _PATIENCE:
            entry = dict(dataset[index])
            question = entry.pop("question")
            if question in taken:
                rejected += 1
            else:
                problems.append(Problem(question, entry, f"gym:{task.name}, item {index}", task))
                rejected = 0
            if distinct:
                taken.add(question)
            index += 1
    except Exception as error:
        raise InputError(f"{spec}: {type(error).__name__}: {error}") from error
    if rejected or not problems:
        raise InputError(
            f"{spec} gave only {len(problems)} {'distinct' if distinct else 'not held-out'} "
            "problems; widen the task's options, or lower the size of data.eval"
        )
    return problems


def _parse(spec: str, defaults: dict[str, int]) -> GymTask:
    name, _, text = spec.removeprefix("gym:").partition(":")
    if name not in DATASETS:
        nearest = difflib.get_close_matches(name, DATASETS, n=3)
        hint = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
        raise InputError(f"reasoning-gym has no task {name!r}{hint}")
    try:
        call = ast.parse(f"task({text})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError(text)
        options = {str(option.arg): _value(option.value) for option in call.keywords}
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{spec}: write the options as name=value,name=value") from error
    known = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    if unknown := [option for option in options if option not in known]:
        raise InputError(f"{name} has no option {unknown[0]!r}; it has {', '.join(known)}")
    if any(type(options.get(option, 0)) is not int for option in defaults):
        raise InputError(f"{spec}: seed and size must be whole numbers")
    return GymTask(name, defaults | options)


def _value(node: ast.expr) -> Any:
    """A Python literal; a bare word is text, or a boolean."""
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)
