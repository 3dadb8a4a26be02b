"""GRESO (arXiv 2506.02177): skipping prompts whose latest groups had equal rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# For solved and for unsolved prompts: the wanted share of a step's groups with equal rewards.
_TARGETS = {"solved": 1 / 12, "unsolved": 1 / 6}
_CHANGE, _LEAST = 0.01, 0.05


class Skipper:
    """A prompt is sampled with probability `p ** z`, after `z` such groups in a row."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._streaks: dict[int, tuple[str, int]] = {}  # By row index.
        self._chances = dict.fromkeys(_TARGETS, 0.5)

    def skips(self, row: int, group_id: int) -> bool:
        kind, length = self._streaks.get(row, ("solved", 0))
        chance = max(self._chances[kind] ** length, _LEAST)
        return np.random.default_rng([self._seed, group_id]).random() >= chance

    def see_step(self, outcomes: Sequence[tuple[int, str]]) -> None:
        """Takes each group's row index and outcome, and moves `p` towards the targets."""
        kinds = {"solved": "solved", "zero": "unsolved", "other": "unsolved"}
        for row, outcome in outcomes:
            _, length = self._streaks.pop(row, ("", 0))
            if outcome in kinds:
                self._streaks[row] = kinds[outcome], length + 1
        for kind, target in _TARGETS.items():
            count = sum(kinds.get(outcome) == kind for _, outcome in outcomes)
            change = -_CHANGE if count > target * len(outcomes) else _CHANGE
            self._chances[kind] = min(max(self._chances[kind] + change, _LEAST), 1.0)

    def get_state(self) -> dict[str, Any]:
        streaks = [[row, *streak] for row, streak in self._streaks.items()]
        return {"skipping": {"streaks": streaks, "chances": dict(self._chances)}}

    def set_state(self, state: dict[str, Any]) -> None:
        if saved := state.get("skipping"):
            self._streaks = {row: (kind, length) for row, kind, length in saved["streaks"]}
            self._chances = dict(saved["chances"])
