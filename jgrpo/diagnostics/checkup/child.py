"""Running a part of the check in a process of its own, which frees the devices when it ends."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jgrpo.system.processes import guard

_JAX_FOOTER = "--------------------\nFor simplicity, JAX"  # It follows an exception's message.


class Ending(NamedTuple):
    status: int | None  # None if the process was stopped at its deadline.
    output: str

    @property
    def cause(self) -> str:
        if self.status is None:
            return "it did not finish in its share of the 8 minutes"
        _, is_explained, message = self.output.rpartition("\nerror: ")
        traceback = self.output.partition(_JAX_FOOTER)[0]
        last = message if is_explained else traceback.strip().rpartition("\n")[2]
        return f"it ended with status {self.status}: {last:.500}"


def run_module(
    arguments: Sequence[str], deadline: float, poll: Callable[[], None] = lambda: None
) -> Ending:
    """Runs `python -m` until `time.monotonic` reaches `deadline`. Calls `poll` as it waits."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, "-m", *arguments]
        child = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        with child, guard(child.pid):
            while (status := child.poll()) is None and time.monotonic() < deadline:
                poll()
                time.sleep(0.1)
        poll()
        output.seek(0)
        return Ending(status, f"\n{output.read()}")
