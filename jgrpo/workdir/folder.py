"""Recognising a run's workdir, reading its records of settings, and locking it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import filelock

from jgrpo.system import InputError
from jgrpo.system.userfiles import read_json


def is_workdir(folder: Path) -> bool:
    """Whether `folder` is a run's workdir. A model's folder has a config.json too."""
    if has_lost_config(folder):
        return True
    return os.path.isfile(path := folder / "config.json") and "rollout" in read_json(path)


def check_workdir(folder: Path) -> None:
    if not is_workdir(folder):
        raise InputError(f"{folder} is not the workdir of a run")


def has_lost_config(folder: Path) -> bool:
    """Whether `folder` holds a run whose config.json is missing or damaged, as by a power cut."""
    path, has_metrics = folder / "config.json", os.path.isfile(folder / "metrics.jsonl")
    if not (os.path.isfile(path) or has_metrics):
        return False
    with contextlib.suppress(InputError):
        read_json(path)
        return False
    marks = any(folder.glob("checkpoints/*/progress")), has_metrics and (folder / ".lock").exists()
    return any(marks)


def recorded_settings(workdir: Path) -> dict[str, Any]:
    """Reads config.json: the newest checkpoint's settings, or the last command's if none exists."""
    if has_lost_config(workdir):
        raise InputError(
            f"{workdir / 'config.json'} is damaged or gone. Run the training command again, which "
            "restores it from the checkpoint"
        )
    check_workdir(workdir)
    return read_json(workdir / "config.json")


def recorded_checkpoint_dir(workdir: Path) -> str:
    """Returns the `checkpoint.dir` that the last training command in `workdir` used."""
    if has_lost_config(workdir) and any(workdir.glob("checkpoints/*/progress")):
        return ""
    settings = recorded_settings(workdir) if is_workdir(workdir) else {}
    return settings.get("checkpoint", {}).get("dir", "")


def read_history(workdir: Path) -> dict[str, Any]:
    """Reads history.json, or returns {} if it is missing or damaged. A resume rewrites it."""
    with contextlib.suppress(InputError):
        return read_json(workdir / "history.json")
    return {}


def lock(folder: Path) -> contextlib.AbstractContextManager:
    """Creates the folder, and locks it until the context or the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"another run is using {folder}") from error
    except OSError as error:
        raise InputError(f"cannot use the folder {folder}: {error.strerror}") from error
