"""What all the attention kernels share: the online softmax, and the choice of tiles to compute."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jgrpo.ops.matmul import product

_MASKED = -1e30  # The score of a masked key. Finite, so that a fully masked query gives no NaN.


class KeyValues(NamedTuple):
    """One layer's keys and values for `B` rows of up to `T` tokens."""

    keys: Float[Array, "B K T D"]
    values: Float[Array, "B K T D"]


class Window(NamedTuple):
    """A sliding window. It counts positions, which a pack's responses repeat, and not places."""

    positions: Int[Array, "B T"]
    expiries: Int[Array, "B T"]  # The first position from which the token is out of sight.

    @classmethod
    def of(cls, positions: Int[Array, "B T"], size: int) -> "Window":
        return cls(positions, positions + size)


class Mask(NamedTuple):
    """Which keys a pack's queries see: those that `visible_until` allows, within the window."""

    visible_until: Int[Array, "B T"]
    window: Window | None


class Partial(NamedTuple):
    """The state of the online softmax: attention over some of the keys, not yet normalised."""

    weighted: Float[Array, "*batch Q D"]
    peak: Float[Array, "*batch Q 1"]  # The highest score so far.
    mass: Float[Array, "*batch Q 1"]  # The sum of `exp(score - peak)`.


def no_keys(shape: tuple[int, ...]) -> Partial:
    """The initial state for queries of this shape."""
    column = (*shape[:-1], 1)
    return Partial(
        jnp.zeros(shape, jnp.float32),
        jnp.full(column, _MASKED, jnp.float32),
        jnp.zeros(column, jnp.float32),
    )


def absorb(
    part: Partial,
    queries: Float[Array, "*batch Q D"],
    keys: Float[Array, "*batch T D"],
    values: Float[Array, "*batch T D"],
    visible: Bool[Array, "*#batch #Q T"],
) -> Partial:
    """Extends `part` by more keys. The queries are already scaled."""
    scores = jnp.where(visible, product("...qd,...td->...qt", queries, keys, keys.dtype), _MASKED)
    peak = jnp.maximum(part.peak, scores.max(axis=-1, keepdims=True))
    weights, decay = jnp.where(visible, jnp.exp(scores - peak), 0.0), jnp.exp(part.peak - peak)
    weighted = product("...qt,...td->...qd", weights, values, keys.dtype)
    mass = weights.sum(axis=-1, keepdims=True)
    return Partial(decay * part.weighted + weighted, peak, decay * part.mass + mass)


def normalise(part: Partial) -> tuple[Float[Array, "*batch Q D"], Float[Array, "*batch Q 1"]]:
    """Returns the output (zero for a query that saw no key) and the logsumexp of the scores."""
    mass = jnp.where(part.mass == 0, 1.0, part.mass)
    return part.weighted / mass, part.peak + jnp.log(mass)


def weights_and_gradient(
    scores: Array, d_weights: Array, visible: Array, log_mass: Array, expected: Array
) -> tuple[Array, Array]:
    """A tile's softmax and score gradient. `expected` is `d_weights`' softmax-weighted mean."""
    weights = jnp.where(visible, jnp.exp(scores - log_mass), 0.0)
    return weights, weights * (d_weights - expected)


def needed_tiles(mask: Mask, *, block: int) -> Bool[Array, "B N N"]:
    """Entry `[b, i, j]` is true if a query of block `i` may attend to a key of block `j`."""
    until, window = jax.tree.map(lambda x: x.reshape(len(x), -1, block), mask)
    reach = until.max(axis=-1)
    index = jnp.arange(reach.shape[1])
    needed = (index <= index[:, None]) & (index[:, None] * block < reach[:, None])
    if window:
        needed &= window.positions.min(axis=-1)[:, :, None] < window.expiries.max(axis=-1)[:, None]
    return needed


class Visits(NamedTuple):
    """The blocks that block `i` must be paired with, as `order[i, :total[i]]`."""

    order: Int[Array, "*batch N N"]
    total: Int[Array, "*batch N"]


def visits(needed: Bool[Array, "*batch N N"]) -> Visits:
    return Visits(jnp.argsort(~needed, axis=-1, stable=True), needed.sum(axis=-1))
