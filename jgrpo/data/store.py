"""A source's tokenised problems, in an Arrow file that is mapped and never loaded whole."""

import dataclasses
import logging
import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from jgrpo.data.problem import Problem
from jgrpo.data.report import Report
from jgrpo.errors import InputError

log = logging.getLogger(__name__)

# A problem is pickled, because its columns have no one type: 7 in one row, "007" in the next.
_SCHEMA = pa.schema(
    {"key": pa.int64(), "length": pa.int32(), "tokens": pa.list_(pa.int32()), "rest": pa.binary()}
)


class Entry(NamedTuple):
    key: int
    problem: Problem  # Without its tokens.
    tokens: list[int]


# Yields the entries in chunks, and fills the report as it goes.
Prepare = Callable[[Report], Iterable[Sequence[Entry]]]


class Store:
    def __init__(self, path: Path) -> None:
        file = pa.ipc.open_file(pa.memory_map(str(path)))
        _, metadata = file.get_batch_with_custom_metadata(file.num_record_batches - 1)
        self.report: Report = pickle.loads(metadata[b"report"])
        self._table = file.read_all()
        self.keys, self.lengths = (self._numbers(name) for name in ("key", "length"))

    def _numbers(self, name: str) -> np.ndarray:
        # Through the buffers, because Arrow's own conversion imports pandas.
        column = self._table[name].combine_chunks()
        return np.frombuffer(column.buffers()[1], f"<i{column.type.byte_width}", len(column))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Problem:
        problem = pickle.loads(self._table["rest"][index].as_py())
        return dataclasses.replace(problem, tokens=tuple(self._table["tokens"][index].as_py()))


def open_store(path: Path | None, prepare: Prepare) -> tuple[Store, bool]:
    """The store at `path` and True, or else a new one. Without a path, it leaves no file."""
    if path and path.exists():
        try:
            return Store(path), True
        except (OSError, pa.ArrowException, pickle.UnpicklingError) as error:
            log.warning("%s is damaged, and is made again: %s", path, error)
    folder = path.parent if path else Path(tempfile.gettempdir())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            written = Path(scratch) / "problems.arrow"
            with written.open("wb") as file:
                _write(file, prepare)
            return Store(written.replace(path) if path else written), False
    except OSError as error:
        raise InputError(
            f"cannot write the tokenised data to {folder}: {error.strerror or error}; see "
            "data.cache_dir"
        ) from error


def _write(file: BinaryIO, prepare: Prepare) -> None:
    report = Report()
    with pa.ipc.new_file(file, _SCHEMA) as writer:
        for entries in prepare(report):
            writer.write_batch(_batch(entries))
        writer.write_batch(_batch([]), custom_metadata={"report": pickle.dumps(report)})


def _batch(entries: Sequence[Entry]) -> pa.RecordBatch:
    columns = {
        "key": [entry.key for entry in entries],
        "length": [len(entry.tokens) for entry in entries],
        "tokens": [entry.tokens for entry in entries],
        "rest": [_pickled(entry.problem) for entry in entries],
    }
    return pa.RecordBatch.from_pydict(columns, _SCHEMA)


def _pickled(problem: Problem) -> bytes:
    try:
        return pickle.dumps(problem)
    except Exception as error:  # Any object may raise anything.
        raise InputError(f"{problem.origin}: a column cannot be pickled: {error}") from error
