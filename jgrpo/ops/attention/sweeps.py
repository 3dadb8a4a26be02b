"""Running a sweep, which is a fold over tiles, as one Pallas kernel on a TPU.

For each row and head, the kernel keeps one block of the `held` arrays and loops over blocks of the
`visited` arrays. Arrays are `[B, heads, T, D]`, or `[B, heads, T]` with one number per token. If an
array has fewer heads than the others, each of its heads serves several adjacent ones.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jgrpo.ops.attention.tiles import Visits


class Tile(NamedTuple):
    held: list[Array]  # Each is [block, D], or a column [block, 1].
    visited: list[Array]  # Each is [block, D], or a row [1, block].
    rows: Int[Array, "block 1"]  # The held tokens' indices in the pack.
    columns: Int[Array, "1 block"]  # The visited tokens' indices.


class Sweep(NamedTuple):
    """A fold over tiles. Its running sums and results are float32 `[block, D]` or `[block, 1]`."""

    name: str
    start: Callable[[tuple[int, int]], tuple]  # Takes (block, D).
    step: Callable[[tuple, Tile], tuple]
    finish: Callable[[tuple], tuple]


class _Sizes(NamedTuple):
    rows: int
    heads: int
    blocks: int
    block: int
    sums: tuple[jax.ShapeDtypeStruct, ...]
    results: list[jax.ShapeDtypeStruct]  # Each is [B, heads, T, D or 1].

    def tile(self, held: list[Array], visited: list[Array], i: Array, j: Array) -> Tile:
        rows = i * self.block + jax.lax.broadcasted_iota(jnp.int32, (self.block, 1), 0)
        columns = j * self.block + jax.lax.broadcasted_iota(jnp.int32, (1, self.block), 1)
        return Tile(held, visited, rows, columns)

    def head_of(self, x: Any, head: Array) -> Array:
        return jax.lax.div(head, self.heads // x.shape[1])


def _sizes(sweep: Sweep, held: Sequence[Array], visited: Sequence[Array], visits: Visits) -> _Sizes:
    (rows, _, length, size), blocks = held[0].shape, visits.total.shape[1]
    heads = max(held[0].shape[1], visited[0].shape[1])
    sums = jax.eval_shape(lambda: sweep.start((length // blocks, size)))
    results = [
        jax.ShapeDtypeStruct((rows, heads, length, x.shape[1]), x.dtype)
        for x in jax.eval_shape(sweep.finish, sums)
    ]
    return _Sizes(rows, heads, blocks, length // blocks, sums, results)


def on_tpu(
    sweep: Sweep, held: Sequence[Array], visited: Sequence[Array], visits: Visits, interpret: bool
) -> list[Array]:
    """Runs a sweep with its visits as the last grid axis. Spare steps fetch no new block."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu

    sizes = _sizes(sweep, held, visited, visits)
    block, blocks = sizes.block, sizes.blocks

    def target(row: Array, i: Array, n: Array, order: Any, total: Any) -> Array:
        place = row * blocks + i
        return order[place * blocks + jnp.clip(n, 0, jnp.maximum(total[place] - 1, 0))]

    def held_spec(x: Any) -> pl.BlockSpec:
        shape = (None, None, block, x.shape[3])
        return pl.BlockSpec(shape, lambda row, head, i, *_: (row, sizes.head_of(x, head), i, 0))

    def visited_spec(x: Array) -> pl.BlockSpec:
        is_row = x.ndim == 3

        def index(row: Array, head: Array, *rest: Any) -> tuple:
            j = target(row, *rest)
            return row, sizes.head_of(x, head), *((0, j) if is_row else (j, 0))

        return pl.BlockSpec((None, None, *((1, block) if is_row else (block, x.shape[3]))), index)

    def kernel(order: Any, total: Any, kept: list, others: list, *rest: Any) -> None:
        results, sums = rest[: len(sizes.results)], rest[len(sizes.results) :]
        row, i, n = pl.program_id(0), pl.program_id(2), pl.program_id(3)

        @pl.when(n == 0)
        def _start() -> None:
            _store(sums, sweep.start(kept[0].shape))

        @pl.when(n < total[row * blocks + i])
        def _step() -> None:
            tile = sizes.tile(_load(kept), _load(others), i, target(row, i, n, order, total))
            _store(sums, sweep.step(tuple(_load(sums)), tile))

        @pl.when(n == blocks - 1)
        def _finish() -> None:
            _store(results, sweep.finish(tuple(_load(sums))))

    kept = [x if x.ndim == 4 else x[..., None] for x in held]
    others = [x if x.ndim == 4 else x[:, :, None] for x in visited]
    grid = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(sizes.rows, sizes.heads, blocks, blocks),
        in_specs=[[held_spec(x) for x in kept], [visited_spec(x) for x in visited]],
        out_specs=[held_spec(x) for x in sizes.results],
        scratch_shapes=[tpu.VMEM(x.shape, x.dtype) for x in sizes.sums],
    )
    return pl.pallas_call(
        kernel,
        sizes.results,
        grid_spec=grid,
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=tpu.InterpretParams() if interpret else False,
        name=sweep.name,
    )(visits.order.ravel(), visits.total.ravel(), kept, others)


def _load(refs: Sequence[Any]) -> list[Array]:
    return [ref[...] for ref in refs]


def _store(refs: Sequence[Any], values: Sequence[Array]) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref[...] = value
