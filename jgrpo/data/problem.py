"""The rows that a run trains and is evaluated on."""

import dataclasses
import json
from typing import Any, NamedTuple


class GymTask(NamedTuple):
    """Arguments of `reasoning_gym.create_dataset`."""

    name: str
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    prompt: str | list[dict[str, str]]
    columns: dict[str, Any]  # The rest of the row, `answer` included.
    origin: str  # Where a message can tell the user to look.
    task: GymTask | None = None
    tokens: tuple[int, ...] = ()  # The prompt as the model sees it, once tokenised.

    @property
    def text(self) -> str:
        """What makes two problems the same one."""
        return self.prompt if isinstance(self.prompt, str) else json.dumps(self.prompt)
