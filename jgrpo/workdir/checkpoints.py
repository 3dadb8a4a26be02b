"""Orbax checkpoints: the train state, and a JSON record of where the run stands."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jgrpo.learner.optimizer import TrainState
from jgrpo.ops.checksums import checksums_of, differ, is_finite, json_checksum
from jgrpo.system import InputError, RunError, hosts, interrupts, log
from jgrpo.system.runtime import is_out_of_memory
from jgrpo.workdir.checkpoint_dir import Lease, cause_of, explaining_errors
from jgrpo.workdir.handlers import impatient_handlers, read_arrays

FORMAT_VERSION = 2

Progress = dict[str, Any]  # The JSON record: settings, hashes, batch source state and metrics.


class DamagedError(InputError):
    """A checkpoint cannot be read, fails its checksums, or holds values that are not finite."""


@dataclasses.dataclass
class _Retention:
    """An Orbax preservation policy: the `newest` few steps stay, and so do the `pinned` ones."""

    newest: int
    pinned: Collection[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[-self.newest :], *self.pinned}
        return [step in kept for step in steps]


class Checkpoints:
    """A folder of checkpoints. A step is listed, and older ones removed, once it is complete."""

    def __init__(self, folder: epath.Path, keep: int | None = None) -> None:
        """Keeps the newest `keep` steps. With None it only reads, which is safe during a run."""
        self.folder, self._only_reads = folder, keep is None
        self.lease, self._retention = Lease(folder), _Retention(keep or 0)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
        )
        is_multihost = jax.process_count() > 1
        handlers = impatient_handlers() if is_multihost else None
        with explaining_errors(folder, exits=is_multihost):
            self._manager = ocp.CheckpointManager(
                folder, options=options, handler_registry=handlers
            )
        self._writing: threading.Thread | None = None
        self._failure: RunError | None = None

    def steps(self) -> list[int]:
        return hosts.from_leader(lambda: sorted(self._manager.all_steps()))

    def save(
        self, step: int, state: TrainState, progress: Progress, pinned: Collection[int] = ()
    ) -> None:
        """Copies the arrays, then writes them in the background. A failed write stops the run.

        The `pinned` steps are kept besides the newest.
        """
        self.wait()
        self._retention.pinned = pinned
        if step in self.steps():
            return
        hosts.from_leader(self.lease.check)
        checksums = checksums_of("params", state.params) | checksums_of("moments", state.moments)
        progress = progress | {"format_version": FORMAT_VERSION, "checksums": checksums}
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            moments=ocp.args.StandardSave(state.moments),
            progress=ocp.args.JsonSave(progress | {"sha256": json_checksum(progress)}),
        )
        if not self._try_write(step, lambda: self._manager.save(step, args=items, force=True)):
            if jax.process_count() > 1:  # The other hosts are blocked at a barrier inside Orbax.
                hosts.abandon(str(self._failure))
            self.wait()
        self._writing = threading.Thread(
            target=self._try_write, args=(step, self._manager.wait_until_finished)
        )
        self._writing.start()

    def _try_write(self, step: int, write: Callable[[], object]) -> bool:
        try:
            write()
        except Exception as error:  # Orbax, TensorStore and the OS raise unrelated types.
            self._failure = RunError(
                f"cannot write the checkpoint of step {step} to {self.folder}: {cause_of(error)}. "
                "Those before it are whole"
            )
            interrupts.report(self._failure)
        return self._failure is None

    def wait(self) -> None:
        """Blocks until the last save is written. Raises if any save has failed."""
        hosts.together(self._wait)

    def _wait(self) -> None:
        if self._writing:
            self._writing.join()
        if self._failure:
            raise self._failure

    def progress(self, step: int) -> Progress:
        progress = self._restore(step, "progress", ocp.JsonCheckpointHandler().restore)
        version = progress.get("format_version") if isinstance(progress, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{self.folder / str(step)} has format {version}, "
                f"and this jgrpo reads up to {FORMAT_VERSION}; upgrade jgrpo"
            )
        if version != 1 and (not version or progress.pop("sha256", "") != json_checksum(progress)):
            raise DamagedError(f"{self.folder / str(step)} is damaged: its progress has changed")
        return progress

    def newest_progress(self) -> Progress:
        """Returns the newest readable progress record with its `step` added, or {} if none."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedError):
                return self.progress(step) | {"step": step}
        return {}

    def arrays(self, step: int, item: str, shapes: Any, progress: Progress) -> Any:
        """Restores and verifies `params` or `moments`, resharding them to match `shapes`."""
        tree = self._restore(step, item, functools.partial(read_arrays, shapes=shapes))
        expected = progress.get("checksums", {})  # Format 1 has none.
        if differ(item, expected, checksums_of(item, tree)):
            raise DamagedError(f"{self.folder / str(step)} is damaged: its {item} have changed")
        if not is_finite(tree):
            raise DamagedError(f"{self.folder / str(step)} is damaged: its {item} are not finite")
        return tree

    def restore_newest(
        self, shapes: TrainState, check: Callable[[Progress], None]
    ) -> tuple[int, TrainState, Progress] | None:
        """Restores the newest undamaged checkpoint, if any. `check` may raise to refuse it.

        Newer, damaged checkpoints are renamed to `damaged-STEP`, unless this instance only reads.
        """
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.steps()):
            try:
                check(progress := self.progress(step))
                items = shapes._asdict().items()
                state = TrainState(*(self.arrays(step, *item, progress) for item in items))
            except DamagedError as error:
                damaged[step] = error.with_traceback(None)  # Its frames may hold arrays.
                continue
            for later, cause in damaged.items():
                log.warning("%s", cause)
                moved = "" if self._only_reads else f"moved it to {self._set_aside(later)}, and "
                log.warning("%sFELL BACK to step %d", moved, step)
            return step, state, progress
        if damaged:
            causes = "; ".join(map(str, damaged.values()))
            raise InputError(f"no checkpoint is whole, and none was touched: {causes}")
        return None

    def _set_aside(self, step: int) -> str:
        def move() -> str:
            names = (self.folder / f"damaged-{step}{'+' * n}" for n in itertools.count())
            target = next(name for name in names if not name.exists())
            (self.folder / str(step)).rename(target)
            return str(target)

        target = hosts.from_leader(move)
        self._manager.reload()
        return target

    def _restore(self, step: int, item: str, read: Callable[[epath.Path], Any]) -> Any:
        """Reads one item with a handler, since Orbax's manager would hang if a host failed."""
        folder = self.folder / str(step)

        def attempt() -> Any:
            try:
                return read(folder / item)
            except Exception as error:  # Orbax, TensorStore and json raise unrelated types.
                if is_out_of_memory(error):
                    raise
                raise DamagedError(f"cannot read {folder}: {cause_of(error)}") from None

        return hosts.together(attempt)

    def close(self) -> None:
        if self._writing:
            self._writing.join()
        if not self._failure:  # Closing the manager would raise the failure again.
            self._manager.close()


def newest_progress_in(folder: epath.Path) -> Progress:
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        return checkpoints.newest_progress()
