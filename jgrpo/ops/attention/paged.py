"""Attention over a paged KV cache, at a cost that follows the tokens that the queries see.

Each row's keys are cut into tiles of a few pages, and the tiles of all rows form one list. A loop
works through that list a chunk at a time, so no row is padded to the length of another.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.attention import paged_kernels
from jgrpo.ops.attention.pages import Lookup, Paging, Pool, read_pages
from jgrpo.ops.attention.tiles import Partial, absorb, no_keys, normalise


class _Readers(NamedTuple):
    """`B` rows of a page table, each read by `M` queries, which see tokens `since` to `until`."""

    table: Int[Array, "B W"]
    members: Int[Array, "B M"]  # Indices of queries.
    since: Int[Array, "B M"]
    until: Int[Array, "B M"]


def paged_attention(
    queries: Float[Array, "B K R Q D"],
    pool: Pool,
    lookup: Lookup,
    *,
    paging: Paging,
    bundle: int = 1,
) -> Float[Array, "B K R Q D"]:
    """Attends each row's queries to the cached tokens that `lookup` gives them.

    The fused kernels take only causal masks, with `since` 0. If `Q` is 1, XLA's path reads shared
    pages once for up to `bundle` neighbouring rows.
    """
    rows, heads, group, length, size = queries.shape
    queries *= size**-0.5
    if paging.kernel == "tpu":
        return paged_kernels.on_tpu(queries, pool, lookup, paging)
    if length > 1:  # A prefill has a mask within a tile, which cuDNN is not given.
        paging = paging._replace(kernel="xla")

    flat = queries.transpose(0, 3, 1, 2, 4).reshape(-1, heads, group, size)
    sweep, part = functools.partial(_sweep, paging, pool, flat), no_keys(flat.shape)
    table, since, until, shared = lookup
    if paging.kernel == "xla" and length == 1 and bundle > 1:
        part = sweep(_bundles(lookup, bundle, paging.page), part)
        since = jnp.maximum(since, shared[:, None] * paging.page)
    members = jnp.arange(len(flat)).reshape(rows, length)
    mixed, _ = normalise(sweep(_Readers(table, members, since, until), part))
    return mixed.reshape(rows, length, heads, group, size).transpose(0, 2, 3, 1, 4)


def _bundles(lookup: Lookup, size: int, page: int) -> _Readers:
    """Has the first of every `size` neighbours with the same shared pages read them for all."""
    table, since, until, shared = lookup
    index = jnp.arange(len(table))
    # A page's keys depend on all tokens before it, so the last shared page identifies the rest.
    last = jnp.where(shared > 0, table[index, shared - 1], -1)
    run_start = jax.lax.cummax(jnp.where(last != jnp.roll(last, 1), index, 0))
    leader = index - (index - run_start) % size
    members = jnp.minimum(index[:, None] + jnp.arange(size), len(table) - 1)
    belongs = (leader[members] == index[:, None]) & (members == index[:, None] + jnp.arange(size))
    ends = jnp.minimum(until[:, 0], shared * page)
    return _Readers(table, members, since[members, 0], ends[members] * belongs)


def _sweep(
    paging: Paging,
    pool: Pool,
    queries: Float[Array, "T K R D"],
    readers: _Readers,
    part: Partial,
) -> Partial:
    """Extends each query's `part` by the keys that it sees as one of the `readers`."""
    table, members, since, until = readers
    page, tile = paging.page, paging.tile
    chunk, attend = paging.chunk, _attend_tiles
    if paging.kernel == "cudnn":  # It wants as many entries in its table as the pool has pages.
        chunk, attend = len(pool[0]) // tile, paged_kernels.tiles_with_cudnn

    end = jnp.where(since < until, until, 0).max(axis=1)
    first_page = jnp.where(since < until, since, end[:, None]).min(axis=1) // page
    counts = -((first_page * page - end) // (tile * page))
    totals = jnp.cumsum(counts)

    def step(n: Array, part: Partial) -> Partial:
        # Numbers past the list's end fall to the last row, beyond the tokens that it sees.
        numbers = n * chunk + jnp.arange(chunk)
        row = (totals[:-1] <= numbers[:, None]).sum(axis=1)
        start = (first_page[row] + (numbers - (totals - counts)[row]) * tile)[:, None]
        pages = table.at[row[:, None], start + jnp.arange(tile)].get(mode="clip")
        seen = since[row] - start * page, until[row] - start * page
        return _merge(part, attend(queries[members[row]], pool, pages, *seen), members[row])

    return jax.lax.fori_loop(0, -(-totals[-1] // chunk), step, part)


def _attend_tiles(
    queries: Float[Array, "C M K R D"],
    pool: Pool,
    pages: Int[Array, "C tile"],
    since: Int[Array, "C M"],
    until: Int[Array, "C M"],
) -> Partial:
    """Attention within each of `C` tiles. `since` and `until` count from the tile's start."""
    count, _, heads, group, size = queries.shape
    keys, values = read_pages(pool, pages, heads=heads, size=size)
    index = jnp.arange(keys.shape[2])
    visible = (since[..., None] <= index) & (index < until[..., None])
    # Unwritten memory may hold NaNs, which a weight of 0 would not cancel.
    values = jnp.where(index[:, None] < until.max(axis=1)[:, None, None, None], values, 0)
    queries = queries.swapaxes(1, 2).reshape(count, heads, -1, size)
    part = absorb(no_keys(queries.shape), queries, keys, values, visible.repeat(group, 1)[:, None])
    return Partial(*(x.reshape(count, heads, -1, group, x.shape[-1]).swapaxes(1, 2) for x in part))


def _merge(part: Partial, tiles: Partial, members: Int[Array, "C M"]) -> Partial:
    """Adds each tile's result to its query's. A query may have several of the tiles."""
    peak = part.peak.at[members].max(tiles.peak)
    decay, scale = jnp.exp(part.peak - peak), jnp.exp(tiles.peak - peak[members])
    weighted = (part.weighted * decay).at[members].add(tiles.weighted * scale)
    return Partial(weighted, peak, (part.mass * decay).at[members].add(tiles.mass * scale))
