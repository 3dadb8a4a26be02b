"""Dividing a batch between ranks and into micro-batches. Neither drops a row."""

from typing import TypeVar

import jax
from jaxtyping import Array, Int, PRNGKeyArray

Batch = TypeVar("Batch")


def _rows_per_part(batch: object, parts: int) -> int:
    sizes = {leaf.shape[0] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1:
        raise ValueError(f"the batch's arrays must share one leading size, not {sorted(sizes)}")
    (size,) = sizes
    if parts < 1 or size % parts:
        raise ValueError(f"{size} rows do not divide into {parts} equal parts; pad the batch")
    return size // parts


def split_by_rank(batch: Batch, rank: Int[Array, ""] | int, *, world_size: int) -> Batch:
    """Rows `rank, rank + world_size, ...` of every array in a pytree."""
    rows = _rows_per_part(batch, world_size)
    if isinstance(rank, int) and not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is outside a world of size {world_size}")
    return jax.tree.map(lambda x: x.reshape(rows, world_size, *x.shape[1:])[:, rank], batch)


def microbatches(key: PRNGKeyArray, batch: Batch, *, count: int) -> Batch:
    """Shuffles the rows of a pytree and stacks them as `[count, rows / count, ...]`."""
    rows = _rows_per_part(batch, count)
    order = jax.random.permutation(key, count * rows).reshape(count, rows)
    return jax.tree.map(lambda x: x[order], batch)
