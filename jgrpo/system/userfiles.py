"""Reading the JSON and Python files that a user names, with errors that name the file."""

import importlib.abc
import importlib.util
import json
import os
import sys
import traceback
import urllib.parse
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from jgrpo.system.errors import InputError


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jgrpo"


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON file that must hold an object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def describe(error: BaseException, path: Path, line: int | None = None) -> str:
    """Formats an exception with the last line of the user's file in its traceback, or `line`."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    line = lines[-1] if lines else line
    where = f"{path}, line {line}" if line else path
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{where}: {kind}{error}"


def split_function(spec: object, key: str) -> tuple[Path, str]:
    """Splits `file.py:name` into its path and name. `key` names the setting in an error."""
    file, _, name = str(spec).rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{key} must be written file.py:name, not {spec!r}")
    return Path(file).expanduser(), name


def _module_name(path: Path) -> str:
    quoted = urllib.parse.quote(os.fsencode(path.resolve())).replace(".", "%2E")
    return f"{__name__}.{quoted}"


def forget(path: Path) -> None:
    """Makes the next `load_function` run the file again, as the user may have edited it."""
    sys.modules.pop(_module_name(path), None)


def load_function(path: Path, name: str, *, once: bool = False) -> Callable[..., Any]:
    """Runs a Python file, which may import its neighbours, and returns one of its functions.

    With `once`, a file that this process has already run is not run again, so it keeps its globals.
    """
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"there is no Python file {path}")
    if not once:
        forget(path)
    try:
        module = importlib.import_module(_module_name(path))
    except (Exception, SystemExit) as error:
        raise InputError(describe(error, path)) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{path} has no function {name!r}")
    return function


class _UserFiles(importlib.abc.MetaPathFinder):
    """Makes a user's file a submodule of this one, with its quoted path as its name.

    Pickle refers to a function by its module's name, so any other process can then find it.
    """

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, quoted = name.rpartition(".")
        if package != __name__ or not quoted.endswith("%2Epy"):
            return None
        path = Path(os.fsdecode(urllib.parse.unquote_to_bytes(quoted)))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        return importlib.util.spec_from_file_location(name, path)


__path__: list[str] = []  # Only a module that has this can have submodules.
sys.meta_path.append(_UserFiles())
