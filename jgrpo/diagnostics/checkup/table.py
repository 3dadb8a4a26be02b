"""The check's results, as a Markdown table that is saved again with each of them."""

from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from jgrpo.system import InputError
from jgrpo.system.durable import replace_file
from jgrpo.system.errors import os_errors_as
from jgrpo.system.terminal import printable


class Row(NamedTuple):
    name: str
    result: str
    is_sound: bool = True


class Table:
    def __init__(self, path: Path) -> None:
        if path.exists():
            raise InputError(f"{path} exists; choose another --output")
        self.path = path
        self.rows: list[Row] = []
        self.is_saved = True  # Among several hosts, only the first saves its table.
        with os_errors_as(InputError, f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, row: Row) -> None:
        text = printable(" ".join(row.result.split()))
        self.rows.append(row._replace(result=text if row.is_sound else f"FAILED: {text}"))
        if self.is_saved:
            print(f"{row.name}: {self.rows[-1].result}", flush=True)
            cells = [(name, result.replace("|", r"\|")) for name, result, _ in self.rows]
            with os_errors_as(InputError, f"cannot write {self.path}"):
                replace_file(
                    self.path, f"{tabulate(cells, ['check', 'result'], 'github')}\n".encode()
                )
