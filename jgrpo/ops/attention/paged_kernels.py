"""Adapters to the attention kernels that come with JAX. Queries are already scaled."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jgrpo.ops.attention.pages import Lookup, Paging, Pool, read_pages
from jgrpo.ops.attention.tiles import Partial, no_keys

_TPU_QUERY_BLOCK = 32


def on_tpu(
    queries: Float[Array, "B K R Q D"], pool: Pool, lookup: Lookup, paging: Paging
) -> Float[Array, "B K R Q D"]:
    """Ragged paged attention, in which a row's queries are the last `Q` of its tokens."""
    # Imported here, so that a JAX which has moved it fails only the start-up check.
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    rows, heads, group, length, size = queries.shape
    (both,) = pool
    wide_heads, wide_size = both.shape[2] // 2, both.shape[3]
    flat = queries.transpose(0, 3, 1, 2, 4).reshape(-1, heads, group, size).astype(both.dtype)
    flat = jnp.pad(flat, [(0, 0), (0, wide_heads - heads), (0, 0), (0, wide_size - size)])
    mixed = ragged_paged_attention(
        flat.reshape(len(flat), -1, wide_size),
        both,
        jnp.maximum(lookup.until[:, -1], length),  # It takes no row with fewer keys than queries.
        lookup.table,
        jnp.arange(rows + 1) * length,
        jnp.array([rows]),
        # Left unset, these are looked up for the attached TPU, and `plan` has none.
        num_kv_pages_per_block=min(paging.tile, lookup.table.shape[1]),
        num_queries_per_block=min(_TPU_QUERY_BLOCK, len(flat)),
    )
    mixed = mixed.reshape(rows, length, wide_heads, group, wide_size)[:, :, :heads, :, :size]
    return mixed.transpose(0, 2, 3, 1, 4).astype(jnp.float32)


def tiles_with_cudnn(
    queries: Float[Array, "C 1 K R 1 D"],
    pool: Pool,
    pages: Int[Array, "C tile"],
    since: Int[Array, "C 1 1"],
    until: Int[Array, "C 1 1"],
) -> Partial:
    """Attention within each of `C` tiles, over its first `until` tokens. `since` is not above 0.

    The query heads of a key head stand in for a sequence of queries, so its keys are read once.
    """
    _, _, heads, _, _, size = queries.shape
    keys, values = (x.swapaxes(1, 2) for x in read_pages(pool, pages, heads=heads, size=size))
    results = jax.nn.dot_product_attention(
        queries[:, 0, :, :, 0].swapaxes(1, 2).astype(keys.dtype),
        keys,
        values,
        scale=1.0,
        key_value_seq_lengths=jnp.clip(until.ravel(), 1, keys.shape[1]),
        implementation="cudnn",
        return_residual=True,
    )
    # JAX rounds the logsumexp to the inputs' dtype. XLA may cancel that against this cast, and the
    # start-up check refuses the kernel if it does not.
    mixed, log_mass = (x.astype(jnp.float32).swapaxes(1, 2)[:, None, :, :, None] for x in results)
    # A normalised result is a partial one with a mass of 1, whose peak is the logsumexp.
    part = mixed, log_mass[..., None], jnp.ones(())
    is_used = until[..., None, None, None] > 0
    pairs = zip(part, no_keys(queries.shape), strict=True)
    return Partial(*(jnp.where(is_used, x, nothing) for x, nothing in pairs))
