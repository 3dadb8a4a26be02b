"""Converting between the decoder's stacks of experts and the tensors of Hugging Face's files.

The decoder has a `[experts, outputs, inputs]` stack for each projection. Qwen's files have a tensor
for each expert, or else transformers' stacks, in which up follows gate. gpt-oss's, the only ones
with biases, interleave gate and up, and are either transposed or in MXFP4.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

At: TypeAlias = tuple[str, ...]  # A parameter's path.
# Given a tensor's name, shape and whether it holds bytes, checks it and returns it, for slicing.
Claim: TypeAlias = Callable[[str, tuple[int, ...], bool], Any]

_BLOCK = 32  # In MXFP4, this many numbers share a scale.
_NIBBLES = np.arange(256, dtype=np.uint8)[:, None] >> np.array([0, 4], np.uint8) & np.uint8(15)
_PAIRS = _NIBBLES.view(jnp.float4_e2m1fn).astype(np.float32)  # The two numbers in each byte.


def is_stack(path: At) -> bool:
    return path[-3:-2] == ("experts",)


@dataclasses.dataclass
class Stack:
    """Slices like a stack, and reads only the experts in the slice."""

    read: Callable[[int], np.ndarray]

    def __getitem__(self, index: Any) -> np.ndarray:
        experts, *rest = index if isinstance(index, tuple) else (index,)
        return np.stack([self.read(e)[*rest] for e in range(experts.start or 0, experts.stop)])


def from_mxfp4(
    blocks: UInt8[np.ndarray, "O blocks 16"], scales: UInt8[np.ndarray, "O blocks"]
) -> Float[np.ndarray, "O I"]:
    factors = scales.view(jnp.float8_e8m0fnu).astype(np.float32)
    return (_PAIRS[blocks] * factors[..., None, None]).reshape(len(blocks), -1)


def stored_stack(
    name: str, shape: tuple[int, ...], names: Mapping[str, Any], claim: Claim, *, has_bias: bool
) -> Any:
    """Returns something to slice for a stack's weight or bias, whose weight has this `shape`."""
    layer, projection, leaf = name.rsplit(".", 2)
    count, outputs, inputs = shape
    if not has_bias and f"{layer}.down_proj" not in names:
        each = [claim(f"{layer}.{e}.{projection}.weight", shape[1:], False) for e in range(count)]
        return Stack(lambda e: each[e][:])

    whole, part = ".".join(_joined_name((layer, projection, leaf))), slice(None)
    if projection != "down_proj":
        outputs, is_up = 2 * outputs, int(projection == "up_proj")
        half = slice(is_up * shape[1], (is_up + 1) * shape[1])
        part = slice(is_up, None, 2) if has_bias else half
    if leaf == "bias":
        return claim(whole, (count, outputs), False)[:][:, part].ravel()
    if not has_bias:
        stack = claim(whole, (count, outputs, inputs), False)
        return Stack(lambda e: stack[e : e + 1][0, part])
    if f"{whole}_blocks" not in names:
        stack = claim(whole, (count, inputs, outputs), False)
        return Stack(lambda e: stack[e : e + 1][0].T[part])
    scales = claim(f"{whole}_scales", grid := (count, outputs, inputs // _BLOCK), True)
    blocks = claim(f"{whole}_blocks", (*grid, _BLOCK // 2), True)
    return Stack(lambda e: from_mxfp4(*(x[e : e + 1][0, part] for x in (blocks, scales))))


def _joined_name(path: At) -> At:
    """The path of the tensor that holds this stack, in files that join gate and up."""
    *layer, projection, leaf = path
    name = "down_proj" if projection == "down_proj" else "gate_up_proj"
    return *layer, name + "_bias" * (leaf == "bias")


def as_published(leaves: Mapping[At, Any], dtype: np.dtype) -> Iterator[tuple[At, Any]]:
    """Yields the parameters of whole layers as their family's files hold them, never quantised."""
    for path, x in leaves.items():
        if not is_stack(path):
            yield path, x
            continue
        *layer, projection, leaf = path
        if (*layer, projection, "bias") not in leaves:
            for number, weight in enumerate(np.asarray(x)):
                yield (*layer, str(number), projection, leaf), weight
        elif projection != "up_proj":
            halves = ("gate_proj", "up_proj") if projection == "gate_proj" else (projection,)
            count, outputs, _ = leaves[*layer, projection, "weight"].shape
            parts = [np.asarray(leaves[*layer, half, leaf], dtype) for half in halves]
            parts = [y.reshape(count, outputs) if leaf == "bias" else y.mT for y in parts]
            yield _joined_name(path), np.stack(parts, axis=-1).reshape(*parts[0].shape[:-1], -1)


def published_shapes(leaves: Mapping[At, Any]) -> Iterator[tuple[At, tuple[int, ...]]]:
    """The shapes of what `as_published` yields."""
    for path, x in leaves.items():
        if not is_stack(path):
            yield path, x.shape
            continue
        *layer, projection, leaf = path
        count, outputs, inputs = leaves[*layer, projection, "weight"].shape
        if (*layer, projection, "bias") not in leaves:
            yield from (((*layer, str(e), projection, leaf), x.shape[1:]) for e in range(count))
        elif projection != "up_proj":
            width = outputs * (2 if projection == "gate_proj" else 1)
            yield _joined_name(path), (count, width) if leaf == "bias" else (count, inputs, width)


def for_vllm(leaves: Mapping[At, Any], dtype: np.dtype) -> Iterator[tuple[At, Any]]:
    """Like `as_published`, with a tensor for each of gpt-oss's experts too.

    When it reloads whole stacks of those, vLLM only warns, and keeps the experts that it had.
    """
    for path, x in as_published(leaves, dtype):
        if path[-2:-1] == ("experts",):
            yield from (((*path[:-1], str(e), path[-1]), y) for e, y in enumerate(x))
        else:
            yield path, x
