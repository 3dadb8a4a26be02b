"""The folder through which weights reach the servers."""

import contextlib
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jgrpo.models.hf.export import save_tensors
from jgrpo.system import InputError, RunError, os_errors_as

_PREFIX = "jgrpo-"


class Weights(NamedTuple):
    folder: Path

    @property
    def label(self) -> str:
        """The name that a server reports for these weights. It is unique to this run and start."""
        return self.folder.name


class SyncFolder:
    """A folder that belongs to one run, with a subfolder for each version of the weights."""

    def __init__(self, parent: Path, name: str) -> None:
        self.folder = parent.expanduser().resolve() / f"{_PREFIX}{name}"
        self._run = f"{_PREFIX}{secrets.token_hex(4)}-"
        self.mark = self.folder / f"{self._run}mark"  # Tests whether a server sees the folder.

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Creates the folder, replacing any that a killed run left, and removes it on exit."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with os_errors_as(InputError, f"cannot write to vllm.sync_dir, {self.folder.parent}"):
            self.folder.mkdir(parents=True)
            self.mark.touch()
        try:
            yield
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)

    def weights(self, version: int) -> Weights:
        return Weights(self.folder / f"{self._run}{version}")

    def version_of(self, label: str) -> int | None:
        return int(label.removeprefix(self._run)) if label.startswith(self._run) else None

    def is_another_runs(self, label: str) -> bool:
        return label.startswith(_PREFIX) and self.version_of(label) is None

    def add(self, version: int, tensors: dict[str, Any], dtype: np.dtype) -> None:
        """Writes `tensors` as the next safetensors file of this version."""
        folder = self.weights(version).folder
        try:
            folder.mkdir(exist_ok=True)
            number = len(list(folder.iterdir()))
            save_tensors(tensors, folder / f"model-{number:05}.safetensors", dtype)
        except (OSError, safetensors.SafetensorError) as error:
            raise RunError(f"cannot write the weights for vLLM to {folder}: {error}") from error

    def keep_only(self, needed: Collection[Weights | None]) -> None:
        for folder in self.folder.glob("*/"):
            if Weights(folder) not in needed:
                shutil.rmtree(folder, ignore_errors=True)
