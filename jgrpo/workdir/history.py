"""`config.json` and `history.json`: which settings trained the weights that a workdir holds."""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict

from jgrpo.config.recorded import settings_in
from jgrpo.ops.checksums import json_checksum
from jgrpo.system import InputError, hosts, log
from jgrpo.system.durable import write_record
from jgrpo.workdir.checkpoints import Progress
from jgrpo.workdir.folder import read_history
from jgrpo.workdir.lines import read_metrics

# Written at once, since other commands read them to find the checkpoints and avoid the servers.
_LOCATION_KEYS = "checkpoint.dir", "vllm.urls"
_DATA_HASHES = "prompts_sha256", "answers_sha256", "held_out_sha256", "held_out_answers_sha256"


def _recorded(progress: Progress) -> dict[str, Any]:
    """Returns the settings and the hashes of answers and user code: a resume may change both."""
    names = "answers_sha256", "reward_sha256", "code_sha256"
    hashes = {name: progress.get(name) for name in names}
    return settings_in(progress) | hashes


@dataclasses.dataclass(frozen=True)
class History:
    """The settings that trained each range of steps. Checkpoints carry it to other machines."""

    run: str  # A random id, by which a workdir recognises its checkpoints.
    # Each span is {"from_step": N, "settings": {...}}. The first has all keys, later ones changes.
    spans: list[dict[str, Any]]
    branched_from: dict[str, Any] | None = None  # Another run's checkpoint, and what was taken.

    @classmethod
    def of(cls, step: int, progress: Progress) -> "History":
        """Returns the history in `progress`, or starts one for a new run or an old checkpoint.

        A new history starts at `step`, because the settings of earlier steps are unknown.
        """
        if "history" in progress:
            return cls(**progress["history"])
        span = {"from_step": step, "settings": _recorded(progress)}
        return cls(_new_id(), [span])

    def branched(
        self, folder: str, step: int, parent: Progress, *, optimizer: bool = True, data: bool = True
    ) -> "History":
        """Starts a branch's history. `parent` is the progress record of `step` in `folder`."""
        origin = {"dir": folder, "step": step, "optimizer": optimizer, "data": data}
        origin |= {"workdir": parent.get("workdir"), "run": parent.get("history", {}).get("run")}
        return History(_new_id(), self.spans, origin)

    def continued(self, step: int, saved: Progress, identity: Progress) -> "History":
        """Adds a span from `step + 1` if `identity` has other settings than checkpoint `saved`."""
        before = _recorded(saved)
        changes = {k: v for k, v in _recorded(identity).items() if before[k] != v}
        span = {"from_step": step + 1, "settings": changes}
        return dataclasses.replace(self, spans=[*self.spans, span]) if changes else self


def _new_id() -> str:
    return hosts.from_leader(lambda: secrets.token_hex(8))


def inherited_steps(workdir: Path) -> int:
    """How many of a branch's steps its parent trained, so that it has no records of them."""
    origin = read_history(workdir).get("branched_from") or {}
    return origin["step"] if origin.get("data") else 0


class SettingsLog:
    """Keeps `config.json` equal to the newest checkpoint's settings, and writes `history.json`.

    A command that changes settings and then saves no step leaves the old ones in `config.json`.
    """

    def __init__(
        self, workdir: Path, history: History, step: int, saved: Progress, identity: Progress
    ) -> None:
        """`saved` is the progress record of checkpoint `step`, or `identity` for a new run."""
        self._workdir, self.history, self._start = workdir, history, step
        self._current, self._written = settings_in(identity), settings_in(saved)
        self._write_config(*_LOCATION_KEYS)
        exported = hosts.from_leader(lambda: read_history(workdir).get("export_step"))
        # After falling back to an older checkpoint, a later export no longer belongs to this run.
        self._facts: dict[str, Any] = {
            "data_sha256": json_checksum([identity.get(name) for name in _DATA_HASHES]),
            "export_step": exported if exported in range(step + 1) else None,
        }
        self.note_save(step)

    def is_behind(self, step: int) -> bool:
        """Whether the checkpoint of `step` has other settings than `config.json`."""
        return step > self._start and self._written != self._current

    def catch_up(self) -> None:
        self._write_config("")

    def note_save(self, step: int) -> None:
        """Records that checkpoint `step` is complete, so a resume that finds none is refused."""
        self._write_history(saved_step=step)

    def note_export(self, step: int, last: int) -> None:
        self._write_config("export.", "best.export")
        self._write_history(saved_step=last, export_step=step)

    def _write_history(self, **steps: int) -> None:
        self._facts |= steps
        self._write("history.json", dataclasses.asdict(self.history) | self._facts)

    def _write_config(self, *prefixes: str) -> None:
        self._written |= {k: v for k, v in self._current.items() if k.startswith(prefixes)}
        self._write("config.json", unflatten_dict(self._written, sep="."))

    def _write(self, name: str, content: dict[str, Any]) -> None:
        hosts.from_leader(lambda: write_record(self._workdir / name, content))


def check_for_updates(workdir: Path, history: History, is_untrained: bool) -> None:
    """Raises or warns if no update was applied in the run, or since its settings last changed.

    Making a run longer counts as a change. If all groups had equal rewards, this only warns. If
    there was no reward or no finite gradient, the run has failed.
    """
    if not (is_untrained or history.spans[1:] or history.branched_from):
        return
    first = 1 if is_untrained else history.spans[-1]["from_step"]
    lines = [line for line in read_metrics(workdir) if line["step"] >= first]
    if not lines or any(line.get("updates/applied") for line in lines):
        return
    if any(line.get("updates/skipped") for line in lines):
        cause = "no update had a finite gradient"
    elif all(line.get("reward/mean") is None for line in lines):
        cause = "no step had a response with a reward, or an example, to train on"
    else:
        model = "the untrained model" if is_untrained else f"the model of step {first - 1}"
        log.warning("no step from %d on had anything to train on: the export is %s", first, model)
        return
    raise InputError(
        f"nothing was trained from step {first} on, or exported: {cause}. Mend the cause, which "
        "any warnings above name, and raise num_steps or choose a new --workdir"
    )
