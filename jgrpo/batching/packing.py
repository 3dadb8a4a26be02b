"""Packing groups of responses into rows of one length.

A pack is one such row. It holds a prefix tree, laid out depth first, so a start that sequences have
in common is there once. `visible_until` keeps the tree's branches from attending to each other.
"""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from jgrpo.batching import trees
from jgrpo.batching.trees import Size
from jgrpo.ops.experts.routing import EXPERT_DTYPE, NO_EXPERT

Arrays = TypeVar("Arrays", np.ndarray, jax.Array)  # NumPy on the host, JAX on the mesh.

# In a shorter pack, leaving out half of the work would not repay compiling for that case.
LONG_PACK = 512
_REPEATS = 4  # An update's packs have room for this many predictions for each of their tokens.


class Sample(NamedTuple):
    """A response to train on."""

    tokens: Sequence[int]
    logprobs: Sequence[float]  # From the sampler. NaN for a token that it did not draw.
    advantage: float | Sequence[float]  # One for the response, or one for each token.
    mask: Sequence[bool] | None = None  # The tokens to train on, if not all.
    relative_temperature: float = 1.0  # The sampling temperature divided by the policy's.
    experts: bytes = b""  # The sampler's choices, as in `Response`. They may stop short.

    @property
    def trained(self) -> Int[np.ndarray, " trained"]:
        """The indices of the tokens to train on."""
        return np.arange(len(self.tokens)) if self.mask is None else np.flatnonzero(self.mask)

    @property
    def advantages(self) -> Float[np.ndarray, " trained"]:
        return np.broadcast_to(self.advantage, len(self.tokens))[self.trained]

    @property
    def mean_advantage(self) -> float:
        value = self.advantage
        return value if isinstance(value, float | int) else float(self.advantages.mean())


class Group(NamedTuple):
    """A prompt's token ids, and the responses that share them."""

    prompt: Sequence[int]
    samples: Sequence[Sample]


class Packs(NamedTuple, Generic[Arrays]):
    """`B` packs: `T` tokens that the decoder reads, and up to `N` predictions to score.

    Each response lists all its predictions, even those that another shares. At most `T` differ.
    """

    tokens: Int[Arrays, "B T"]
    positions: Int[Arrays, "B T"]
    visible_until: Int[Arrays, "B T"]  # Tokens from this index on cannot attend to the token.

    sources: Int[Arrays, "B N"]  # The index of the hidden state that makes each prediction.
    targets: Int[Arrays, "B N"]  # The token that is predicted.
    sequences: Int[Arrays, "B N"]  # The response's number within the pack, or -1 on padding.
    advantages: Float[Arrays, "B N"]
    sampler_logprobs: Float[Arrays, "B N"]
    relative_temperatures: Float[Arrays, "B N"]

    experts: Int[Arrays, "B T L k"] | None = None  # The choices to replay, in the layers with any.


def paths_of(group: Group) -> list[trees.Path]:
    """The responses that have a token to train on, each with the prompt."""
    prompt, paths = np.asarray(group.prompt, np.int32), []
    for sample in group.samples:
        if not len(kept := sample.trained):
            continue
        if not len(prompt) + kept[0]:
            raise ValueError("a response without a prompt cannot train on its first token")
        tokens = np.concatenate([prompt, np.asarray(sample.tokens, np.int32)[: kept[-1] + 1]])
        weights = sample.advantages, np.take(sample.logprobs, kept), sample.relative_temperature
        paths.append(trees.Path(tokens, len(prompt) + kept, *weights, sample.experts))
    return paths


def tree_of(groups: Sequence[Group]) -> Iterator[tuple[trees.Path, Size]]:
    """The groups' paths in one tree, however large, and what each of them adds to it."""
    paths = trees.depth_first(path for group in groups for path in paths_of(group))
    return zip(paths, trees.growths(paths), strict=True)


def _fill(paths: Sequence[trees.Path], room: Size, choices: tuple[int, int] | None) -> Packs:
    """Builds one pack's arrays. A padding token attends only to itself and predicts nothing."""
    tokens, positions = np.zeros((2, room.tokens), np.int32)
    visible_until = np.arange(1, room.tokens + 1, dtype=np.int32)
    sources, targets = np.zeros((2, room.predictions), np.int32)
    advantages, logprobs = np.zeros((2, room.predictions), np.float32)
    temperatures = np.ones(room.predictions, np.float32)
    sequences = np.full(room.predictions, -1, np.int32)
    experts = np.full((room.tokens, *choices), NO_EXPERT, EXPERT_DTYPE) if choices else None
    places = np.zeros(0, int)  # Where each input of the current path is in the pack.
    end = predicted = 0
    for number, (path, added) in enumerate(zip(paths, trees.growths(paths), strict=True)):
        inputs = path.tokens[:-1]
        places = np.r_[places[: len(inputs) - added.tokens], end : (end := end + added.tokens)]
        tokens[places], positions[places] = inputs, np.arange(len(inputs))
        visible_until[places] = end
        if experts is not None:  # A token that paths share keeps the first one's experts.
            routes = np.frombuffer(path.experts, EXPERT_DTYPE).reshape(-1, *experts.shape[1:])
            new = routes[len(inputs) - added.tokens : len(inputs)]
            experts[end - added.tokens :][: len(new)] = new

        pairs = slice(predicted, predicted := predicted + added.predictions)
        sources[pairs], targets[pairs] = places[path.trained - 1], path.tokens[path.trained]
        advantages[pairs], logprobs[pairs] = path.advantages, path.logprobs
        sequences[pairs], temperatures[pairs] = number, path.temperature
    predictions = sources, targets, sequences, advantages, logprobs, temperatures
    return Packs(tokens, positions, visible_until, *predictions, experts)


class Packer(NamedTuple):
    """Packs responses into micro-batches of `rows` packs. Empty packs pad the last one."""

    rows: int
    room: Size
    shorter: Size | None = None  # For the last micro-batch, if its responses fit.
    choices: tuple[int, int] | None = None  # The shape of a token's experts, if they are replayed.

    @classmethod
    def plain(cls, *, length: int, rows: int, choices: tuple[int, int] | None = None) -> "Packer":
        """For micro-batches whose arrays are all `[rows, length]`."""
        return cls(rows, Size(length, length, length), choices=choices)

    @classmethod
    def for_updates(
        cls, *, length: int, rows: int, choices: tuple[int, int] | None = None
    ) -> "Packer":
        """Has room for repeated predictions, and halves the length of a half-empty last one."""
        room, half = (Size(n, n, _REPEATS * n) for n in (length, length // 2))
        return cls(rows, room, half if length >= LONG_PACK else None, choices)

    def pack(self, groups: Sequence[Group]) -> list[Packs]:
        contents = trees.split(map(paths_of, groups), self.room)
        parts = [contents[i : i + self.rows] for i in range(0, len(contents), self.rows)]
        batches = [self._stack(part, self.room) for part in parts]
        if self.shorter and parts:
            longest = max(len(path.tokens) - 1 for paths in parts[-1] for path in paths)
            is_short = longest <= self.shorter.tokens
            if is_short and len(again := trees.split(parts[-1], self.shorter)) <= self.rows:
                batches[-1] = self._stack(again, self.shorter)
        return batches

    def _stack(self, contents: Sequence[Sequence[trees.Path]], room: Size) -> Packs:
        padded = [*contents, *[[]] * (self.rows - len(contents))]
        filled = [_fill(paths, room, self.choices) for paths in padded]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *filled)

    @property
    def shapes(self) -> list[Packs]:
        """Each kind of micro-batch, with shapes in place of arrays. The full one comes first."""
        return [
            jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.rows, *x.shape), x.dtype), empty)
            for empty in (
                _fill([], room, self.choices) for room in (self.room, self.shorter) if room
            )
        ]


def pack(groups: Sequence[Group], *, length: int, rows: int) -> list[Packs]:
    """Packs each response once, into micro-batches of `rows` packs. Empty packs pad the last."""
    return Packer.plain(length=length, rows=rows).pack(groups)
