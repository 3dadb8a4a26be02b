"""Orbax's checkpoint handlers, changed only in what they do when a read or a write fails."""

import asyncio
import dataclasses
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jgrpo.system import hosts
from jgrpo.workdir.checkpoint_dir import cause_of


class _PatientReader(ocp.type_handlers.ArrayHandler):
    """Raises a read's error only once the other reads have ended.

    Orbax would close its event loop at once. Each unfinished read would then print a traceback
    when it is garbage collected, which may be as late as the end of the process.
    """

    async def deserialize(self, *args: Any, **options: Any) -> Any:
        callers = asyncio.all_tasks()
        try:
            return await super().deserialize(*args, **options)
        except Exception:
            while reads := asyncio.all_tasks() - callers:  # A read starts one task for each shard.
                await asyncio.gather(*reads, return_exceptions=True)
            raise


def read_arrays(folder: epath.Path, shapes: Any) -> Any:
    """Restores a pytree of arrays, with the dtypes and shardings of `shapes`."""
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, _PatientReader()))
    request = ocp.args.PyTreeRestore(shapes, ocp.checkpoint_utils.construct_restore_args(shapes))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry).restore(folder, args=request)


@dataclasses.dataclass
class _Write:
    """Wraps one of Orbax's write futures, and ends the process if the write fails."""

    future: Any

    def result(self, timeout: float | None = None) -> Any:
        try:
            return self.future.result(timeout)
        except Exception as error:
            hosts.abandon(f"it cannot write its part of a checkpoint: {cause_of(error)}")


class _ImpatientArrays(ocp.StandardCheckpointHandler):
    typestr = ocp.StandardCheckpointHandler.typestr  # Checkpoints name the standard handler.

    async def async_save(self, *args: Any, **options: Any) -> Any:
        return jax.tree.map(_Write, await super().async_save(*args, **options))


class _ImpatientJson(ocp.JsonCheckpointHandler):
    typestr = ocp.JsonCheckpointHandler.typestr

    async def async_save(self, *args: Any, **options: Any) -> Any:
        return jax.tree.map(_Write, await super().async_save(*args, **options))


def impatient_handlers() -> ocp.handlers.CheckpointHandlerRegistry:
    """Returns Orbax's save handlers, changed so that a failed write ends its process.

    That stops the other hosts too. Otherwise they would wait at different barriers for 20 minutes.
    """
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for item in ("params", "moments"):
        registry.add(item, ocp.args.StandardSave, _ImpatientArrays())
    registry.add("progress", ocp.args.JsonSave, _ImpatientJson())
    return registry
