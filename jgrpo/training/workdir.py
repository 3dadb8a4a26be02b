"""A run's claim on its workdir, and the settings that a resume must keep."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jgrpo.config.keys import flatten
from jgrpo.config.schema import Config
from jgrpo.errors import InputError
from jgrpo.training.plan import Plan
from jgrpo.userfiles import read_json

log = logging.getLogger(__name__)

# With another value of one of these, the saved weights or place in the data mean something else.
_FIXED_KEYS = ("seed", "model.name")


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Creates the workdir and keeps other runs out. A folder with other contents is refused."""
    if (workdir / "config.json").exists():
        if "rollout" not in read_json(workdir / "config.json"):
            raise InputError(f"{workdir / 'config.json'} is not a run's; choose another --workdir")
    elif used := [n for n in ("metrics.jsonl", "traces", "export") if (workdir / n).exists()]:
        raise InputError(f"{workdir / used[0]} is not a run's; choose another --workdir")
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(workdir / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"another run is using {workdir}") from error
    except OSError as error:
        raise InputError(f"cannot use {workdir} as the workdir: {error.strerror}") from error
    with lock:
        yield


def _settings(config: Config) -> dict[str, Any]:
    sources = {"train": _described(config.data.train), "eval": _described(config.data.eval)}
    config = dataclasses.replace(config, data=dataclasses.replace(config.data, **sources))
    return json.loads(json.dumps(dataclasses.asdict(config)))


def _described(source: Any) -> Any:
    """Rows that were given in Python stay out of the record."""
    if isinstance(source, str | Path):
        return str(source)
    if isinstance(source, list | tuple) and source and not isinstance(source[0], dict):
        return [_described(part) for part in source]
    return f"<{len(source)} rows in Python>"


def write_config(workdir: Path, config: Config) -> None:
    scratch = workdir / ".config.json"
    scratch.write_text(json.dumps(_settings(config), indent=2) + "\n")
    scratch.replace(workdir / "config.json")


def identity(config: Config, plan: Plan) -> dict[str, Any]:
    """What a checkpoint records about its run."""
    is_local = Path(config.model.name).expanduser().is_dir()
    return {
        "config": _settings(config),
        "prompts_sha256": plan.train.sha256,
        "model": str(plan.folder.resolve()) if is_local else config.model.name,
        "chat_template": plan.chat_template,
    }


def check_resume(saved: dict[str, Any], current: dict[str, Any], workdir: Path) -> None:
    """Refuses to continue a different run, and reports the settings that may change and did."""
    before, after = flatten(saved["config"]), flatten(current["config"])
    changes = {
        path: f"{path} was {before[path]!r} and is now {value!r}"
        for path, value in after.items()
        if before.get(path, value) != value
    }
    refused = [changes[path] for path in _FIXED_KEYS if path in changes]
    if saved["prompts_sha256"] != current["prompts_sha256"]:
        causes = [change for path, change in changes.items() if path.startswith("data.")]
        refused += ["the training prompts differ", *causes]
    if refused:
        raise InputError(
            f"{workdir} holds a different run: {'; '.join(refused)}. Choose a new --workdir"
        )
    for change in changes.values():
        log.info("changed since the checkpoint: %s", change)
