"""The order of the check's parts, and their deadlines. This process leaves the devices to them."""

import datetime
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from jgrpo.diagnostics.checkup.child import run_module
from jgrpo.diagnostics.checkup.resume import check_resume
from jgrpo.diagnostics.checkup.table import Row, Table

# Seconds from the start. A part that ends early leaves its time to the next.
DEADLINES = {"decode": 170.0, "update": 350.0, "resume": 470.0}


class Options(NamedTuple):
    """The command's flags. None leaves a size to the device."""

    tokens: int | None
    slots: int | None
    layers: int | None


def check_devices(options: Options, output: Path | None) -> bool:
    """Returns whether every part ran, and every kernel agreed with XLA's path."""
    started, hosts = time.monotonic(), 1
    default = Path(f"runs/check-{datetime.datetime.now():%Y%m%d-%H%M%S}.md")
    table = Table((output or default).expanduser())
    with tempfile.TemporaryDirectory() as scratch:
        for part in "decode", "update":
            hosts = max(
                hosts, _time(part, options, table, Path(scratch), started + DEADLINES[part])
            )
        if hosts > 1:
            table.add(Row("resume", "not tried, since several hosts need a folder that they share"))
        else:
            table.add(check_resume(Path(scratch), started + DEADLINES["resume"]))
    if table.is_saved:
        print(f"that took {time.monotonic() - started:.0f} s, and the table is in {table.path}")
    return all(row.is_sound for row in table.rows)


def _time(part: str, options: Options, table: Table, scratch: Path, deadline: float) -> int:
    """Adds the rows of a part of `timings` to the table, and returns the number of hosts."""
    (folder := scratch / part).mkdir()
    hosts = 1

    def collect() -> None:
        nonlocal hosts
        for path in sorted(folder.glob("[0-9]*.json")):
            message = json.loads(path.read_text())
            path.unlink()
            hosts, table.is_saved = message["hosts"], message["is_leader"]
            if (row := Row(*message["row"])) not in table.rows:  # Each part names the devices.
                table.add(row)

    arguments = "jgrpo.diagnostics.checkup.timings", part, str(folder), json.dumps(options)
    if (ending := run_module(arguments, deadline, collect)).status != 0:
        hint = "; try fewer --layers" * (ending.status is None)
        table.add(Row(part, ending.cause + hint, is_sound=False))
    return hosts
