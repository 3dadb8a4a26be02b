"""Writing a file atomically, so that neither a kill nor a power cut leaves it partly written."""

import json
import os
from pathlib import Path
from typing import Any

from jgrpo.system.errors import RunError, os_errors_as


def replace_file(path: Path, content: bytes) -> None:
    scratch = path.with_name(f".{path.name}")
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could leave the renamed file empty.
    scratch.replace(path)


def write_record(path: Path, content: dict[str, Any]) -> None:
    with os_errors_as(RunError, f"cannot write to {path.parent}"):
        replace_file(path, f"{json.dumps(content, indent=2)}\n".encode())
