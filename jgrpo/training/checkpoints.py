"""Orbax checkpoints: the train state, and a JSON record of where the run stands."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Sharding

from jgrpo.errors import InputError
from jgrpo.models.decoder import Params
from jgrpo.training.optimizer import TrainState, init_state

FORMAT_VERSION = 2


class Checkpoints:
    """The `checkpoints/` of a workdir. A step's folder gets its name only once it is whole."""

    def __init__(self, workdir: Path, keep: int | None = None) -> None:
        """Without `keep` it only reads, which is safe beside a run that is still going."""
        self._folder = workdir.resolve() / "checkpoints"
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            moments=ocp.args.StandardSave(state.moments),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **progress}),
        )
        self._manager.save(step, args=items, force=True)

    def progress(self, step: int) -> dict[str, Any]:
        progress = self._restore(step, progress=ocp.args.JsonRestore())["progress"]
        if progress["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self._folder / str(step)} has format {progress['format_version']}, "
                f"and this jgrpo reads up to {FORMAT_VERSION}; upgrade jgrpo"
            )
        return progress

    def params(self, step: int, shapes: Params, sharding: Sharding) -> Params:
        return self._restore(step, params=_arrays_like(shapes, sharding))["params"]

    def state(self, step: int, shapes: Params, sharding: Sharding) -> TrainState:
        moments = _arrays_like(jax.eval_shape(init_state, shapes).moments, sharding)
        params = self.params(step, shapes, sharding)
        return TrainState(params, self._restore(step, moments=moments)["moments"])

    def _restore(self, step: int, **items: ocp.args.CheckpointArgs) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax, TensorStore and json each have their own kinds.
            raise InputError(
                f"cannot read {self._folder / str(step)}; if it is damaged, move it away to "
                f"use the checkpoint before it. {type(error).__name__}: {str(error)[:300]}"
            ) from error

    def close(self) -> None:
        self._manager.close()


def _arrays_like(shapes: Any, sharding: Sharding) -> ocp.args.CheckpointArgs:
    return ocp.args.StandardRestore(
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
    )
