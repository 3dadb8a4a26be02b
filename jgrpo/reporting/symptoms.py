"""Detecting signs in the metrics that a run is going wrong, and explaining them to the user."""

import collections
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from jgrpo.system import log
from jgrpo.workdir.lines import Line, Watcher, number

WINDOW = 5  # Training steps. A single step is too noisy to judge by.
METRICS = (
    "reward/equal_groups",
    "reward/solved",
    "response/truncated",
    "entropy",
    "mismatch/mean_abs",
    "teacher/kl",
)


class Symptoms:
    """Detects symptoms in the means of the metrics over the last `WINDOW` steps."""

    def __init__(self) -> None:
        self._recent: collections.deque[Line] = collections.deque(maxlen=WINDOW)
        self._first_entropy = math.nan

    def _mean(self, name: str) -> float:
        values = [x for line in self._recent if not math.isnan(x := number(line, name))]
        return statistics.fmean(values) if values else math.nan

    def after(self, line: Line) -> dict[str, str]:
        """Adds a step's metrics, and returns the message of each current symptom, by its name."""
        if not line["step"]:
            return {}
        self._recent.append(line)
        if len(self._recent) < WINDOW:
            return {}
        equal, solved, truncated, entropy, mismatch, teacher_kl = map(self._mean, METRICS)
        if math.isnan(self._first_entropy):
            self._first_entropy = entropy
        found = {}
        if equal >= 0.9 and math.isnan(teacher_kl):
            remedy = (
                "Most responses are right, so it needs harder problems."
                if solved > 0.5
                else "Check the reward on a few responses, or try easier problems, a larger "
                "rollout.group_size or stream.active_sampling."
            )
            found["no reward variance"] = (
                f"in {equal:.0%} of the groups all responses have the same reward, and the model "
                f"learns nothing from those. {remedy}"
            )
        if truncated > 0.5:
            found["most responses are truncated"] = (
                f"{truncated:.0%} reach their limit before they end, so they are scored "
                "unfinished. Raise rollout.max_new_tokens, or ask for shorter answers."
            )
        if entropy < self._first_entropy / 10:
            found["entropy collapse"] = (
                f"it has fallen from {self._first_entropy:.2g} to {entropy:.2g}, so the model "
                "hardly tries other responses. Unless the task is solved, lower "
                "optimizer.learning_rate or raise loss.kl_coef."
            )
        if mismatch > 0.1:
            found["sampler mismatch"] = (
                f"the sampler's logprobs differ from the trainer's by {mismatch:.2g} a token, so "
                "the responses are not from the policy that is trained. Check that both have the "
                "same dtype, or lower stream.async_steps or vllm.sync_every."
            )
        return found


class Finding(NamedTuple):
    name: str
    text: str  # The message when the symptom first appeared.
    first: int  # The first and the last step with the symptom.
    last: int


def findings(lines: Iterable[Line]) -> list[Finding]:
    """Returns one finding for each symptom that a run has had."""
    symptoms = Symptoms()
    found: dict[str, Finding] = {}
    for line in lines:
        for name, text in symptoms.after(line).items():
            earliest = found.get(name) or Finding(name, text, line["step"], line["step"])
            found[name] = earliest._replace(last=line["step"])
    return list(found.values())


def warner(earlier: Iterable[Line]) -> Watcher:
    """Returns a watcher that logs each symptom once. `earlier` has the lines before a resume."""
    symptoms, said = Symptoms(), set()
    for line in earlier:
        symptoms.after(line)

    def warn(line: Line) -> None:
        for name, text in symptoms.after(line).items():
            if name not in said:
                said.add(name)
                log.warning("%s in the last %d steps: %s", name, WINDOW, text)

    return warn
