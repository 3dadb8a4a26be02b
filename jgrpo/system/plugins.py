"""Calling a function that a key names, such as a user's loss, with errors that name the key."""

import contextlib
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jgrpo.system.errors import InputError
from jgrpo.system.userfiles import describe


class Plugin:
    """A function with the options that the user gave it. It gets only the keywords that it takes.

    Plugins are equal only if identical, so a function's program is compiled again for each run,
    and sees the current values of a notebook's variables.
    """

    def __init__(
        self,
        key: str,
        function: Callable[..., Any],
        options: Mapping[str, float],
        *,
        file: Path | None = None,  # The file that the key names, if it names one.
        is_built_in: bool = False,
    ) -> None:
        self.key, self.is_built_in = key, is_built_in
        self._function, self._options = function, dict(options)
        plain = _underlying(function)
        self._code = getattr(plain, "__code__", None)
        with self.blaming():
            parameters = inspect.signature(function).parameters.values()
            if inspect.iscoroutinefunction(plain) or inspect.isgeneratorfunction(plain):
                raise TypeError("it must be a plain function, without async or yield")
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        self._named = {p.name: p.default for p in parameters if p.kind not in variadic}
        defaults = self._named | self._options
        self._required = [name for name, x in defaults.items() if x is inspect.Parameter.empty]
        keywords = function.keywords if isinstance(function, functools.partial) else {}
        # The user's values, which replace any that are offered under the same names.
        self._bound = keywords | self._options

        body, numbers = _definition(function)
        self.body_sha256 = _sha256(repr(body).encode())  # Of the function's bytecode and defaults.
        self.sha256 = _sha256(file.read_bytes() if file else repr([body, numbers]).encode())

    def __call__(self, **offered: Any) -> Any:
        self.check_names(offered)
        taken = {k: v for k, v in offered.items() if self._takes_any or k in self._named}
        with self.blaming():
            return self._function(**taken | self._bound)

    def call_on(self, name: str, value: Any, **offered: Any) -> Any:
        """Offers `value` as `name`, or else as the first parameter, whatever that is called."""
        first = next(iter(self._named), name)
        is_renamed = name not in self._named and first in self._required and first not in offered
        return self(**{first if is_renamed else name: value}, **offered)

    def check_names(self, offered: Collection[str]) -> None:
        """Raises unless the function takes every option, and all that it requires is supplied."""
        free = [name for name in self._named if name not in offered]
        unknown = [n for n in self._options if n not in (free if self.is_built_in else self._named)]
        missing = [name for name in self._required if name not in offered]
        with self.blaming():
            if unknown:
                raise ValueError(
                    f"it has no option {unknown[0]!r}; it has {', '.join(free) or 'none'}"
                )
            if missing:
                name = missing[0]
                hint = "" if self.is_built_in else f", or use one of {', '.join(offered)}"
                raise ValueError(f"nothing supplies {name!r}; end the value with :{name}=N{hint}")

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Turns an exception into an `InputError` that names the key and the user's line."""
        try:
            yield
        except _BlamedError:
            raise
        except (Exception, SystemExit) as error:
            cause = str(error)
            if self._code and not self.is_built_in:
                cause = describe(error, Path(self._code.co_filename), self._code.co_firstlineno)
            raise _BlamedError(f"{self.key}: {cause}") from error


class _BlamedError(InputError):
    """An error that already names its key."""


def _underlying(function: Any) -> Any:
    """Returns the plain function behind a partial, a decorator or a callable object."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _underlying(function.func)
    return function if hasattr(function, "__code__") else type(function).__call__


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _definition(function: Any) -> tuple[list[Any], list[float]]:
    """Returns a function's bytecode with its defaults, and the numbers in the variables it uses."""
    plain = _underlying(function)
    if not hasattr(plain, "__code__"):
        return [], []
    defaults = [*(plain.__defaults__ or ()), *(plain.__kwdefaults__ or {}).values()]
    if isinstance(function, functools.partial):
        defaults += [*function.args, *function.keywords.values()]
    variables = [cell.cell_contents for cell in plain.__closure__ or () if cell != types.CellType()]
    variables += getattr(getattr(function, "__self__", function), "__dict__", {}).values()

    def portable(constant: Any) -> Any:
        """Leaves out line numbers, addresses and a set's order. Collects the globals in use."""
        if isinstance(constant, types.CodeType):
            variables.extend(map(plain.__globals__.get, constant.co_names))
            return [constant.co_code, constant.co_names, *map(portable, constant.co_consts)]
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    return [portable(plain.__code__), *_numbers(defaults)], _numbers(variables)


def _numbers(values: list[Any]) -> list[float]:
    return [value for value in values if isinstance(value, int | float)]
