"""Attention over a paged KV cache, at a cost that follows the tokens that the queries see.

Each row's keys are cut into tiles of a few pages, and the tiles of all rows form one list. A loop
works through that list a chunk at a time, so no row is padded to the length of another.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.attention import paged_kernels
from jgrpo.ops.attention.pages import IN_BOUNDS, Lookup, Paging, Pool, read_pages
from jgrpo.ops.attention.tiles import Partial, absorb, no_keys, normalise
from jgrpo.ops.matmul import product


class _Readers(NamedTuple):
    """Rows of pages. Each is read by `M` rows of queries, which see `since` to `until` of it."""

    table: Int[Array, "B W"]
    members: Int[Array, "B M"]
    since: Int[Array, "B M Q"]
    until: Int[Array, "B M Q"]


def paged_attention(
    queries: Float[Array, "B K R Q D"],
    pool: Pool,
    lookup: Lookup,
    *,
    paging: Paging,
    bundle: int = 1,
    sinks: Float[Array, "K R"] | None = None,
) -> Float[Array, "B K R Q D"]:
    """Attends each row's queries to the cached tokens that `lookup` gives them.

    The fused kernels take only causal masks, with `since` 0. Except on a TPU, shared pages are read
    once for up to `bundle` neighbouring rows. The TPU's kernel takes no `sinks`.
    """
    rows, _, _, length, size = queries.shape
    queries *= size**-0.5
    if paging.kernel == "tpu":
        assert sinks is None
        return paged_kernels.on_tpu(queries, pool, lookup, paging)
    plain = paging._replace(kernel="xla")  # For tiles whose queries differ in what they see.

    part = no_keys(queries.shape)
    if sinks is not None:  # As if each query had seen one key of that score, whose value is 0.
        peak = jnp.broadcast_to(sinks[..., None, None], part.peak.shape)
        part = part._replace(peak=peak, mass=jnp.ones_like(peak))
    table, since, until, shared = lookup
    if bundle > 1:
        part = _sweep(plain, pool, queries, _bundles(lookup, bundle, paging.page), part)
        since = jnp.maximum(since, shared[:, None] * paging.page)
    alone = _Readers(table, jnp.arange(rows)[:, None], since[:, None], until[:, None])
    return normalise(_sweep(paging if length == 1 else plain, pool, queries, alone, part))[0]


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
    ends = jnp.minimum(until, shared[:, None] * page)
    return _Readers(table, members, since[members], ends[members] * belongs[..., None])


def _sweep(
    paging: Paging,
    pool: Pool,
    queries: Float[Array, "B K R Q D"],
    readers: _Readers,
    part: Partial,
) -> Partial:
    """Extends each query's `part` by the keys that it sees as one of the `readers`."""
    page = paging.page
    attend = paged_kernels.tiles_with_cudnn if paging.kernel == "cudnn" else _attend_tiles
    tile, chunk = paging.wide if readers.until[0].size > 1 else (paging.tile, paging.chunk)

    sees_any = readers.since < readers.until
    end = jnp.where(sees_any, readers.until, 0).max(axis=(1, 2))
    first_page = jnp.where(sees_any, readers.since, end[:, None, None]).min(axis=(1, 2)) // page
    counts = -((first_page * page - end) // (tile * page))
    totals = jnp.cumsum(counts)
    origins = first_page - (totals - counts) * tile  # Tile `n` of the list starts `n` tiles on.

    def step(n: Array, part: Partial) -> Partial:
        # Numbers past the list's end fall to the last row, beyond the tokens that it sees.
        numbers = n * chunk + jnp.arange(chunk)
        row = (totals[:-1] <= numbers[:, None]).sum(axis=1)
        origin, members, since, until = (_take(x, row) for x in (origins, *readers[1:]))
        start = origin + numbers * tile
        columns = jnp.minimum(start[:, None] + jnp.arange(tile), readers.table.shape[1] - 1)
        pages, offset = _take(readers.table, (row[:, None], columns)), start[:, None, None] * page
        new = attend(_take(queries, members), pool, pages, since - offset, until - offset)
        return _merge(part, new, members, on_cpu=paging.on_cpu)

    return jax.lax.fori_loop(0, -(-totals[-1] // chunk), step, part)


def _take(x: Array, index: Array | tuple[Array, ...]) -> Array:
    return x.at[index].get(**IN_BOUNDS)


def _attend_tiles(
    queries: Float[Array, "C M K R Q D"],
    pool: Pool,
    pages: Int[Array, "C tile"],
    since: Int[Array, "C M Q"],
    until: Int[Array, "C M Q"],
) -> Partial:
    """Attention within each of `C` tiles. `since` and `until` count from the tile's start."""
    count, members, heads, group, length, size = queries.shape
    keys, values = read_pages(pool, pages, heads=heads, size=size)
    index = jnp.arange(keys.shape[2])
    visible = (since[..., None] <= index) & (index < until[..., None])
    visible = visible[:, :, None].repeat(group, axis=2).reshape(count, 1, -1, len(index))
    # Unwritten memory may hold NaNs, which a weight of 0 would not cancel.
    values = jnp.where(index[:, None] < until.max(axis=(1, 2))[:, None, None, None], values, 0)
    queries = queries.swapaxes(1, 2).reshape(count, heads, -1, size)
    part = absorb(no_keys(queries.shape), queries, keys, values, visible)
    return Partial(
        *(x.reshape(count, heads, members, group, length, -1).swapaxes(1, 2) for x in part)
    )


def _merge(part: Partial, tiles: Partial, rows: Int[Array, "C M"], *, on_cpu: bool) -> Partial:
    """Adds each tile's result to its row's. A row may have several of the tiles."""
    peak = part.peak.at[rows].max(tiles.peak, **IN_BOUNDS)
    decay, scale = jnp.exp(part.peak - peak), jnp.exp(tiles.peak - _take(peak, rows))

    def add(so_far: Array, new: Array) -> Array:
        if on_cpu:
            return (so_far * decay).at[rows].add(new * scale, **IN_BOUNDS)
        # A GPU's scatter adds in no fixed order, so the same seed would give other responses.
        owns = jax.nn.one_hot(rows, len(so_far))
        return so_far * decay + product("cmb,cm...->b...", owns, new * scale, jnp.float32)

    return Partial(add(part.weighted, tiles.weighted), peak, add(part.mass, tiles.mass))
