"""Telling sound arrays from those with changed bytes, infinities or NaNs."""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32


@jax.jit
def _sums(arrays: list[Array]) -> UInt32[Array, " arrays"]:
    bits = (jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in arrays)
    return jnp.stack([array.sum(dtype=jnp.uint32) for array in bits])


def array_checksum(tree: Any) -> str:
    """Computed on the arrays' devices. Integer sums are the same on any mesh."""
    return json_checksum(_sums(jax.tree.leaves(tree)).tolist())


@jax.jit
def is_finite(tree: Any) -> Bool[Array, ""]:
    """An infinity or a NaN carries into its array's sum, which is quicker than a test of each."""
    sums = [array.sum(dtype=jnp.float32) for array in jax.tree.leaves(tree)]
    return jnp.isfinite(jnp.array(sums)).all()


def json_checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
