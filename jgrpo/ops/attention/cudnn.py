"""Attention within packs through cuDNN's fused kernel, which JAX also differentiates.

cuDNN skips only the keys past a row's length. So each block of queries gets a row of its own: the
keys that any of them sees, moved to the front. A mask then hides single keys from single queries.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.attention.tiles import KeyValues, Mask
from jgrpo.ops.masks import is_visible


def attend(
    queries: Float[Array, "B K R T D"],
    memory: KeyValues,
    mask: Mask,
    *,
    block: int,
) -> Float[Array, "B K R T D"]:
    """The queries are already scaled, and `block` divides their length."""
    rows, heads, group, length, size = queries.shape
    dtype = memory.keys.dtype
    # A key's gradient is a sum over the blocks, which float32 keeps from being rounded each time.
    wide = [x.swapaxes(1, 2).astype(jnp.float32) for x in memory]
    blocks = queries.astype(dtype).reshape(rows, heads * group, -1, block, size)

    def attend_block(inputs: tuple[Array, Array]) -> Array:
        return _attend_block(*inputs, wide, mask)

    mixed = jax.lax.map(
        jax.checkpoint(attend_block, policy=_is_the_kernel, prevent_cse=False),
        (blocks.transpose(2, 0, 3, 1, 4), jnp.arange(length).reshape(-1, block)),
    )
    return mixed.transpose(1, 3, 0, 2, 4).reshape(queries.shape).astype(jnp.float32)


def _is_the_kernel(primitive: Any, *_: Any, **__: Any) -> bool:
    """What the backward pass keeps. Each block's keys and mask would take quadratic memory."""
    return primitive.name.startswith("dot_product_attention_fwd")


def _attend_block(
    queries: Float[Array, "B Q H D"],
    places: Int[Array, "Q"],
    memory: list[Float[Array, "B T K D"]],
    mask: Mask,
) -> Float[Array, "B Q H D"]:
    visible_until, window = mask
    index = jnp.arange(visible_until.shape[1])
    is_needed = (index <= places[-1]) & (jnp.maximum(index, places[0]) < visible_until)
    if window:
        is_needed &= window.positions[:, places].min(axis=1, keepdims=True) < window.expiries
    count = is_needed.sum(axis=1)
    order = jnp.argsort(~is_needed, axis=1, stable=True)

    def reordered(x: Array) -> Array:
        return x.at[jnp.arange(len(x))[:, None], order].get(unique_indices=True)

    # cuDNN need not write the gradient of the keys that it skips, and this discards it.
    is_read = (index < count[:, None])[..., None, None]
    keys, values = (jnp.where(is_read, reordered(x), 0).astype(queries.dtype) for x in memory)
    visible = is_visible(places[:, None], order[:, None], reordered(visible_until)[:, None])
    if window:
        visible &= window.positions[:, places, None] < reordered(window.expiries)[:, None]
    # A softmax over no key could give NaNs, so such a query sees the first, and its result is 0.
    sees_any = visible.any(axis=2, keepdims=True)
    mixed = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=(visible | ~sees_any & (index == 0))[:, None],
        scale=1.0,
        key_value_seq_lengths=jnp.maximum(count, 1),
        implementation="cudnn",
    )
    return jnp.where(sees_any[..., None], mixed, 0)
