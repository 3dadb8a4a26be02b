"""Chooses the reader for a source.

`datasets` and reasoning-gym take a second each to import, so they are imported only when needed.
"""

import hashlib
import os
import pickle
from collections.abc import Collection, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from jgrpo.data.accounting import Report
from jgrpo.data.instructions.prompts import open_generated
from jgrpo.data.problem import Row
from jgrpo.data.readers.files import open_files
from jgrpo.data.readers.reader import Reader, Role
from jgrpo.data.readers.traces import open_traces
from jgrpo.data.rows.row_size import MAX_DEPTH
from jgrpo.data.source import Source
from jgrpo.system import InputError


def open_source(source: Source, role: Role, known: Collection[str], held_out: Set[int]) -> Reader:
    """Returns the reader for a source.

    `known` has the column names to look for. A gym task skips prompts whose key is in `held_out`.
    """
    location, options = source.location, source.options
    if source.kind == "gym":
        return _open_task(location, options, role, held_out)
    if source.kind == "generated":
        return open_generated(location, options, role)
    if source.kind == "traces":
        return open_traces(location, options)
    if isinstance(location, list | tuple):
        return _open_list(location, source.name)
    folder = Path(os.path.expanduser(location)) if source.kind == "files" else None
    if folder and not _is_saved_dataset(folder):
        return open_files(location, options, role, known)

    from jgrpo.data.readers import hub

    if folder:
        return hub.open_saved(folder, options, role)
    if source.kind == "hub":
        return hub.open_hub(location, options, role)
    return hub.open_dataset(location, source.name)


def _is_saved_dataset(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.isfile(folder / name)

    return has("dataset_dict.json") or (has("state.json") and has("dataset_info.json"))


def _open_task(name: str, options: dict[str, Any], role: Role, held_out: Set[int]) -> Reader:
    def rows(_: Report) -> Iterator[Row]:
        from jgrpo.data.readers import gym

        return gym.generate(name, options, role, held_out)

    return Reader(None if "server" in options else (name, role, sorted(held_out)), rows)


def _open_list(items: Sequence[Any], name: str) -> Reader:
    digest = hashlib.sha256()
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise InputError(f"{name}, index {index}: expected a dict, not {item!r:.40}")
        try:
            digest.update(pickle.dumps(item))
        except Exception as error:  # Pickling a user's object can raise any exception.
            raise InputError(f"{name}, index {index}: cannot be pickled: {error}") from error

    def rows(_: Report) -> Iterator[Row]:
        for index, item in enumerate(items):
            yield Row(_without_arrays(item), f"{name}, index {index}")

    return Reader(digest.hexdigest(), rows)


def _without_arrays(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Converts NumPy arrays and scalars, which pandas produces, to Python lists and numbers."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if depth and type(value) is list:
        return [_without_arrays(item, depth - 1) for item in value]
    if depth and type(value) is dict:
        return {key: _without_arrays(item, depth - 1) for key, item in value.items()}
    return value
