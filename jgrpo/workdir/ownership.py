"""Which run owns a workdir or a checkpoint folder, so that no run overwrites another's files."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from etils import epath

from jgrpo.config.recorded import Settings
from jgrpo.config.sections.outputs import CheckpointConfig
from jgrpo.system import InputError, hosts, log
from jgrpo.system.durable import write_record
from jgrpo.workdir.checkpoint_dir import Lease, check_shared, checkpoint_folder
from jgrpo.workdir.checkpoints import Checkpoints, Progress, newest_progress_in
from jgrpo.workdir.folder import (
    has_lost_config,
    is_workdir,
    lock,
    read_history,
    recorded_checkpoint_dir,
)
from jgrpo.workdir.lines import read_metrics
from jgrpo.workdir.records import saved_steps
from jgrpo.workdir.resume import training_changes


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Creates and locks the workdir. Refuses a folder whose files the run would overwrite."""
    if other := enclosing_run(workdir.resolve()):
        raise InputError(f"{workdir} is among the files of {other}; choose another --workdir")
    if (workdir / "config.json").exists() or has_lost_config(workdir):
        if not is_workdir(workdir):
            raise InputError(f"{workdir / 'config.json'} is not a run's; choose another --workdir")
    elif used := [n for n in ("metrics.jsonl", "traces", "export") if (workdir / n).exists()]:
        raise InputError(f"{workdir / used[0]} is not a run's; choose another --workdir")
    with lock(workdir):
        yield


def open_checkpoints(
    config: CheckpointConfig, settings: Settings, workdir: Path, resources: contextlib.ExitStack
) -> tuple[Checkpoints, Checkpoints, bool]:
    """Returns the checkpoints to write, those to resume from, and whether the run is a branch.

    A branch is a run whose `checkpoint.dir` belongs to another run. It only reads that folder, and
    saves in its workdir. The first two results differ only until a branch has saved there.
    """
    folder = hosts.together(lambda: checkpoint_folder(workdir, config.dir))
    with contextlib.closing(Checkpoints(folder)) as named:
        newest = named.newest_progress()
    if hosts.from_leader(lambda: has_lost_config(workdir)):
        _restore_config(workdir, settings, newest)
    if is_branch := hosts.from_leader(lambda: _must_branch(workdir, settings, folder, newest)):
        folder = checkpoint_folder(workdir, "")
        log.warning(
            "checkpoint.dir is another run's, so it is only read: this run is a branch of that "
            "one, and keeps its checkpoints in %s",
            folder,
        )
    elif config.dir and not config.dir.startswith("gs://"):
        local = Path(folder)
        if local == workdir.resolve() or local.is_relative_to(workdir.resolve() / "export"):
            raise InputError(f"checkpoint.dir must be a folder of its own, unlike {local}")
        hosts.hold(resources, lambda: lock(local))
    if jax.process_count() > 1:
        check_shared(folder)
    writable = Checkpoints(folder, config.keep)
    resources.callback(writable.close)
    origin = named if is_branch and not writable.steps() else writable
    steps, now = origin.steps(), "" if is_branch else settings["checkpoint"]["dir"]
    hosts.from_leader(lambda: check_checkpoints(workdir, now, steps))
    return writable, origin, is_branch


def _restore_config(workdir: Path, settings: Settings, named: Progress) -> None:
    """Rewrites a lost config.json. `named` is the newest progress record in `checkpoint.dir`."""
    inside = newest_progress_in(checkpoint_folder(workdir, ""))

    def restore() -> None:
        path, is_ours = workdir / "config.json", named.get("workdir") == str(workdir.resolve())
        if saved := (named if is_ours else inside):
            log.warning("%s was damaged or gone, and is restored from step %d", path, saved["step"])
        elif named or saved_steps(workdir):
            raise InputError(
                f"{path} is damaged or gone, and no checkpoint of this run can restore it; set "
                "checkpoint.dir as the run had it, or choose a new --workdir"
            )
        write_record(path, saved["config"] if saved else settings)

    hosts.from_leader(restore)


def _must_branch(workdir: Path, settings: Settings, folder: epath.Path, newest: Progress) -> bool:
    """Whether the run may only read `folder`, and must save to `WORKDIR/checkpoints` instead.

    Args:
      folder: What `checkpoint.dir` resolves to.
      newest: The progress of its newest readable checkpoint; empty if there is none.

    Raises:
      InputError: If the run can neither use the folder nor branch from it.
    """
    workdir, default = workdir.resolve(), checkpoint_folder(workdir, "")
    if (read_history(workdir).get("branched_from") or {}).get("dir") == str(folder):
        return True
    owner = _owner(workdir, folder, newest)
    is_mixed = newest and is_workdir(workdir) and not _is_same_run(workdir, folder, newest)
    if is_mixed or (owner and (not newest or any(default.glob("[0-9]*")))):
        whose = f"the run in {owner}" if owner else "another run"
        raise InputError(
            f"{folder} belongs to {whose}, and not to the one in {workdir}; give each run a "
            "checkpoint.dir of its own, or leave it unset"
        )
    if owner:
        return True
    is_adopted = folder != default and not is_workdir(workdir)
    causes = training_changes(newest, settings).values() if newest and is_adopted else ()
    if causes and not settings["checkpoint"]["take_over"]:
        raise InputError(
            f"{folder} holds the checkpoints of a run with other settings: {'; '.join(causes)}. "
            "If it is this run, set checkpoint.take_over, and new checkpoints will replace them; "
            "if not, choose another checkpoint.dir"
        )
    return False


def _owner(workdir: Path, folder: epath.Path, newest: Progress) -> Path | None:
    """Returns another workdir on this machine that contains `folder` or saves to it, if any."""
    with contextlib.suppress(InputError):  # A config.json that cannot be read is not a run's.
        if not str(folder).startswith("gs://"):
            local = Path(folder)
            if around := local if is_workdir(local) else enclosing_run(local):
                return around if around != workdir else None
        writer = Path(Lease(folder).holder() or newest.get("workdir", workdir)).resolve()
        if writer != workdir and is_workdir(writer):
            return writer if _recorded_folder(writer) == folder else None
    return None


def _recorded_folder(workdir: Path) -> epath.Path:
    return checkpoint_folder(workdir, recorded_checkpoint_dir(workdir))


def _is_same_run(workdir: Path, folder: epath.Path, progress: Progress) -> bool:
    has_moved = _recorded_folder(workdir) != folder
    if has_moved and (seconds := progress.get("metrics", {}).get("time/step")):
        # Compare the step's wall time, since copies of a workdir share the same run id.
        times = {line["step"]: line.get("time/step") for line in read_metrics(workdir)}
        if max(times, default=0) + 1 != progress["step"]:  # A kill can lose that step's line.
            return times.get(progress["step"]) == seconds
    if "history" in progress and (run := read_history(workdir).get("run")):
        return run == progress["history"]["run"]
    return not has_moved or progress.get("workdir", str(workdir)) == str(workdir)


def enclosing_run(folder: Path) -> Path | None:
    """Returns the workdir whose checkpoints or export include `folder`, if any."""
    for part in (folder, *folder.parents):
        if part.name.isdecimal() and (holder := Lease(epath.Path(part.parent)).holder()):
            return Path(holder)
        with contextlib.suppress(InputError):  # A config.json that cannot be read is not a run's.
            if part.name in ("checkpoints", "export") and is_workdir(part.parent):
                return part.parent
    return None


def check_checkpoints(workdir: Path, now: str, steps: Sequence[int]) -> None:
    """Raises if checkpoints are missing, since the run would overwrite its records and export."""
    if not (workdir / "config.json").exists():
        return
    before, saved = recorded_checkpoint_dir(workdir), saved_steps(workdir)
    completed = read_history(workdir).get("saved_step", 0)  # Metrics omit a save at a stop.
    if before != now and max(steps, default=0) < (last := max([*saved, completed])):
        raise InputError(
            f"checkpoint.dir was {before!r} and is now {now!r}, which lacks this run's checkpoint "
            f"of step {last}. Copy it there, or choose a new --workdir"
        )
    if not steps and (completed or len(saved) > 1 or (workdir / "export").exists()):
        raise InputError(
            f"the checkpoints of the run in {workdir} are gone, and starting again would overwrite "
            "its records and its export. Choose a new --workdir"
        )
