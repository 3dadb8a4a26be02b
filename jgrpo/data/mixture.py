"""Joins the problems of several sources, each sampled to its fraction or count, into a sequence."""

import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jgrpo.data.cache import Store
from jgrpo.data.problem import Problem
from jgrpo.data.source import Source
from jgrpo.system import InputError

_SAMPLE_SEED = 42  # Not the run's seed, so that all runs train and evaluate on the same rows.
_MAX_ROWS = 10**9


class Part(NamedTuple):
    source: Source
    store: Store
    rows: Int[np.ndarray, " rows"]  # Indices into the store; they repeat if it is oversampled.
    was_cached: bool


def take(source: Source, store: Store, was_cached: bool) -> Part:
    """Selects a source's rows: whole copies of it, then a seeded sample without replacement."""
    size, wanted = len(store), source.rows_wanted(len(store))
    if not size:
        causes = "; ".join(store.report.warnings())
        where = source.name if source.kind == "python" else source.location
        raise InputError(f"{where} has no rows" + (f" to use: {causes}" if causes else ""))
    if not 0 < wanted <= _MAX_ROWS:
        raise InputError(
            f"{source.name}: its fraction or count gives {wanted:,} of its {size:,} rows, and "
            f"must give from 1 to {_MAX_ROWS:,}"
        )
    copies, rest = divmod(wanted, size)
    # RandomState's streams are frozen, so a resume gets the same rows under any NumPy.
    sample = np.random.RandomState(_SAMPLE_SEED).permutation(size if rest else 0)[:rest]
    rows = np.concatenate([np.tile(np.arange(size), copies), np.sort(sample)])
    return Part(source, store, rows, was_cached)


class Mixture(Sequence[Problem]):
    """The problems of all sources, as a Grain source. A column that a row lacks is None."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.columns = {name: None for part in parts for name in part.store.report.columns}
        self._starts = [0, *itertools.accumulate(len(part.rows) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[i] for i in index]
        part, start = self._part_at(index)
        problem = part.store[int(part.rows[index - start])]
        return dataclasses.replace(problem, columns=self.columns | problem.columns)

    def _part_at(self, index: int) -> tuple[Part, int]:
        number = bisect.bisect(self._starts, index) - 1
        return self.parts[number], self._starts[number]

    def copies(self, index: int) -> list[int]:
        """Returns all indices of the same row as `index`: several if its source is oversampled."""
        part, start = self._part_at(index)
        if len(part.rows) <= len(part.store):
            return [index]
        return (start + np.flatnonzero(part.rows == part.rows[index - start])).tolist()

    @property
    def contents(self) -> str:
        """How many rows each source gives, as text for the log."""
        return ", ".join(f"{len(part.rows)} of {part.source.name}" for part in self.parts)

    @property
    def firsts(self) -> list[Problem]:
        """The first problem of each source."""
        return [self[start] for start in self._starts[:-1]]

    @property
    def epoch_size(self) -> int:
        """The rows in an epoch. Higher curriculum levels replace level 0, so are not counted."""
        return sum(len(part.rows) for part in self.parts if not part.source.level)

    @property
    def ladders(self) -> dict[str, list[range]]:
        """Maps each curriculum's name to the index range of each of its levels."""
        ladders: dict[str, list[range]] = {}
        for part, span in zip(self.parts, itertools.pairwise(self._starts), strict=True):
            if part.source.ladder:
                ladders.setdefault(part.source.ladder, []).append(range(*span))
        return ladders

    @property
    def longest(self) -> int:
        """The length of the longest prompt, in tokens."""
        return max(int(part.store.lengths[part.rows].max()) for part in self.parts)

    @property
    def keys(self) -> Int[np.ndarray, " problems"]:
        """The `key_of` hash of each prompt."""
        return np.concatenate([np.zeros(0, int), *(p.store.keys[p.rows] for p in self.parts)])

    @property
    def verifiers(self) -> list[str]:
        """The names of the rows' verifiers, written `a + b` where a row has several."""
        tallies = (part.store.report.verifiers for part in self.parts)
        return list(dict.fromkeys(name for tally in tallies for name in tally.counts))

    @property
    def sha256(self) -> str:
        """A hash that changes if any prompt's tokens or position changes."""
        hashes = [
            part.store.report.tokens_sha256
            + (f" x {len(part.rows)}" if len(part.rows) != len(part.store) else "")
            for part in self.parts
        ]
        joined = " + ".join(hashes)
        return hashlib.sha256(joined.encode()).hexdigest() if " " in joined else joined
