"""The checkpoint folder: its path, the lease on it, and the errors of using it."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from jgrpo.system import InputError, RunError, hosts
from jgrpo.system.errors import require_extra

_SHARING_DELAY = 65  # Seconds. By default, NFS caches a file's absence for up to 60.


def checkpoint_folder(workdir: Path, setting: str) -> epath.Path:
    """Resolves `setting`, the value of `checkpoint.dir`. Empty means `WORKDIR/checkpoints`."""
    if not setting.startswith("gs://"):
        return epath.Path(
            (Path(setting).expanduser() if setting else workdir / "checkpoints").resolve()
        )
    require_extra("gcs", "gcsfs", setting)
    return epath.Path(setting)


def check_shared(folder: epath.Path) -> None:
    """Raises unless all hosts see the same folder, since any may have to read another's shards."""
    mark = folder / f".shared-{hosts.from_leader(lambda: secrets.token_hex(8))}"

    def write() -> None:
        with explaining_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            mark.write_text("")

    def look() -> None:
        for _ in range(_SHARING_DELAY):  # A network file system may show a new file late.
            if mark.exists():
                return
            time.sleep(1)
        raise InputError(
            f"{folder} is not the folder that process 0 writes to; set checkpoint.dir to one that "
            "all hosts share, or to gs://BUCKET/PATH"
        )

    hosts.from_leader(write)
    try:
        hosts.together(look)
    finally:
        if hosts.is_leader():
            mark.unlink()


class Lease:
    """A file in `checkpoint.dir` that names the workdir whose run saves there.

    File locks do not work across machines, so a run also checks the lease before each save.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path = folder, folder / ".owner"
        self._written = ""

    def holder(self) -> str:
        """Returns the workdir that holds the lease, or an empty string if none does."""
        return self._read().partition(" ")[2]

    def take(self, workdir: Path) -> None:
        """Takes the lease. A random token tells apart machines with the same workdir path."""
        self._written = f"{secrets.token_hex(8)} {workdir.resolve()}"
        with explaining_errors(self._folder):
            self._path.write_text(self._written)

    def check(self) -> None:
        """Raises if this run took the lease and another run has taken it since."""
        if self._written and self._read() not in (self._written, ""):
            raise RunError(
                f"the run in {self.holder()} has started to use {self._folder}, so this one stops "
                "without saving; give each run a checkpoint.dir of its own"
            )

    def _read(self) -> str:
        try:
            return self._path.read_text()
        except Exception:  # If the folder itself is at fault, using its checkpoints will say so.
            return ""


@contextlib.contextmanager
def explaining_errors(folder: epath.Path, *, exits: bool = False) -> Iterator[None]:
    """Turns any error into an `InputError` about `folder`, or with `exits` ends the process."""
    try:
        yield
    except Exception as error:  # From the disk or from a cloud storage client.
        message = f"cannot keep checkpoints in {folder}: {cause_of(error)}"
        if exits:
            hosts.abandon(message)
        raise InputError(message) from error


def cause_of(error: BaseException) -> str:
    """Describes the root cause, without Orbax's array specs and TensorStore's source locations."""
    while error.__cause__:
        error = error.__cause__
    return re.split(r" \[\w[\w ]*='", f"{type(error).__name__}: {error}")[0][:600]
