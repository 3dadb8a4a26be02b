"""Attention's forward and backward passes as Pallas kernels for the TPU.

Each kernel is a `Sweep`. The forward pass and the queries' gradient hold a block of queries and
loop over the keys. The keys' and values' gradient holds a block of keys and loops over the queries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.attention import sweeps, tiles
from jgrpo.ops.attention.sweeps import Sweep, Tile
from jgrpo.ops.attention.tiles import KeyValues
from jgrpo.ops.masks import is_visible
from jgrpo.ops.matmul import product


def _outer(a: Float[Array, "M D"], b: Float[Array, "N D"]) -> Float[Array, "M N"]:
    return product("md,nd->mn", a, b, b.dtype)


def _mix(weights: Float[Array, "M N"], vectors: Float[Array, "N D"]) -> Float[Array, "M D"]:
    return product("mn,nd->md", weights, vectors, vectors.dtype)


def _attend(part: tuple, tile: Tile) -> tuple:
    (queries,), (keys, values, until) = tile.held, tile.visited
    visible = is_visible(tile.rows, tile.columns, until)
    return tuple(tiles.absorb(tiles.Partial(*part), queries, keys, values, visible))


def _pull_back_to_queries(sums: tuple, tile: Tile) -> tuple:
    (queries, d_mixed, *softmax), (keys, values, until) = tile.held, tile.visited
    visible = is_visible(tile.rows, tile.columns, until)
    _, d_scores = tiles.weights_and_gradient(
        _outer(queries, keys), _outer(d_mixed, values), visible, *softmax
    )
    return (sums[0] + _mix(d_scores, keys),)


def _pull_back_to_memory(sums: tuple, tile: Tile) -> tuple:
    (keys, values, until), (queries, d_mixed, *softmax) = tile.held, tile.visited
    visible = is_visible(tile.columns, tile.rows, until)
    weights, d_scores = tiles.weights_and_gradient(
        _outer(keys, queries), _outer(values, d_mixed), visible, *softmax
    )
    return sums[0] + _mix(d_scores, queries), sums[1] + _mix(weights, d_mixed)


_FORWARD = Sweep(
    "attention_forward",
    lambda shape: tuple(tiles.no_keys(shape)),
    _attend,
    lambda part: tiles.normalise(tiles.Partial(*part)),
)
_TO_QUERIES = Sweep("attention_to_queries", lambda s: (jnp.zeros(s),), _pull_back_to_queries, tuple)
_TO_MEMORY = Sweep(
    "attention_to_memory", lambda s: (jnp.zeros(s),) * 2, _pull_back_to_memory, tuple
)


class Passes(NamedTuple):
    block: int
    interpret: bool

    def forward(
        self,
        queries: Float[Array, "B K R T D"],
        memory: KeyValues,
        visible_until: Int[Array, "B T"],
    ) -> tuple[Float[Array, "B K R T D"], Float[Array, "B K R T"]]:
        needed = tiles.needed_tiles(visible_until, block=self.block)
        by_key = *memory, visible_until[:, None]
        mixed, log_mass = self._run(_FORWARD, (_by_head(queries),), by_key, needed)
        return mixed.reshape(queries.shape), log_mass.reshape(queries.shape[:-1])

    def backward(
        self,
        queries: Float[Array, "B K R T D"],
        memory: KeyValues,
        visible_until: Int[Array, "B T"],
        d_mixed: Float[Array, "B K R T D"],
        log_mass: Float[Array, "B K R T"],
        expected: Float[Array, "B K R T"],
    ) -> tuple[Float[Array, "B K R T D"], Float[Array, "B K T D"], Float[Array, "B K T D"]]:
        needed = tiles.needed_tiles(visible_until, block=self.block)
        by_query = jax.tree.map(_by_head, (queries, d_mixed, log_mass, expected))
        by_key = *memory, visible_until[:, None]
        (d_queries,) = self._run(_TO_QUERIES, by_query, by_key, needed)
        d_memory = self._run(_TO_MEMORY, by_key, by_query, needed.swapaxes(1, 2))
        d_keys, d_values = (x.reshape(queries.shape).sum(axis=2) for x in d_memory)
        return d_queries.reshape(queries.shape), d_keys, d_values

    def _run(self, sweep: Sweep, held: tuple, visited: tuple, needed: Array) -> list[Array]:
        return sweeps.on_tpu(sweep, held, visited, tiles.visits(needed), interpret=self.interpret)


def _by_head(x: Float[Array, "B K R *rest"]) -> Float[Array, "B H *rest"]:
    return jax.lax.collapse(x, 1, 3)
