"""The host callback through which micro-batches enter the mesh."""

import jax
from jax.experimental import io_callback
from jax.sharding import Mesh, SingleDeviceSharding

from jgrpo import runtime
from jgrpo.data.packing import Packs


class Feed:
    """Hands host arrays to the mesh's first device, from where each device gets its rows.

    This is a program of its own because one with a callback is not cached on disk.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._first_device = SingleDeviceSharding(mesh.devices.flat[0])
        self._offered: list[Packs] = []
        self._receive = jax.jit(
            self._call_back, static_argnums=0, out_shardings=runtime.split_rows(mesh)
        )

    def _call_back(self, shapes: Packs) -> Packs:
        return io_callback(self._offered.pop, shapes, sharding=self._first_device, ordered=True)

    def put(self, packs: Packs) -> Packs:
        # The data is there before the program starts, so the callback never waits.
        self._offered.insert(0, packs)
        return self._receive(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), packs))
