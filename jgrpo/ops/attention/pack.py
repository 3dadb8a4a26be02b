"""Attention within packs, in memory that is linear in their length in both passes."""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.attention import blockwise, cudnn, fused
from jgrpo.ops.attention.tiles import KeyValues, Mask, Window

_BLOCKS = {"xla": 256, "tpu": 512, "cudnn": 1024}
_NEVER = 2**31 - 1  # The position at which a sink leaves the window.
_VECTOR = 16  # A product is fastest if its width fills whole vector registers.


class Kernel(NamedTuple):
    name: Literal["xla", "tpu", "cudnn"] = "xla"
    block: int | None = None  # The queries in a tile. None picks the kernel's default.
    interpret: bool = False  # Emulates the TPU's kernel, so that it runs without a TPU.


def pack_attention(
    queries: Float[Array, "B K R T D"],
    memory: KeyValues,
    visible_until: Int[Array, "B T"],
    window: Window | None = None,
    *,
    sinks: Float[Array, "K R"] | None = None,
    kernel: Kernel = Kernel(),
) -> Float[Array, "B K R T D"]:
    """Attends query `q` to the keys `k` with `k <= q < visible_until[k]`; zeros if it has none.

    With a `window`, the key must also lie within it. A head's sink is one more score in each of
    its softmaxes, with no value.
    """
    size, mask = queries.shape[-1], Mask(visible_until, window)
    scaled = queries * size**-0.5
    if sinks is None:
        return _in_blocks(kernel, scaled, memory, mask)
    inputs = _with_sink_token(sinks, scaled, memory, mask)
    return _in_blocks(kernel, *inputs)[..., 1:, :size]


def _with_sink_token(
    sinks: Float[Array, "K R"], queries: Float[Array, "B K R T D"], memory: KeyValues, mask: Mask
) -> tuple[Array, KeyValues, Mask]:
    """Turns the sinks into a first token that all others see, so no kernel need know of them.

    Heads get one more dimension. There, each query holds its sink and only that token's key a 1.
    """

    def grown(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 0), (0, 1)])

    def led_by(x: Int[Array, "B T"], first: int) -> Int[Array, "B T+1"]:
        return jnp.pad(x, [(0, 0), (1, 0)], constant_values=first)

    keys, values = map(grown, memory)
    queries = grown(queries).at[..., -1].set(sinks[..., None])
    until, window = led_by(mask.visible_until + 1, queries.shape[-2]), mask.window
    window = window and Window(led_by(window.positions, 0), led_by(window.expiries, _NEVER))
    return queries, KeyValues(keys.at[..., 0, -1].set(1), values), Mask(until, window)


def _in_blocks(
    kernel: Kernel, queries: Float[Array, "B K R T D"], memory: KeyValues, mask: Mask
) -> Float[Array, "B K R T D"]:
    """Pads the inputs to the sizes that the kernel takes. The queries are already scaled."""
    (length, size), (visible_until, window) = queries.shape[-2:], mask
    block = kernel.block or _BLOCKS[kernel.name]
    multiple = 8 if kernel.name == "cudnn" else 1
    if kernel.name != "tpu":  # The others take any block size, so split the length evenly.
        even = -(-length // -(-length // block))
        block = even + -even % max(multiple, math.gcd(block, _VECTOR))

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -length % block), (0, -size % multiple)])

    widths = (0, 0), (0, -length % block)
    # Padding repeats the last position. A lower one would make its block read more tiles.
    window = jax.tree.map(lambda x: jnp.pad(x, widths, mode="edge"), window)
    mask = Mask(jnp.pad(visible_until, widths), window)
    inputs = pad(queries), jax.tree.map(pad, memory), mask
    if kernel.name == "cudnn":
        mixed = cudnn.attend(*inputs, block=block)
    else:
        mixed = _attend(kernel._replace(block=block), *inputs)
    return mixed[..., :length, :size]


def _passes(kernel: Kernel) -> blockwise.Passes | fused.Passes:
    assert kernel.block
    if kernel.name == "xla":
        return blockwise.Passes(kernel.block)
    return fused.Passes(kernel.block, kernel.interpret)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: Kernel, queries: Array, memory: KeyValues, mask: Mask) -> Array:
    return _forward(kernel, queries, memory, mask)[0]


def _forward(kernel: Kernel, queries: Array, memory: KeyValues, mask: Mask) -> tuple[Array, tuple]:
    inputs = queries.astype(memory.keys.dtype), memory, mask
    mixed, log_mass = _passes(kernel).forward(*inputs)
    return mixed, (inputs, mixed, log_mass)


def _backward(kernel: Kernel, saved: tuple, d_mixed: Array) -> tuple[Array, KeyValues, None]:
    (queries, memory, mask), mixed, log_mass = saved
    dtype = queries.dtype
    d_mixed = d_mixed.astype(dtype)
    expected = (mixed * d_mixed).sum(axis=-1)
    d_queries, *d_memory = _passes(kernel).backward(
        queries, memory, mask, d_mixed, log_mass, expected
    )
    return d_queries, KeyValues(*(x.astype(dtype) for x in d_memory)), None


_attend.defvjp(_forward, _backward)
