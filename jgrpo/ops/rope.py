"""Rotary position embeddings (RoPE), which rotate each pair `(x[i], x[i + D/2])` of a head.

`D` is twice the number of frequencies. If a head is larger, the rest of it is left as it is.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.matmul import product


class Rotation(NamedTuple):
    cos: Float[Array, "B T D"]
    sin: Float[Array, "B T D"]  # Negated in the first half.


def rotation_at(
    positions: Int[Array, "B T"], *, frequencies: tuple[float, ...], scale: float = 1.0
) -> Rotation:
    angles = positions[..., None] * jnp.asarray(frequencies, jnp.float32)
    eye = scale * jnp.eye(len(frequencies))
    # The two halves are joined by a matrix product. With a concatenation, XLA's CPU back end would
    # fuse the sines into every layer and recompute them for every head.
    return Rotation(
        product("bth,hd->btd", jnp.cos(angles), jnp.hstack([eye, eye]), jnp.float32),
        product("bth,hd->btd", jnp.sin(angles), jnp.hstack([-eye, eye]), jnp.float32),
    )


def rotate(x: Float[Array, "B T H size"], rotation: Rotation) -> Float[Array, "B T H size"]:
    if (rotated := rotation.cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :rotated], rotation), x[..., rotated:]], axis=-1)
    swapped = jnp.flip(x.reshape(*x.shape[:-1], 2, -1), axis=-2).reshape(x.shape)
    return x * rotation.cos[:, :, None] + swapped * rotation.sin[:, :, None]
