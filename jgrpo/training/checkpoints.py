"""Orbax checkpoints: the train state, and a JSON record of where the run stands."""

import importlib.util
import itertools
import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Sharding

from jgrpo import interrupts
from jgrpo.errors import InputError, RunError
from jgrpo.models.decoder import Params
from jgrpo.training.checksums import array_checksum, json_checksum
from jgrpo.training.optimizer import TrainState, init_state

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

Progress = dict[str, Any]


class DamagedError(InputError):
    """A checkpoint cannot be read, or is not what was written."""


def checkpoint_folder(workdir: Path, setting: str) -> epath.Path:
    """Resolves `checkpoint.dir`."""
    if not setting.startswith("gs://"):
        return epath.Path(
            (Path(setting).expanduser() if setting else workdir / "checkpoints").resolve()
        )
    if not importlib.util.find_spec("gcsfs"):
        raise InputError(f"{setting} needs the gcs extra: pip install 'jgrpo[gcs]'")
    return epath.Path(setting)


class Checkpoints:
    """A step counts only once all of it is written, and only then are older ones removed."""

    def __init__(self, folder: epath.Path, keep: int | None = None) -> None:
        """Without `keep` it only reads, which is safe beside a run that is still going."""
        self.folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, create=keep is not None, cleanup_tmp_directories=keep is not None
        )
        try:
            self._manager = ocp.CheckpointManager(folder, options=options)
        except Exception as error:  # Of the disk, or of a cloud's client.
            raise InputError(f"cannot keep checkpoints in {folder}: {_cause(error)}") from error
        self._writing: threading.Thread | None = None
        self._failure: RunError | None = None

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: TrainState, progress: Progress) -> None:
        """Returns once the arrays are copied. A failure to write them interrupts the run."""
        self.wait()
        if step in self.steps():
            return
        checksums = {name: array_checksum(tree) for name, tree in state._asdict().items()}
        progress = {"format_version": FORMAT_VERSION, "checksums": checksums, **progress}
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            moments=ocp.args.StandardSave(state.moments),
            progress=ocp.args.JsonSave(progress | {"sha256": json_checksum(progress)}),
        )
        if not self._try(step, lambda: self._manager.save(step, args=items, force=True)):
            self.wait()
        self._writing = threading.Thread(
            target=self._try, args=(step, self._manager.wait_until_finished)
        )
        self._writing.start()

    def _try(self, step: int, write: Callable[[], object]) -> bool:
        try:
            write()
        except Exception as error:  # Orbax, TensorStore and the system each have their own kinds.
            self._failure = RunError(
                f"cannot write the checkpoint of step {step} to {self.folder}: {_cause(error)}. "
                "Those before it are whole"
            )
            interrupts.report(self._failure)
        return self._failure is None

    def wait(self) -> None:
        """Until the last save is written. Raises if any has failed."""
        if self._writing:
            self._writing.join()
        if self._failure:
            raise self._failure

    def progress(self, step: int) -> Progress:
        progress = self._restore(step, progress=ocp.args.JsonRestore())["progress"]
        version = progress.get("format_version") if isinstance(progress, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{self.folder / str(step)} has format {version}, "
                f"and this jgrpo reads up to {FORMAT_VERSION}; upgrade jgrpo"
            )
        if version != 1 and (not version or progress.pop("sha256", "") != json_checksum(progress)):
            raise DamagedError(f"{self.folder / str(step)} is damaged: its progress has changed")
        return progress

    def params(self, step: int, shapes: Params, sharding: Sharding) -> Params:
        return self._arrays(step, "params", shapes, sharding)

    def restore_newest(
        self, shapes: Params, sharding: Sharding, check: Callable[[Progress], None]
    ) -> tuple[int, TrainState, Progress] | None:
        """The newest whole checkpoint that passes `check`. Damaged ones after it are set aside."""
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.steps()):
            try:
                check(progress := self.progress(step))
                moments = jax.eval_shape(init_state, shapes).moments
                state = TrainState(
                    self.params(step, shapes, sharding),
                    self._arrays(step, "moments", moments, sharding),
                )
            except DamagedError as error:
                damaged[step] = error.with_traceback(None)  # Its frames may hold arrays.
                continue
            for later, cause in damaged.items():
                log.warning("%s", cause)
                log.warning(
                    "moved it to %s, and FELL BACK to step %d", self._set_aside(later), step
                )
            return step, state, progress
        if damaged:
            causes = "; ".join(map(str, damaged.values()))
            raise InputError(f"no checkpoint is whole, and none was touched: {causes}")
        return None

    def _set_aside(self, step: int) -> epath.Path:
        names = (self.folder / f"damaged-{step}{'+' * n}" for n in itertools.count())
        target = next(name for name in names if not name.exists())
        (self.folder / str(step)).rename(target)
        self._manager.reload()
        return target

    def _arrays(self, step: int, item: str, shapes: Any, sharding: Sharding) -> Any:
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
        )
        tree = self._restore(step, **{item: ocp.args.StandardRestore(like)})[item]
        expected = self.progress(step).get("checksums", {}).get(item)  # Format 1 has none.
        if expected and expected != array_checksum(tree):
            raise DamagedError(f"{self.folder / str(step)} is damaged: its {item} have changed")
        return tree

    def _restore(self, step: int, **items: ocp.args.CheckpointArgs) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax, TensorStore and json each have their own kinds.
            raise DamagedError(f"cannot read {self.folder / str(step)}: {_cause(error)}") from None

    def close(self) -> None:
        if self._writing:
            self._writing.join()
        if not self._failure:  # Or it would raise that again.
            self._manager.close()


def _cause(error: Exception) -> str:
    """Without the source locations that TensorStore appends."""
    return re.split(r" \[\w[\w ]*='", f"{type(error).__name__}: {error}")[0][:600]
