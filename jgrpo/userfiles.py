"""Reading the JSON and Python files that a user names, with errors that name the file."""

import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jgrpo.errors import InputError


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jgrpo"


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def describe(error: BaseException, path: Path) -> str:
    """An exception in one line, with the last line of the user's file that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    where = f"{path}, line {lines[-1]}" if lines else path
    return f"{where}: {type(error).__name__}: {error}"


def split_function(spec: object, key: str) -> tuple[Path, str]:
    """The parts of `file.py:name`, which is the value of `key`."""
    file, _, name = str(spec).rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{key} must be written file.py:name, not {spec!r}")
    return Path(file).expanduser(), name


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Runs a Python file, which may import its neighbours, and returns one of its functions."""
    spec = importlib.util.spec_from_file_location(f"jgrpo_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no Python file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(describe(error, path)) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{path} has no function {name!r}")
    return function
