"""Attention's forward and backward passes as XLA loops over tiles, which run on any back end.

A tile spans all the packs and heads of the batch, so it is skipped only if no pack needs it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jgrpo.ops.attention import tiles
from jgrpo.ops.attention.tiles import KeyValues, Mask
from jgrpo.ops.masks import is_visible
from jgrpo.ops.matmul import product


class Passes(NamedTuple):
    block: int

    def forward(
        self,
        queries: Float[Array, "B K R T D"],
        memory: KeyValues,
        mask: Mask,
    ) -> tuple[Float[Array, "B K R T D"], Float[Array, "B K R T"]]:
        repeats = queries.shape[2]
        keys, values = (self._split(x[:, :, None]) for x in memory)

        def attend(i: Array, q: Array, visits: tiles.Visits) -> tuple[Array, Array]:
            def step(n: Array, part: tiles.Partial) -> tiles.Partial:
                j = visits.order[n]
                visible = self._visible(mask, i, j, repeats)
                return tiles.absorb(part, q, keys[j], values[j], visible)

            start = tiles.no_keys(q.shape)
            return tiles.normalise(jax.lax.fori_loop(0, visits.total, step, start))

        needed = tiles.needed_tiles(mask, block=self.block).any(axis=0)
        blocks = jnp.arange(len(keys)), self._split(queries), tiles.visits(needed)
        mixed, log_mass = jax.lax.map(lambda block: attend(*block), blocks)
        return self._join(mixed), self._join(log_mass)[..., 0]

    def backward(
        self,
        queries: Float[Array, "B K R T D"],
        memory: KeyValues,
        mask: Mask,
        d_mixed: Float[Array, "B K R T D"],
        log_mass: Float[Array, "B K R T"],
        expected: Float[Array, "B K R T"],
    ) -> tuple[Float[Array, "B K R T D"], Float[Array, "B K T D"], Float[Array, "B K T D"]]:
        repeats, dtype = queries.shape[2], queries.dtype
        by_query = queries, d_mixed, log_mass[..., None], expected[..., None]
        by_query = jax.tree.map(self._split, by_query)

        def pull_back(d_queries: Array, block: tuple) -> tuple[Array, list[Array]]:
            j, keys, values, visits = block

            def step(n: Array, sums: tuple) -> tuple:
                i, (d_queries, d_keys, d_values) = visits.order[n], sums
                q, d_out, *softmax = (x[i] for x in by_query)
                weights, d_scores = tiles.weights_and_gradient(
                    product("bkqd,bktd->bkqt", q, keys, dtype),
                    product("bkqd,bktd->bkqt", d_out, values, dtype),
                    self._visible(mask, i, j, repeats),
                    *softmax,
                )
                d_block = d_queries[i] + product("bkqt,bktd->bkqd", d_scores, keys, dtype)
                return (
                    jax.lax.dynamic_update_index_in_dim(d_queries, d_block, i, 0),
                    d_keys + product("bkqt,bkqd->bktd", d_scores, q, dtype),
                    d_values + product("bkqt,bkqd->bktd", weights, d_out, dtype),
                )

            zeros = jnp.zeros(keys.shape)
            d_queries, *rest = jax.lax.fori_loop(0, visits.total, step, (d_queries, zeros, zeros))
            return d_queries, rest

        needed = tiles.needed_tiles(mask, block=self.block).any(axis=0)
        keys, values = (self._split(x[:, :, None]) for x in memory)
        blocks = jnp.arange(len(keys)), keys, values, tiles.visits(needed.T)
        d_queries, d_memory = jax.lax.scan(pull_back, jnp.zeros(by_query[0].shape), blocks)
        d_keys, d_values = (self._join(x)[:, :, 0] for x in d_memory)
        return self._join(d_queries), d_keys, d_values

    def _split(self, x: Float[Array, "B K R T D"]) -> Float[Array, "N B K R*block D"]:
        x = jnp.moveaxis(x.reshape(*x.shape[:3], -1, self.block, x.shape[-1]), 3, 0)
        return x.reshape(*x.shape[:3], -1, x.shape[-1])

    def _join(self, x: Float[Array, "N B K R*block D"]) -> Float[Array, "B K R T D"]:
        x = jnp.moveaxis(x.reshape(*x.shape[:3], -1, self.block, x.shape[-1]), 0, 3)
        return x.reshape(*x.shape[:3], -1, x.shape[-1])

    def _visible(
        self, mask: Mask, i: Array, j: Array, repeats: int
    ) -> Bool[Array, "B 1 R*block block"]:
        index = jnp.arange(self.block)
        query, key = i * self.block + jnp.tile(index, repeats)[:, None], j * self.block + index

        def in_block(x: Int[Array, "B T"], number: Array) -> Int[Array, "B 1 1 block"]:
            return jax.lax.dynamic_slice_in_dim(x, number * self.block, self.block, 1)[
                :, None, None
            ]

        visible = is_visible(query, key, in_block(mask.visible_until, j))
        if window := mask.window:
            positions = jnp.tile(in_block(window.positions, i), repeats).swapaxes(2, 3)
            visible &= positions < in_block(window.expiries, j)
        return visible
