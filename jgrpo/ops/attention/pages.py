"""One layer's paged KV cache on one device: its layout, and how pages are written and read.

A pool has `N` pages of `P` tokens each. A page table lists the pages that hold a sequence.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jgrpo.ops.attention.tiles import KeyValues

# The keys and the values. For the TPU's kernel it is one array, in which they alternate by head.
Pool: TypeAlias = tuple[Shaped[Array, "N P heads size"], ...]

# Indexing without checks. In every layer's loop, those would slow compiling.
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_TPU_LANES = 128


class Paging(NamedTuple):
    """The kernel that attends to a pool, and the sizes that it works in. Defaults suit a CPU."""

    kernel: Literal["xla", "tpu", "cudnn"] = "xla"
    page: int = 8  # Tokens in a page.
    tile: int = 4  # Pages of one sequence that are read together.
    chunk: int = 32  # Tiles that are read together, from any sequences.
    # `tile` and `chunk` where several queries read a tile. Their results cost more to merge.
    wide: tuple[int, int] = 12, 8
    prefill: int = 32  # Pages that one prefill call fills on each replica.
    on_cpu: bool = True


class Lookup(NamedTuple):
    """The keys that `B` rows of `Q` queries see: tokens `since` to `until` of the row's table."""

    table: Int[Array, "B W"]
    since: Int[Array, "B Q"]
    until: Int[Array, "B Q"]  # Exclusive. It is 0 for padding, whose result is junk.
    shared: Int[Array, "B"]  # How many of the row's first pages its neighbours may have too.


def pool_shapes(
    paging: Paging, *, pages: int, heads: int, size: int, dtype: DTypeLike
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The arrays of a pool for this many key heads of this size."""
    if paging.on_cpu and dtype == jnp.bfloat16:
        dtype = jnp.uint16  # To write one token in bfloat16, a CPU would convert the whole pool.
    if paging.kernel != "tpu":
        return (jax.ShapeDtypeStruct((pages, paging.page, heads, size), dtype),) * 2
    # The kernel needs whole tiles of the TPU's memory, so heads are padded in number and in size.
    heads = 1 << (heads - 1).bit_length() if heads < 8 else heads + -heads % 8
    size += -size % _TPU_LANES
    return (jax.ShapeDtypeStruct((pages, paging.page, 2 * heads, size), dtype),)


def write_tokens(
    pool: Pool, new: KeyValues, pages: Int[Array, "B"], first: Int[Array, "B"]
) -> Pool:
    """Stores each row of `new` in its page, from offset `first`. It skips pages past the pool."""
    parts = [x.swapaxes(1, 2) for x in new]
    if len(pool) == 1:
        both = jnp.stack(parts, axis=3).reshape(*parts[0].shape[:2], -1, parts[0].shape[3])
        padding = [(0, wide - n) for wide, n in zip(pool[0].shape[2:], both.shape[2:], strict=True)]
        parts = [jnp.pad(both, [(0, 0), (0, 0), *padding])]
    places = pages[:, None], first[:, None] + jnp.arange(new.keys.shape[2])
    return tuple(
        x.at[places].set(_stored(part, x.dtype), mode="drop")
        for x, part in zip(pool, parts, strict=True)
    )


def read_pages(pool: Pool, pages: Int[Array, "B W"], *, heads: int, size: int) -> KeyValues:
    """The `W x P` tokens of each row's pages."""
    parts = [_loaded(x.at[pages].get(**IN_BOUNDS)) for x in pool]
    if len(pool) == 1:
        parts = [parts[0][..., i : 2 * heads : 2, :size] for i in range(2)]
    return KeyValues(*(x.reshape(len(pages), -1, heads, size).swapaxes(1, 2) for x in parts))


def copy_pages(pool: Pool, sources: Int[Array, "B"], targets: Int[Array, "B"]) -> Pool:
    """Copies whole pages. A target past the pool is skipped."""
    return tuple(x.at[targets].set(x.at[sources].get(mode="clip"), mode="drop") for x in pool)


def _stored(x: Float[Array, "*shape"], dtype: DTypeLike) -> Shaped[Array, "*shape"]:
    return x.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else x.astype(dtype)


def _loaded(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    return (x.astype(jnp.uint32) << 16).view(jnp.float32) if x.dtype == jnp.uint16 else x
