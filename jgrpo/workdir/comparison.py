"""`comparison.json`: the variants and seeds in a comparison's folder, and the state of each run."""

import dataclasses
from pathlib import Path
from typing import Any

from jgrpo.system import InputError
from jgrpo.system.durable import write_record
from jgrpo.system.userfiles import read_json

_FILE = "comparison.json"


def is_comparison(folder: Path) -> bool:
    return (folder / _FILE).is_file()


def run_name(variant: str, seed: int) -> str:
    return f"{variant}-seed{seed}"


@dataclasses.dataclass
class Ledger:
    folder: Path
    # The last command's. `runs` also keeps the runs of earlier commands, by their folder's name.
    variants: list[str] = dataclasses.field(default_factory=list)
    seeds: list[int] = dataclasses.field(default_factory=list)
    metric: str = ""
    runs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        content = read_json(folder / _FILE) if is_comparison(folder) else {}
        try:
            return cls(folder, **content)
        except TypeError:
            raise InputError(f"{folder / _FILE} is not as a comparison writes it") from None

    def write(self) -> None:
        write_record(self.folder / _FILE, {k: v for k, v in vars(self).items() if k != "folder"})

    def note(self, name: str, description: dict[str, Any], *, is_finished: bool) -> None:
        self.runs[name] = description | {"is_finished": is_finished}
        self.write()

    def finished(self, variant: str) -> dict[int, Path]:
        """The workdirs of a variant's finished runs, by seed."""
        folders = {seed: self.folder / run_name(variant, seed) for seed in self.seeds}
        return {
            seed: folder
            for seed, folder in folders.items()
            if self.runs.get(folder.name, {}).get("is_finished") and folder.exists()
        }
