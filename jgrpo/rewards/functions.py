"""Loading and calling the user's reward functions. This code runs in a worker process."""

import asyncio
import collections
import inspect
import json
import math
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jgrpo.config.functions import Function
from jgrpo.rewards.arguments import ARGUMENTS, OFFERED, Group
from jgrpo.rewards.introspection import functions_used_by, strings_in
from jgrpo.rewards.scores import Failure, Logged, Score
from jgrpo.rewards.verifiers.table import import_libraries
from jgrpo.system import InputError
from jgrpo.system.userfiles import describe

_LARGEST = 1e18  # A larger reward overflows float32 in a group's standard deviation.


class _Loaded(NamedTuple):
    path: Path
    function: Callable[..., Any]
    offered: list[str]  # The optional arguments that the function accepts.


_loaded: dict[str, _Loaded] = {}  # This worker's reward functions, by name.
_runner = asyncio.Runner()  # One event loop for all calls, as the user's async clients expect.


def prepare_worker(
    verifiers: Sequence[str], functions: Sequence[Function], columns: Sequence[str]
) -> None:
    """Imports the verifiers' libraries, loads the reward functions and checks their signatures."""
    import_libraries(verifiers)
    names = [*ARGUMENTS, *columns]
    for function in functions:
        if clash := [name for name in columns if name in ARGUMENTS]:
            raise InputError(
                f"the column {clash[0]!r} has the name of a reward function's argument; rename it "
                "with data.transform"
            )
        path, loaded = function.load(once=True)
        signature = inspect.signature(loaded)
        takes_all = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        offered = [name for name in OFFERED if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(names + offered))
        except TypeError as error:
            raise InputError(
                f"{function} is called with {', '.join(names)} (**kwargs takes those that it does "
                f"not need), and may take {', '.join(OFFERED)}: {error}"
            ) from None
        _loaded[function.name] = _Loaded(path, loaded, offered)
    _rebuild_main([entry.function for entry in _loaded.values()])


def _rebuild_main(functions: Sequence[Callable[..., Any]]) -> None:
    """Recreates `__main__` for functions from a script or a notebook, which arrive without it.

    A process pool that such a function starts looks up its helpers in that module.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for used in (f for function in functions for f in functions_used_by(function)):
        if used.__module__ == "__main__":
            vars(main).update({k: v for k, v in used.__globals__.items() if k[:2] != "__"})


def strings_of(name: str) -> set[str]:
    """Returns the strings in the code of the reward function `name`."""
    return strings_in(_loaded[name].function)


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a function that may be `async`, and returns its result."""
    result = function(**arguments)
    return _runner.run(result) if inspect.iscoroutine(result) else result


class _Log:
    """Collects what one call passes to TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.columns: dict[str, list[Any]] = collections.defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value) if math.isfinite(value) else math.nan))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """Stores the values as plain JSON, which the trainer reads without the user's classes."""
        text = json.dumps(list(values), default=lambda x: getattr(x, "tolist", x.__str__)())
        self.columns[str(column)] += json.loads(text, parse_constant=lambda _: None)


def _call_on(name: str, group: Group, log: _Log) -> Any:
    """Calls a reward function as TRL would. A column overrides an optional argument of its name."""
    _, function, offered = _loaded[name]
    offers = group.offers() | {"log_metric": log.log_metric, "log_extra": log.log_extra}
    return call(function, {key: offers[key] for key in offered} | group.arguments())


def run_function(name: str, group: Group) -> tuple[list[Score], Logged]:
    count, log = len(group.ids), _Log()
    try:
        result = _call_on(name, group, log)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        lines = "".join(traceback.format_exception(error))
        return [Failure("errors", describe(error, _loaded[name].path), lines)] * count, Logged()

    try:
        scores = [_as_score(value, name) for value in result]
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError):
        scores = []
    if len(scores) != count or isinstance(result, dict | set):
        raise InputError(
            f"the reward function {name} must return a finite number or None for each of its "
            f"{count} completions, not {result!r:.200}"
        )
    for column, values in log.columns.items():
        if len(values) != count:
            raise InputError(
                f"the reward function {name} gave log_extra {len(values)} values of {column!r}, "
                f"and must give one for each of its {count} completions"
            )
    return scores, Logged(log.metrics, list(log.columns.items()))


def _as_score(value: Any, name: str) -> Score:
    if isinstance(value, str | bytes) or (value is not None and math.isinf(value)):
        raise ValueError(value)
    if value is not None and math.isnan(value):
        return Failure("nan", f"the reward function {name} returned NaN")
    if value is not None and abs(value) > _LARGEST:
        raise InputError(
            f"the reward function {name} returned {float(value):g}, and a reward must lie within "
            f"{_LARGEST:g} of 0, or its square overflows; scale or clip it"
        )
    return None if value is None else float(value)


def check_form(name: str, group: Group) -> None:
    """Raises if the function fails on text but works on chat messages, or the other way round."""

    def form_error(group: Group) -> str:
        try:
            _call_on(name, group, _Log())
        except (TypeError, AttributeError) as error:
            return describe(error, _loaded[name].path)
        except (Exception, SystemExit):  # The response is made up, so other errors prove nothing.
            pass
        return ""

    if (cause := form_error(group)) and not form_error(group.in_other_form()):
        given, wanted = ("messages", "text") if group.is_chat else ("text", "messages")
        raise InputError(
            f"the reward function {name} expects {wanted}, and is given {given} ({cause}); set "
            f"reward.completions={wanted}"
        )
