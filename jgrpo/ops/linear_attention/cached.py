"""Gated DeltaNet for the sampler, which keeps each sequence's state between its calls."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgrpo.ops.linear_attention.delta_rule import (
    Chunk,
    Projected,
    convolved,
    matmul,
    recurrent_step,
)


class States(NamedTuple):
    """One layer's pool of `N` states. As in a pool of pages, the heads are the third axis."""

    recent: Float[Array, "N W-1 K channels"]  # The convolution's last inputs.
    matrices: Float[Array, "N 1 H Dk Dv"]


class StateAccess(NamedTuple):
    """The state that each row continues, and where the state after the row goes.

    A source past the pool is the start of a sequence, and a target past the pool is not written.
    """

    source: Int[Array, "B"]
    target: Int[Array, "B"]
    length: Int[Array, "B"]  # The row's tokens after this many are padding.


def cached_delta_net(
    given: Projected,
    filters: Float[Array, "W K channels"],
    states: States,
    access: StateAccess,
    *,
    dtype: DTypeLike,
) -> tuple[Float[Array, "B Q H Dv"], States]:
    """Rows of one token are decoded together, by the recurrent rule.

    Longer rows are chunks that are prefilled in their order, so each may continue an earlier one.
    """
    length, key_size = given.rates.shape[1], states.matrices.shape[3]
    advance = functools.partial(_together if length == 1 else _in_order, access)
    recent, window = advance(_slide, states.recent, (given.channels, access.length))
    taps = [window[:, first : first + length] for first in range(len(filters))]
    tokens = convolved(given, taps, filters, key_size=key_size)
    if length == 1:
        # A CPU is faster with one row at a time, whose state then stays in its cache.
        cpu, others = (functools.partial(f, access, recurrent_step) for f in (_in_order, _together))
        matrices, outputs = jax.lax.platform_dependent(
            states.matrices, tokens, cpu=cpu, default=others
        )
        return outputs, States(recent, matrices)

    # Without a rate or a decay, padding leaves the state as it is.
    is_real = (jnp.arange(length) < access.length[:, None])[..., None]
    tokens = tokens._replace(log_decays=tokens.log_decays * is_real, rates=tokens.rates * is_real)
    tokens = jax.tree.map(lambda x: x.swapaxes(1, 2), tokens)
    chunks = Chunk.of(tokens, jnp.tri(length, dtype=bool), dtype)
    matrices, reads = advance(functools.partial(_past_chunk, dtype), states.matrices, chunks)
    return chunks.outputs(reads, dtype).swapaxes(1, 2), States(recent, matrices)


def copy_states(states: States, sources: Int[Array, "B"], targets: Int[Array, "B"]) -> States:
    """Copies one state at a time, which needs no buffer. Targets past the pool must come last."""

    def copy(n: Array, states: States) -> States:
        return jax.tree.map(lambda x: x.at[targets[n]].set(x[sources[n]]), states)

    return jax.lax.fori_loop(0, (targets < len(states.recent)).sum(), copy, states)


def _together(access: StateAccess, step: Callable, pool: Array, rows: Any) -> tuple[Array, Array]:
    """`step` maps the rows' states and the rows to their next states and a result."""
    after, result = step(pool.at[access.source].get(mode="fill", fill_value=0), rows)
    return pool.at[access.target].set(after, mode="drop"), result


def _in_order(access: StateAccess, step: Callable, pool: Array, rows: Any) -> tuple[Array, Array]:
    singly = jax.tree.map(lambda x: x[:, None], (access, rows))
    pool, results = jax.lax.scan(
        lambda pool, one: _together(one[0], step, pool, one[1]), pool, singly
    )
    return pool, results[:, 0]


def _slide(
    recent: Float[Array, "B W-1 K channels"], rows: tuple[Array, Int[Array, "B"]]
) -> tuple[Float[Array, "B W-1 K channels"], Float[Array, "B W-1+Q K channels"]]:
    """Puts each row's channels after its recent ones, and keeps the last that are not padding."""
    channels, length = rows
    window = jnp.concatenate([recent, channels], axis=1)
    last = jax.vmap(functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=recent.shape[1]))
    return last(window, length), window


def _past_chunk(
    dtype: DTypeLike, state: Float[Array, "B 1 H Dk Dv"], chunk: Chunk
) -> tuple[Float[Array, "B 1 H Dk Dv"], Float[Array, "B H 2C Dv"]]:
    """Returns the state after a chunk of one sequence, and the chunk's `reads`."""
    state, total = state[:, 0], chunk.log_decays[..., -1:]
    reads = matmul(chunk.probes, state, dtype)
    keys = jnp.exp(total - chunk.log_decays)[..., None] * chunk.keys
    after = jnp.exp(total)[..., None] * state + matmul(keys.mT, chunk.corrections(reads), dtype)
    return after[:, None], reads
