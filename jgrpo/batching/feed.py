"""The host callback through which micro-batches enter the mesh."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import jax
from jax.experimental import io_callback
from jax.sharding import SingleDeviceSharding

from jgrpo.batching.packing import Group, Packer, Packs
from jgrpo.models.layout import Layout
from jgrpo.system import hosts

Batch = TypeVar("Batch")


class Feed(Generic[Batch]):
    """Sends process 0's batches to the mesh: into one of its devices, then sharded by rows.

    This is a separate program because JAX does not cache a program with a host callback on disk.
    """

    def __init__(self, layout: Layout, *shapes: Batch) -> None:
        """Each batch must have one of the `shapes`."""
        self._offered: list[Batch] = []
        self._kinds = [_dimensions(kind) for kind in shapes]
        entry = SingleDeviceSharding(
            next(d for d in layout.mesh.devices.flat if not d.process_index)
        )

        def receive(kind: int) -> Batch:
            take = functools.partial(self._offered.pop, 0)
            batch = io_callback(take, shapes[kind], sharding=entry, ordered=True)
            return layout.place(batch)  # Replicate first: XLA cannot shard from one device.

        self._receive = jax.jit(receive, static_argnums=0, out_shardings=layout.sharding("rows"))

    def transfer(self, make: Callable[[], list[Batch]]) -> Iterator[Batch]:
        """Yields the batches on every process. Only the leader calls `make`."""

        def offer() -> list[int]:
            # Queue the batches before the program starts, so that the callback never waits.
            batches = make()
            self._offered += batches
            return [self._kinds.index(_dimensions(batch)) for batch in batches]

        for kind in hosts.from_leader(offer):
            yield self._receive(kind)


def _dimensions(batch: object) -> list[tuple[int, ...]]:
    return [x.shape for x in jax.tree.leaves(batch)]


class PackFeed:
    """A `Feed` that packs groups into micro-batches."""

    def __init__(self, layout: Layout, packer: Packer) -> None:
        self._packer, self._feed = packer, Feed(layout, *packer.shapes)

    def microbatches(self, groups: Sequence[Group]) -> Iterator[Packs]:
        return self._feed.transfer(lambda: self._packer.pack(groups))
