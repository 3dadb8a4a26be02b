"""Sequences as the paths of a prefix tree: what they share, and which of them fit in one pack.

Paths in sorted order walk their tree depth first, so each shares the most with the one before it.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_CHOICES = 64  # A pack is filled from this many groups, which keeps packing linear in time.


class Path(NamedTuple):
    """A prompt and a response, up to its last trained token. That token is only a target."""

    tokens: Int[np.ndarray, " length"]
    trained: Int[np.ndarray, " trained"]  # The indices of the tokens that are predicted.
    advantages: Float[np.ndarray, " trained"]
    logprobs: Float[np.ndarray, " trained"]
    temperature: float
    experts: bytes = b""  # As in `Sample`.


class Size(NamedTuple):
    """What paths take in a pack, or what a pack has room for."""

    tokens: int  # Those that the decoder reads.
    distinct: int  # The predictions that the output head scores.
    predictions: int  # Those that the loss reads, repeats included.


def _order(path: Path) -> bytes:
    return path.tokens.astype(">u4").tobytes()


def depth_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=_order)


def common_start(a: Int[np.ndarray, " a"], b: Int[np.ndarray, " b"]) -> int:
    length = min(len(a), len(b))
    differences = (a[:length] != b[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def _growth(other: Path | None, path: Path) -> Size:
    """The most that `path` adds to a tree that holds `other`."""
    inputs, count = len(path.tokens) - 1, len(path.trained)
    if other is None:
        return Size(inputs, count, count)
    common, repeats = common_start(other.tokens, path.tokens), 0
    if common > path.trained[0] and other.temperature == path.temperature:
        repeats = common_start(other.trained, path.trained[path.trained < common])
    return Size(inputs - min(common, len(other.tokens) - 1, inputs), count - repeats, count)


def growths(paths: Sequence[Path]) -> list[Size]:
    """What each of the sorted paths adds to the tree of those before it."""
    return list(itertools.starmap(_growth, zip([None, *paths], paths, strict=False)))


class _Group(NamedTuple):
    """Paths that are best kept together, since they share a prompt."""

    paths: list[Path]  # Sorted.
    tokens: int  # In their own tree.

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "_Group":
        paths = depth_first(paths)
        return cls(paths, sum(size.tokens for size in growths(paths)))


class _Tree:
    """The sorted paths of one pack, and the room that is left beside them."""

    def __init__(self, room: Size) -> None:
        self.paths: list[Path] = []
        self.room = room

    def add(self, path: Path) -> bool:
        """Returns whether there was room."""
        index = bisect.bisect(self.paths, _order(path), key=_order)
        neighbours = self.paths[max(index - 1, 0) : index + 1]
        size = min([_growth(other, path) for other in neighbours] or growths([path]))
        left = Size(*(free - used for free, used in zip(self.room, size, strict=True)))
        if fits := min(left) >= 0:
            self.paths.insert(index, path)
            self.room = left
        return fits

    def take(self, group: _Group) -> _Group:
        """Adds the paths that fit, longest first, and returns the others."""
        longest_first = sorted(group.paths, key=lambda path: -len(path.tokens))
        left = list(itertools.filterfalse(self.add, longest_first))
        return group if len(left) == len(group.paths) else _Group.of(left)


def split(groups: Iterable[Sequence[Path]], room: Size) -> list[list[Path]]:
    """Divides groups of paths into sorted trees that each fit in `room`."""
    waiting = sorted(map(_Group.of, filter(None, groups)), key=lambda own: _order(own.paths[0]))
    trees = []
    while waiting:
        left = _fill(tree := _Tree(room), waiting[:_CHOICES])
        if not tree.paths:
            raise ValueError(
                f"a prompt and its response do not fit in a pack of {room.tokens} tokens"
            )
        trees.append(tree.paths)
        waiting[:_CHOICES] = [group for group in left if group.paths]
    return trees


def _fill(tree: _Tree, groups: list[_Group]) -> list[_Group]:
    """Adds whole groups, and then parts of others. Returns what is left of each group.

    The largest comes first. After it, a start that a group shares with it counts as more size.
    """
    largest = max(range(len(groups)), key=lambda i: groups[i].tokens)
    start, groups[largest] = groups[largest].paths[0].tokens, tree.take(groups[largest])
    shared = {i: common_start(start, g.paths[0].tokens) for i, g in enumerate(groups) if g.paths}
    order = sorted(shared, key=lambda i: -groups[i].tokens - shared[i])
    for i in order:
        if groups[i].tokens - shared[i] <= tree.room.tokens:
            groups[i] = tree.take(groups[i])
    for i in order:
        if any(len(path.tokens) - 1 - shared[i] <= tree.room.tokens for path in groups[i].paths):
            groups[i] = tree.take(groups[i])
    return groups
