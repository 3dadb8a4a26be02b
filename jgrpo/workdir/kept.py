"""Choosing and reading one of a run's checkpoints from outside, even while that run trains."""

import contextlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jgrpo.config.flags import parse_step
from jgrpo.config.sections.model import BranchConfig
from jgrpo.config.sections.outputs import BestConfig
from jgrpo.system import InputError, RunError, hosts
from jgrpo.workdir.checkpoint_dir import checkpoint_folder
from jgrpo.workdir.checkpoints import Checkpoints, DamagedError, Progress
from jgrpo.workdir.folder import recorded_checkpoint_dir
from jgrpo.workdir.lines import line_of
from jgrpo.workdir.ranking import Ranking

Step = int | Literal["best"] | None  # None is the newest.


class KeptStep(NamedTuple):
    checkpoints: Checkpoints
    step: int
    progress: Progress

    def arrays(self, item: str, shapes: Any) -> Any:
        try:
            return self.checkpoints.arrays(self.step, item, shapes, self.progress)
        except DamagedError:
            if (self.checkpoints.folder / str(self.step)).exists():
                raise
            message = f"the run has just replaced its checkpoint {self.step}; try again"
            raise RunError(message) from None


def kept_step(workdir: Path, step: Step) -> KeptStep:
    folder = checkpoint_folder(workdir, hosts.from_leader(lambda: recorded_checkpoint_dir(workdir)))
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        if not (steps := checkpoints.steps()):
            raise InputError(f"{workdir} has no checkpoint")
        chosen = _best(checkpoints, workdir) if step == "best" else step
        chosen = steps[-1] if chosen is None else chosen
        if chosen not in steps:
            raise InputError(f"{workdir} has no checkpoint of step {step!r}, only of {steps}")
        return KeptStep(checkpoints, chosen, checkpoints.progress(chosen))


def parent_of(config: BranchConfig) -> KeptStep:
    step = parse_step(config.step, "branch.step")
    try:
        return kept_step(Path(config.workdir).expanduser(), step)
    except InputError as error:
        raise InputError(f"cannot branch: {error}") from error


def _best(checkpoints: Checkpoints, workdir: Path) -> int:
    newest = checkpoints.newest_progress()
    ranking = Ranking(BestConfig(**newest.get("config", {}).get("best", {})))
    ranking.restore(newest, hosts.from_leader(lambda: line_of(workdir, newest.get("step", 0))))
    if not (best := ranking.best(checkpoints.steps())):
        raise InputError(f"{workdir} has no best checkpoint; a run ranks them by best.metric")
    return best[0]
