"""Grouped-query attention, over a pack and over the sampler's cache.

There are `K` key heads of size `D`, and each serves `R` query heads. Products take their inputs
in the keys' dtype.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jgrpo.ops.masks import attention_mask, length_mask
from jgrpo.ops.matmul import product

_HIDDEN = -1e30  # Finite, so that a query which sees nothing gives no NaN.


class KeyValues(NamedTuple):
    """One layer's keys and values for `B` rows of up to `T` tokens."""

    keys: Float[Array, "B K T D"]
    values: Float[Array, "B K T D"]


class _Partial(NamedTuple):
    """Attention over some of the keys, before it is normalised."""

    weighted: Float[Array, "*batch D"]
    peak: Float[Array, "*batch 1"]
    mass: Float[Array, "*batch 1"]


def _attend(
    queries: Float[Array, "B K Q D"], memory: KeyValues, visible: Bool[Array, "B #Q T"]
) -> _Partial:
    dtype = memory.keys.dtype
    scores = product("bkqd,bktd->bkqt", queries * queries.shape[-1] ** -0.5, memory.keys, dtype)
    scores = jnp.where(visible[:, None], scores, _HIDDEN)
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    weighted = product("bkqt,bktd->bkqd", weights, memory.values, dtype)
    return _Partial(weighted, peak, weights.sum(axis=-1, keepdims=True))


def pack_attention(
    queries: Float[Array, "B K R T D"], memory: KeyValues, visible_until: Int[Array, "B T"]
) -> Float[Array, "B K R T D"]:
    """Attention within packs. A query that sees no key gets zeros."""
    rows, key_heads, repeats, _, size = queries.shape
    visible = jnp.tile(attention_mask(visible_until), (1, repeats, 1))
    part = _attend(queries.reshape(rows, key_heads, -1, size), memory, visible)
    return jnp.where(part.peak > _HIDDEN, part.weighted / part.mass, 0).reshape(queries.shape)


def shared_prompt_attention(
    queries: Float[Array, "S K R D"],
    prompts: KeyValues,
    prompt_lengths: Int[Array, "P"],
    responses: KeyValues,
    response_lengths: Int[Array, "S"],
    seats: Int[Array, "S"],
    *,
    group_size: int,
) -> Float[Array, "S K R D"]:
    """Attention of one new token in each of `S` slots, over its prompt and its own response.

    The queries travel to their prompt, so a prompt's keys are stored and read once for its whole
    group. Slot `s` has seat `seats[s] % group_size` at prompt `seats[s] // group_size`; no two
    slots share a seat. An idle slot's seat is `P * group_size`, and its result means nothing.
    """
    count, key_heads, width, size = prompts.keys.shape
    seated = jnp.zeros((count * group_size, *queries.shape[1:]), queries.dtype)
    seated = seated.at[seats].set(queries, mode="drop")
    seated = seated.reshape(count, group_size, key_heads, -1, size).swapaxes(1, 2)

    def to_slots(x: Float[Array, "P K GR X"]) -> Float[Array, "S K R X"]:
        x = x.reshape(count, key_heads, group_size, -1, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(-1, *x.shape[2:]).take(seats, axis=0, mode="clip")

    visible = length_mask(prompt_lengths, length=width)[:, None]
    shared = _attend(seated.reshape(count, key_heads, -1, size), prompts, visible)
    shared = jax.tree.map(to_slots, shared)
    visible = length_mask(response_lengths, length=responses.keys.shape[2])[:, None]
    own = _attend(queries, responses, visible)

    peak = jnp.maximum(shared.peak, own.peak)
    a, b = jnp.exp(shared.peak - peak), jnp.exp(own.peak - peak)
    return (a * shared.weighted + b * own.weighted) / (a * shared.mass + b * own.mass)
