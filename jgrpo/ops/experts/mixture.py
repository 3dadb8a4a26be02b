"""Running each token through its experts, with none dropped, at a cost that follows the tokens.

The tokens are sorted into a queue for each expert, and a loop works through the queues a tile at a
time. Shapes are fixed, and only the number of tiles depends on the routing. `jax.lax.ragged_dot`
would not do: on CPUs and GPUs, XLA computes it by giving every token to every expert.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# One expert, as a function of its weights and of `[rows, hidden]` inputs.
Expert: TypeAlias = Callable[[Any, Array], Array]
Sum = TypeVar("Sum")


class Tiling(NamedTuple):
    """A tile is the next `rows` tokens from the queue of each of this many adjacent experts."""

    experts: int  # It divides the number of experts.
    rows: int

    @classmethod
    def of(cls, *, queue: float, held: int, on_cpu: bool) -> "Tiling":
        """For a device that holds this many experts, whose mean `queue` has this many tokens."""
        rows = 2 ** math.floor(math.log2(queue))
        if on_cpu:  # A queue's last tile is half empty on average, and a CPU pays for every row.
            return cls(1, min(max(rows // 2, 8), 256))
        # An accelerator pays for each tile and for reading weights, and little for empty rows.
        return cls(held, max(2 * rows, 128)) if rows <= 128 else cls(1, min(2 * rows, 1024))


class _Tile(NamedTuple):
    first: Int[Array, ""]  # The first of its experts.
    # Each row's token and which of the token's choices it is. Past a queue's end, the token is `N`.
    tokens: Int[Array, "experts rows"]
    ranks: Int[Array, "experts rows"]

    def weights(self, stacked: Any) -> Any:
        def plain(x: Array, first: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, first, len(self.tokens))

        def as_bits(x: Array, first: Array) -> Array:
            # To slice bfloat16, a CPU would convert all the experts to float32. The barrier keeps
            # the view inside the loop, where it is fused with the slice and so copies nothing.
            x, first = jax.lax.optimization_barrier((x, first))
            return plain(x.view(jnp.uint16), first).view(x.dtype)

        def own(x: Array) -> Array:
            on_cpu = as_bits if x.dtype == jnp.bfloat16 else plain
            return jax.lax.platform_dependent(x, self.first, cpu=on_cpu, default=plain)

        return jax.tree.map(own, stacked)

    def of_tokens(self, x: Float[Array, "N H"]) -> Float[Array, "experts rows H"]:
        return x.at[self.tokens].get(mode="fill", fill_value=0)

    def of_choices(self, x: Float[Array, "N k"]) -> Float[Array, "experts rows"]:
        return x.at[self.tokens, self.ranks].get(mode="fill", fill_value=0)


def _over_tiles(
    chosen: Int[Array, "N k"], count: int, tiling: Tiling, add: Callable[[_Tile, Sum], Sum], to: Sum
) -> Sum:
    """Calls `add` for each tile that has a token for one of the `count` experts."""
    experts = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    queues = jnp.argsort(experts, stable=True)
    bounds = (experts < jnp.arange(count + 1)[:, None]).sum(axis=1)
    starts, ends = (x.reshape(-1, tiling.experts, 1) for x in (bounds[:-1], bounds[1:]))
    tiles = -((starts - ends).min(axis=(1, 2)) // tiling.rows)  # Of each group of experts.
    totals = jnp.cumsum(tiles)

    def step(n: Array, total: Sum) -> Sum:
        group = (totals <= n).sum()
        taken = (n - totals[group] + tiles[group]) * tiling.rows
        places = starts[group] + taken + jnp.arange(tiling.rows)
        picks = jnp.where(places < ends[group], queues.at[places].get(mode="clip"), chosen.size)
        return add(_Tile(group * tiling.experts, *jnp.divmod(picks, chosen.shape[1])), total)

    return jax.lax.fori_loop(0, totals[-1], step, to)


def _gated(
    expert: Expert, weights: Any, x: Float[Array, "experts rows H"], gates: Array
) -> Float[Array, "experts rows H"]:
    if len(x) > 1:
        return jax.vmap(expert)(weights, x) * gates[..., None]
    # A CPU's fast kernels take no batch of matrices.
    return expert(jax.tree.map(lambda w: w[0], weights), x[0]) * gates[..., None]


def _count(weights: Any) -> int:
    return len(jax.tree.leaves(weights)[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def mix(
    expert: Expert,
    tiling: Tiling,
    is_frozen: bool,
    weights: Any,
    x: Float[Array, "N H"],
    gates: Float[Array, "N k"],
    chosen: Int[Array, "N k"],
) -> Float[Array, "N H"]:
    """Sums the outputs of each token's `chosen` experts, weighted by its `gates`.

    The arrays of `weights` have the experts along their first axis, and a choice outside that axis
    adds nothing. The backward pass computes each tile again, so no activation is kept. If the
    experts are frozen, it leaves their gradient at zero.
    """

    def add(tile: _Tile, total: Array) -> Array:
        y = _gated(expert, tile.weights(weights), tile.of_tokens(x), tile.of_choices(gates))
        return total.at[tile.tokens].add(y, mode="drop")

    return _over_tiles(chosen, _count(weights), tiling, add, jnp.zeros_like(x))


def _forward(expert: Expert, tiling: Tiling, is_frozen: bool, *inputs: Any) -> tuple[Array, tuple]:
    return mix(expert, tiling, is_frozen, *inputs), inputs


def _backward(
    expert: Expert, tiling: Tiling, is_frozen: bool, inputs: tuple, cotangent: Array
) -> tuple:
    weights, x, gates, chosen = inputs

    def add(tile: _Tile, totals: tuple) -> tuple:
        own = tile.weights(weights), tile.of_tokens(x), tile.of_choices(gates)
        _, pull_back = jax.vjp(functools.partial(_gated, expert), *own)
        (d_weights, d_x, d_gates), parts = totals, pull_back(tile.of_tokens(cotangent))

        def add_to_stack(stack: Array, before: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(stack, before + part, tile.first, 0)

        if not is_frozen:
            d_weights = jax.tree.map(add_to_stack, d_weights, tile.weights(d_weights), parts[0])
        d_x = d_x.at[tile.tokens].add(parts[1], mode="drop")
        return d_weights, d_x, d_gates.at[tile.tokens, tile.ranks].add(parts[2], mode="drop")

    zeros = jax.tree.map(jnp.zeros_like, (None if is_frozen else weights, x, gates))
    return *_over_tiles(chosen, _count(weights), tiling, add, zeros), None


mix.defvjp(_forward, _backward)
