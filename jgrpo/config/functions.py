"""Parses the keys that name user functions, as `a.py:f + b.py:g:weight=0.5` or as callables."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jgrpo.system import InputError
from jgrpo.system.plugins import Plugin
from jgrpo.system.userfiles import forget, load_function, split_function


class Function(NamedTuple):
    name: str
    target: str | Callable[..., Any]  # `file.py:name`, a built-in's name, or the function.
    options: dict[str, float]

    def __str__(self) -> str:
        options = ",".join(f"{name}={value:.12g}" for name, value in self.options.items())
        where = self.target if isinstance(self.target, str) else f"<{self.name} in Python>"
        return f"{where}:{options}" if options else where

    @property
    def is_built_in(self) -> bool:
        return self.target == self.name

    def load(self, *, once: bool = False) -> tuple[Path, Callable[..., Any]]:
        """Returns the function's file, for error messages, and the function itself.

        With `once`, each file is executed only once.
        """
        if isinstance(self.target, str):
            path, name = split_function(self.target, "a function")
            return path, load_function(path, name, once=once)
        code = getattr(self.target, "__code__", None)
        return Path(code.co_filename if code else self.name), self.target

    def plugin(self, key: str, built_ins: Mapping[str, Any] | None = None) -> Plugin:
        """Loads the function, to be called in this process. `built_ins` has functions by name.

        A file is run only once, so that its functions share its globals. See `forget_files`.
        """
        if built_ins and self.is_built_in:
            return _built_in(key, built_ins[self.name], tuple(self.options.items()))
        try:
            path, function = self.load(once=True)
        except InputError as error:
            raise InputError(f"{key}: {error}") from error
        return Plugin(key, function, self.options, file=None if callable(self.target) else path)


@functools.cache
def _built_in(key: str, function: Callable[..., Any], options: tuple) -> Plugin:
    """Returns the same plugin each time, so that runs in one process share compiled programs."""
    return Plugin(key, function, dict(options), is_built_in=True)


def parse_function(
    value: Any, key: str, *, options: Collection[str] | None = None, built_in: Collection[str] = ()
) -> Function:
    """Parses text, a function or a `(function, {option: value})` pair. None allows any option."""

    def number(name: str, text: Any) -> float:
        if options is not None and name not in options:
            raise InputError(f"{key} has no option {name!r}; it has {', '.join(options) or 'none'}")
        try:
            if math.isfinite(float(text)):
                return int(text) if re.fullmatch(r"\s*-?\d+\s*", str(text)) else float(text)
        except (TypeError, ValueError):
            pass
        raise InputError(f"{key}: {name} must be a finite number, not {text!r}")

    target, given = value if _is_pair(value) else (value, {})
    if isinstance(target, str) and (match := re.fullmatch(r"(.+):(\w+\s*=[^:/]*)", target)):
        pairs = (part.partition("=") for part in match[2].split(","))
        target, given = match[1], {name.strip(): text for name, _, text in pairs} | given
    if isinstance(target, str):
        if built_in and target not in built_in and ".py:" not in target:
            names = ", ".join(built_in)
            raise InputError(f"{key} must be one of {names}, or file.py:name, not {target!r}")
        name = target if target in built_in else split_function(target, key)[1]
    elif callable(target):
        name = getattr(getattr(target, "func", target), "__name__", type(target).__name__)
    else:
        raise InputError(f"{key} must hold functions or file.py:name, not {target!r:.100}")
    return Function(name.strip("<>"), target, {k: number(k, v) for k, v in given.items()})


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], dict)


def parse_functions(
    value: Any,
    key: str,
    *,
    options: Collection[str] | None = (),
    built_in: Collection[str] = (),
    numbered: bool = False,
) -> list[Function]:
    """Parses a key's value: what `parse_function` takes, text with ` + `, or a list.

    If `numbered`, different functions may share a name: the second `f` becomes `f_2`.
    """
    one = functools.partial(parse_function, key=key, options=options, built_in=built_in)

    def several(value: Any) -> list[Function]:
        if isinstance(value, str):
            return [one(part.strip()) for part in value.split(" + ")] if value else []
        if isinstance(value, tuple | list) and not _is_pair(value):
            return [function for part in value for function in several(part)]
        return [] if value is None else [one(value)]

    functions: dict[str, Function] = {}
    for function in several(value):
        name = function.name
        if name in functions and (not numbered or functions[name].target == function.target):
            raise InputError(f"{key} has two functions named {name}; each needs a name of its own")
        name = free_name(name, functions)
        functions[name] = function._replace(name=name)
    return list(functions.values())


def forget_files(functions: Iterable[Function]) -> None:
    """Makes these functions' files run again when they are next loaded."""
    for function in functions:
        if isinstance(function.target, str) and not function.is_built_in:
            forget(split_function(function.target, "a function")[0])


def free_name(name: str, taken: Collection[str]) -> str:
    """Returns `name`, or if that is taken, `name_2`, `name_3` and so on."""
    names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(free for free in names if free not in taken)
