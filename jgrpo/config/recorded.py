"""A run's settings as its workdir and its checkpoints record them."""

import dataclasses
import json
import re
from collections.abc import Sized
from pathlib import Path
from typing import Any

from jgrpo.config.keys import flatten, replace_keys
from jgrpo.config.schema import KEYS, Config

# Old checkpoints lack these keys, and ran with these values, not the defaults.
_BEFORE_THE_KEY = {"data.templated": "wrap", "trainer.lanes": 1}

Settings = dict[str, Any]  # A `Config` as nested JSON, which is what `config.json` holds.


def settings_of(config: Config) -> Settings:
    """Returns the config as plain JSON, with functions and in-memory data described as text."""
    as_text = {
        "data.train": _described(config.data.train),
        "data.eval": _described(config.data.eval),
        "reward.function": " + ".join(map(str, config.reward.functions)),
        "tools.functions": " + ".join(map(str, config.tools.parsed)),
        "callbacks": " + ".join(map(str, config.callback_functions)),
        "loss.kind": str(config.loss.function),
        "loss.advantages": None if config.loss.advantages is None else str(config.loss.estimator),
        "optimizer.kind": str(config.optimizer.function),
    }
    settings = json.loads(json.dumps(dataclasses.asdict(replace_keys(config, as_text))))
    for section, name in ("checkpoint", "dir"), ("branch", "workdir"):
        if (folder := settings[section][name]) and not folder.startswith("gs://"):
            settings[section][name] = str(Path(folder).expanduser().resolve())
    return settings


def _described(source: Any) -> Any:
    """Returns a data source as text, with a placeholder for rows that were given in Python."""
    if isinstance(source, str | Path):
        return str(source)
    if isinstance(source, list | tuple) and source and not isinstance(source[0], dict):
        return [_described(part) for part in source]
    return f"<{len(source)} rows in Python>" if isinstance(source, Sized) else "<a stream>"


def is_placeholder(value: Any) -> bool:
    """Whether a recorded value stands for rows or functions that were given in Python."""
    return bool(re.search(r"<[^<>]+ in Python>|<a stream>", str(value)))


def settings_in(progress: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's settings by dotted key. Keys it lacks get the values it ran with."""
    defaults = {key.path: key.default for key in KEYS.values()}
    return json.loads(json.dumps(defaults)) | _BEFORE_THE_KEY | flatten(progress["config"])
