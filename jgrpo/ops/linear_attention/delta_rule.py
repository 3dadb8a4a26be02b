"""The gated delta rule, for one token and for a chunk of tokens.

A value head's state `S` is a `[Dk, Dv]` matrix. Each token decays it, and then corrects what it
holds for the token's key:

    S = exp(log_decay) * S;  correction = rate * (value - key @ S);  S += outer(key, correction)

The token's output is `query @ S`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

_EPSILON = 1e-6  # In the norm of a query or a key.


class Projected(NamedTuple):
    """What a layer's projections give for each token."""

    channels: Float[Array, "B T K channels"]  # Before the convolution.
    log_decays: Float[Array, "B T H"]
    rates: Float[Array, "B T H"]


class Tokens(NamedTuple):
    """The rule's inputs, for each value head."""

    queries: Float[Array, "*batch Dk"]
    keys: Float[Array, "*batch Dk"]
    values: Float[Array, "*batch Dv"]
    log_decays: Float[Array, "*batch"]
    rates: Float[Array, "*batch"]


def convolved(
    given: Projected,
    taps: Sequence[Float[Array, "B T K channels"]],
    filters: Float[Array, "W K channels"],
    *,
    key_size: int,
) -> Tokens:
    """Runs the short convolution. `taps` has the channels of the last `W` tokens, oldest first."""
    x = jax.nn.silu(sum(tap * weights for tap, weights in zip(taps, filters, strict=True)))
    queries, keys, values = jnp.split(x, [key_size, 2 * key_size], axis=-1)

    def unit(y: Float[Array, "B T K Dk"]) -> Float[Array, "B T H Dk"]:
        y *= jax.lax.rsqrt((y * y).sum(axis=-1, keepdims=True) + _EPSILON)
        return jnp.repeat(y, given.rates.shape[2] // y.shape[2], axis=2)

    values = values.reshape(*given.rates.shape, -1)
    return Tokens(unit(queries) * key_size**-0.5, unit(keys), values, given.log_decays, given.rates)


def recurrent_step(
    state: Float[Array, "*batch Dk Dv"], token: Tokens
) -> tuple[Float[Array, "*batch Dk Dv"], Float[Array, "*batch Dv"]]:
    """The rule for one token. Returns the next state and the output."""
    query, key, value, log_decay, rate = token
    # Both reads are of the old state, so that they share one pass over it. An accelerator can fuse
    # the reduction with the look-up of the state, and a CPU is fast only at the product.
    reads = jax.lax.platform_dependent(
        jnp.stack([key, query], axis=-2),
        state,
        cpu=jnp.matmul,
        default=lambda probes, state: (probes[..., None] * state[..., None, :, :]).sum(axis=-2),
    )
    decay = jnp.exp(log_decay)[..., None, None]
    for_key, for_query = jnp.unstack(decay * reads, axis=-2)
    correction = rate[..., None] * (value - for_key)
    output = for_query + (query * key).sum(axis=-1, keepdims=True) * correction
    return decay * state + key[..., None] * correction[..., None, :], output


def matmul(a: Array, b: Array, dtype: DTypeLike) -> Array:
    """A product of float32 arrays. An accelerator may round them unless `dtype` is float32."""
    return jnp.matmul(a, b, precision="highest" if jnp.dtype(dtype) == jnp.float32 else None)


def masked_exp(x: Float[Array, "*shape"], mask: Bool[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """`exp(x)`, or 0 outside the mask, where `x` may be large enough to overflow."""
    return jnp.exp(jnp.where(mask, x, -jnp.inf))


@jax.custom_jvp
def _unit_triangular_inverse(x: Float[Array, "*batch C C"]) -> Float[Array, "*batch C C"]:
    """The inverse of `I + tril(x, -1)`, from those of its diagonal blocks, which double in size.

    `solve_triangular` would not do: on a CPU, concurrent calls can deadlock XLA's thread pool.
    """
    index = np.arange(x.shape[-1])
    # Two indices first fall in one block at the level of the highest bit in which they differ.
    levels = np.tril(np.frexp(index[:, None] ^ index)[1])
    inverse = jnp.eye(len(index)) - x * (levels == 1)
    for level in range(2, levels.max() + 1):
        inverse -= _between(inverse, x * (levels == level))
    return inverse


@_unit_triangular_inverse.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_triangular_inverse(*primals)
    return inverse, -_between(inverse, jnp.tril(tangents[0], -1))


def _between(outer: Array, inner: Array) -> Array:
    return matmul(matmul(outer, inner, jnp.float32), outer, jnp.float32)


class Chunk(NamedTuple):
    """The part of the rule that needs only a chunk's own tokens (Yang et al. 2024, section 3.3).

    The rest is linear in the state `S` that a token starts from, which is that of its last ancestor
    before the chunk. It enters only through `reads = probes @ S`.
    """

    keys: Float[Array, "*batch C Dk"]
    log_decays: Float[Array, "*batch C"]  # Summed over the token and its ancestors in the chunk.
    probes: Float[Array, "*batch 2C Dk"]  # One for each correction, then one for each output.
    blind: Float[Array, "*batch C Dv"]  # The corrections if `S` is zero.
    scores: Float[Array, "*batch C C"]  # The weight of each correction in each output.

    @classmethod
    def of(cls, tokens: Tokens, mask: Bool[Array, "*#batch C C"], dtype: DTypeLike) -> "Chunk":
        """`mask` marks the ancestors of each row's token, and the token itself."""
        queries, keys, values, log_decays, rates = tokens
        log_decays = (mask * log_decays[..., None, :]).sum(axis=-1)
        decays = masked_exp(log_decays[..., None] - log_decays[..., None, :], mask)
        since_start, rates = jnp.exp(log_decays)[..., None], rates[..., None]
        # A correction depends on those of the token's ancestors, which makes a triangular system.
        inverse = _unit_triangular_inverse(rates * decays * matmul(keys, keys.mT, dtype))
        for_corrections = matmul(inverse, rates * since_start * keys, dtype)
        blind = matmul(inverse, rates * values, dtype)
        probes = jnp.concatenate([for_corrections, since_start * queries], axis=-2)
        return cls(keys, log_decays, probes, blind, decays * matmul(queries, keys.mT, dtype))

    def corrections(self, reads: Float[Array, "*batch 2C Dv"]) -> Float[Array, "*batch C Dv"]:
        return self.blind - jnp.split(reads, 2, axis=-2)[0]

    def outputs(
        self, reads: Float[Array, "*batch 2C Dv"], dtype: DTypeLike
    ) -> Float[Array, "*batch C Dv"]:
        return jnp.split(reads, 2, axis=-2)[1] + matmul(self.scores, self.corrections(reads), dtype)
