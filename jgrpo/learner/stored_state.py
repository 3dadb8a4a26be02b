"""Any Optax state as plain arrays, which a checkpoint can hold and checksum."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredState:
    count: Int[Array, ""]  # Updates so far.
    arrays: dict[str, Array]  # By their position in the Optax state.


def _is_key(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def flattened(state: Any, initial: Any) -> dict[str, Array]:
    """Arrays keep their `initial` types and shapes, except that keys and flags become integers."""

    def plain(x: Any, model: Any) -> Array:
        model = jnp.asarray(model)
        if _is_key(model):
            return jax.random.key_data(x)
        dtype = jnp.uint8 if model.dtype == bool else model.dtype
        return jnp.broadcast_to(jnp.asarray(x, dtype), model.shape)

    return {str(i): x for i, x in enumerate(jax.tree.leaves(jax.tree.map(plain, state, initial)))}


def unflattened(arrays: dict[str, Array], initial: Any) -> Any:
    def restored(x: Array, model: Array) -> Array:
        if _is_key(model):
            return jax.random.wrap_key_data(x, impl=jax.random.key_impl(model))
        return x.astype(model.dtype)

    leaves, tree = jax.tree.flatten(initial)
    leaves = [restored(arrays[str(i)], jnp.asarray(x)) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(tree, leaves)
