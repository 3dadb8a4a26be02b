"""Attention's forward and backward passes as Pallas kernels for the TPU.

Each kernel is a `Sweep`. The forward pass and the queries' gradient hold a block of queries and
loop over the keys. The keys' and values' gradient holds a block of keys and loops over the queries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jgrpo.ops.attention import sweeps, tiles
from jgrpo.ops.attention.sweeps import Sweep, Tile
from jgrpo.ops.attention.tiles import KeyValues, Mask
from jgrpo.ops.masks import is_visible
from jgrpo.ops.matmul import product


def _outer(a: Float[Array, "M D"], b: Float[Array, "N D"]) -> Float[Array, "M N"]:
    return product("md,nd->mn", a, b, b.dtype)


def _mix(weights: Float[Array, "M N"], vectors: Float[Array, "N D"]) -> Float[Array, "M D"]:
    return product("mn,nd->md", weights, vectors, vectors.dtype)


class _Side(NamedTuple):
    """A tile's queries or its keys: their indices in the pack, and the arrays of their mask."""

    places: Array
    mask: list[Array]


def _visible(queries: _Side, keys: _Side) -> Bool[Array, "block block"]:
    """The keys bring `visible_until`. A window adds their expiries, and the queries' positions."""
    until, *expiries = keys.mask
    visible = is_visible(queries.places, keys.places, until)
    return visible & (queries.mask[0] < expiries[0]) if expiries else visible


def _attend(part: tuple, tile: Tile) -> tuple:
    (queries, *by_query), (keys, values, *by_key) = tile.held, tile.visited
    visible = _visible(_Side(tile.rows, by_query), _Side(tile.columns, by_key))
    return tuple(tiles.absorb(tiles.Partial(*part), queries, keys, values, visible))


def _pull_back_to_queries(sums: tuple, tile: Tile) -> tuple:
    queries, d_mixed, log_mass, expected, *by_query = tile.held
    keys, values, *by_key = tile.visited
    visible = _visible(_Side(tile.rows, by_query), _Side(tile.columns, by_key))
    _, d_scores = tiles.weights_and_gradient(
        _outer(queries, keys), _outer(d_mixed, values), visible, log_mass, expected
    )
    return (sums[0] + _mix(d_scores, keys),)


def _pull_back_to_memory(sums: tuple, tile: Tile) -> tuple:
    keys, values, *by_key = tile.held
    queries, d_mixed, log_mass, expected, *by_query = tile.visited
    visible = _visible(_Side(tile.columns, by_query), _Side(tile.rows, by_key))
    weights, d_scores = tiles.weights_and_gradient(
        _outer(keys, queries), _outer(values, d_mixed), visible, log_mass, expected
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
        mask: Mask,
    ) -> tuple[Float[Array, "B K R T D"], Float[Array, "B K R T"]]:
        needed = tiles.needed_tiles(mask, block=self.block)
        by_query, by_key = _operands((queries,), memory, mask)
        mixed, log_mass = self._run(_FORWARD, by_query, by_key, needed)
        return mixed.reshape(queries.shape), log_mass.reshape(queries.shape[:-1])

    def backward(
        self,
        queries: Float[Array, "B K R T D"],
        memory: KeyValues,
        mask: Mask,
        d_mixed: Float[Array, "B K R T D"],
        log_mass: Float[Array, "B K R T"],
        expected: Float[Array, "B K R T"],
    ) -> tuple[Float[Array, "B K R T D"], Float[Array, "B K T D"], Float[Array, "B K T D"]]:
        needed = tiles.needed_tiles(mask, block=self.block)
        by_query, by_key = _operands((queries, d_mixed, log_mass, expected), memory, mask)
        (d_queries,) = self._run(_TO_QUERIES, by_query, by_key, needed)
        d_memory = self._run(_TO_MEMORY, by_key, by_query, needed.swapaxes(1, 2))
        d_keys, d_values = (x.reshape(queries.shape).sum(axis=2) for x in d_memory)
        return d_queries.reshape(queries.shape), d_keys, d_values

    def _run(self, sweep: Sweep, held: tuple, visited: tuple, needed: Array) -> list[Array]:
        return sweeps.on_tpu(sweep, held, visited, tiles.visits(needed), interpret=self.interpret)


def _operands(
    per_query: tuple[Float[Array, "B K R *rest"], ...], memory: KeyValues, mask: Mask
) -> tuple[tuple, tuple]:
    """The arrays that a sweep reads by query and by key. The mask's parts come last."""
    by_query = tuple(jax.lax.collapse(x, 1, 3) for x in per_query)
    by_key = *memory, mask.visible_until[:, None]
    if window := mask.window:
        return (*by_query, window.positions[:, None]), (*by_key, window.expiries[:, None])
    return by_query, by_key
