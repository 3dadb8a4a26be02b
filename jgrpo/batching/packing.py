"""Packing groups of responses into rows of one length.

A pack is one such row. It holds one or more groups, each as `[prompt | response | response ...]`,
so responses share a copy of their prompt. `visible_until` keeps them from attending to each other.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

Arrays = TypeVar("Arrays", np.ndarray, jax.Array)  # NumPy on the host, JAX on the mesh.


class Sample(NamedTuple):
    """A response to train on."""

    tokens: Sequence[int]
    logprobs: Sequence[float]  # From the sampler. NaN for a token that it did not draw.
    advantage: float | Sequence[float]  # One for the response, or one for each token.
    mask: Sequence[bool] | None = None  # The tokens to train on, if not all.
    relative_temperature: float = 1.0  # The sampling temperature divided by the policy's.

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

    @property
    def size(self) -> int:
        """The positions that the response takes in a pack. Its last token is only a target."""
        return len(self.tokens) - 1


class Group(NamedTuple):
    """A prompt's token ids, and the responses that share them."""

    prompt: Sequence[int]
    samples: Sequence[Sample]


class Packs(NamedTuple, Generic[Arrays]):
    """`B` packs: `T` tokens that the decoder reads, and up to `T` predictions to score."""

    tokens: Int[Arrays, "B T"]
    positions: Int[Arrays, "B T"]
    visible_until: Int[Arrays, "B T"]  # Tokens from this index on cannot attend to the token.

    sources: Int[Arrays, "B T"]  # The index of the hidden state that makes each prediction.
    targets: Int[Arrays, "B T"]  # The token that is predicted.
    sequences: Int[Arrays, "B T"]  # The response's number within the pack, or -1 on padding.
    advantages: Float[Arrays, "B T"]
    sampler_logprobs: Float[Arrays, "B T"]
    relative_temperatures: Float[Arrays, "B T"]


def _room_needed(group: Group) -> int:
    """The room a group takes in a pack: its tokens or its predictions, whichever are more."""
    tokens = len(group.prompt) + sum(sample.size for sample in group.samples)
    return max(tokens, sum(len(sample.tokens) for sample in group.samples))


def _split(group: Group, room: int) -> tuple[Group, Group]:
    """Splits a group into the responses that fit in `room`, taken longest first, and the rest."""
    taken: list[Sample] = []
    left: list[Sample] = []
    for sample in sorted(group.samples, key=lambda s: -s.size):
        fits = _room_needed(Group(group.prompt, [*taken, sample])) <= room
        (taken if fits else left).append(sample)
    return Group(group.prompt, taken), Group(group.prompt, left)


def _assign_to_packs(groups: Sequence[Group], length: int) -> list[list[Group]]:
    """Fills each pack with whole groups, largest first, and tops it up with part of another."""
    waiting = [(_room_needed(group), group) for group in groups if group.samples]
    packs = []
    while waiting:
        pack, room, later = [], length, []
        for size, group in sorted(waiting, key=lambda item: -item[0]):
            if size <= room:
                pack.append(group)
                room -= size
            else:
                later.append((size, group))
        for i, (_, group) in enumerate(later):
            if len(group.prompt) > room:
                continue
            part, rest = _split(group, room)
            if part.samples:
                pack.append(part)
                later[i] = _room_needed(rest), rest
                break
        if not pack:
            raise ValueError(f"a prompt and its response do not fit in a pack of {length} tokens")
        packs.append(pack)
        waiting = later
    return packs


def _fill(groups: Sequence[Group], length: int) -> Packs:
    """Builds one pack's arrays. A padding token attends only to itself and predicts nothing."""
    tokens, positions, sources, targets = np.zeros((4, length), np.int32)
    advantages, logprobs = np.zeros((2, length), np.float32)
    temperatures = np.ones(length, np.float32)
    visible_until = np.arange(1, length + 1, dtype=np.int32)
    sequences = np.full(length, -1, np.int32)
    end = predicted = count = 0
    for prompt, samples in groups:
        shared = slice(end, end := end + len(prompt))
        tokens[shared], positions[shared] = prompt, np.arange(len(prompt))
        for sample in samples:
            span = slice(end, end := end + sample.size)
            tokens[span], visible_until[span] = sample.tokens[:-1], end
            positions[span] = len(prompt) + np.arange(sample.size)

            kept = sample.trained
            pairs = slice(predicted, predicted := predicted + len(kept))
            sources[pairs] = np.r_[shared.stop - 1, span.start : span.stop][kept]
            targets[pairs] = np.take(sample.tokens, kept)
            logprobs[pairs] = np.take(sample.logprobs, kept)
            advantages[pairs], sequences[pairs] = sample.advantages, count
            temperatures[pairs] = sample.relative_temperature
            count += 1
        visible_until[shared] = end
    predictions = sources, targets, sequences, advantages, logprobs, temperatures
    return Packs(tokens, positions, visible_until, *predictions)


def pack(groups: Sequence[Group], *, length: int, rows: int) -> list[Packs]:
    """Packs each response once, into micro-batches of `rows` packs. Empty packs pad the last."""
    contents = _assign_to_packs(groups, length)
    contents += [[]] * (-len(contents) % rows)
    filled = [_fill(content, length) for content in contents]
    return [
        jax.tree.map(lambda *arrays: np.stack(arrays), *filled[start : start + rows])
        for start in range(0, len(filled), rows)
    ]


def pack_shapes(*, length: int, rows: int) -> Packs:
    """A micro-batch, with shapes in place of arrays."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, length), x.dtype), _fill([], length))
