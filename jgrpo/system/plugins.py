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
        self._code = getattr(_underlying(function), "__code__", None)
        content = file.read_bytes() if file else repr(_definition(function)).encode()
        self.sha256 = hashlib.sha256(content).hexdigest()  # Changes when the user edits the code.
        with self.blaming():
            parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        self._named = {p.name: p.default for p in parameters if p.kind not in variadic}
        defaults = self._named | self._options
        self._required = [name for name, x in defaults.items() if x is inspect.Parameter.empty]

    def __call__(self, **offered: Any) -> Any:
        self.check_names(offered)
        taken = {k: v for k, v in offered.items() if self._takes_any or k in self._named}
        with self.blaming():
            return self._function(**taken, **self._options)

    def call_on(self, name: str, value: Any, **offered: Any) -> Any:
        """Offers `value` as `name`, or else as the first parameter, whatever that is called."""
        first = next(iter(self._named), name)
        is_renamed = name not in self._named and first in self._required and first not in offered
        return self(**{first if is_renamed else name: value}, **offered)

    def check_names(self, offered: Collection[str]) -> None:
        """Raises unless the function takes every option, and all that it requires is supplied."""
        free = [name for name in self._named if name not in offered]
        with self.blaming():
            for name in self._options.keys() - free:
                raise ValueError(f"it has no option {name!r}; it has {', '.join(free) or 'none'}")
            for name in (name for name in self._required if name not in offered):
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


def _definition(function: Any) -> list[Any]:
    """Describes a function that was given in Python: its bytecode, and the numbers that it uses."""
    plain = _underlying(function)
    if not hasattr(plain, "__code__"):
        return []
    values = [cell.cell_contents for cell in plain.__closure__ or () if cell != types.CellType()]
    values += [*(plain.__defaults__ or ()), *(plain.__kwdefaults__ or {}).values()]
    if isinstance(function, functools.partial):
        values += [*function.args, *function.keywords.values()]

    def portable(constant: Any) -> Any:
        """Leaves out line numbers, addresses and a set's order. Collects the globals in use."""
        if isinstance(constant, types.CodeType):
            values.extend(map(plain.__globals__.get, constant.co_names))
            return [constant.co_code, constant.co_names, *map(portable, constant.co_consts)]
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    return [portable(plain.__code__), *(x for x in values if isinstance(x, int | float))]
