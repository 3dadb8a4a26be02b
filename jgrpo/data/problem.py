"""`Row`, as a reader yields it, and `Problem`, the tokenised form that a run uses."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

Prompt = str | list[dict[str, Any]]
SYSTEM_ROLES = ("system", "developer")


class GymTask(NamedTuple):
    """Arguments of `reasoning_gym.create_dataset`."""

    name: str
    options: dict[str, Any]
    experiment: str = ""  # The experiment's URL, if a server generated the row and will score it.


class Row(NamedTuple):
    values: dict[str, Any]
    origin: str  # The row's place, such as a file and line, for error messages.
    task: GymTask | None = None


class Check(NamedTuple):
    """Arguments of `jgrpo.rewards.verify`."""

    verifier: str
    ground_truth: Any


class Example(NamedTuple):
    """A sequence for supervised training. Its first token is never trained on."""

    tokens: tuple[int, ...]
    is_trained: tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Problem:
    prompt: Prompt
    columns: dict[str, Any]  # The rest of the row.
    origin: str
    source: str = ""  # The name that its metrics go under.
    answer: Any = None
    checks: tuple[Check, ...] = ()  # Their scores add up. Empty if no verifier runs.
    tokens: tuple[int, ...] = ()  # The prompt as the model sees it.
    tools: tuple[str, ...] = ()  # The tools that the model may call.
    examples: tuple[Example, ...] = ()  # For supervised training: the replies, in their context.

    @property
    def question(self) -> str:
        """The prompt as one text, for a judge."""
        if isinstance(self.prompt, str):
            return self.prompt
        if len(self.prompt) == 1:
            return self.prompt[0]["content"]
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in self.prompt)


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def key_of(prompt: Prompt) -> int:
    """Returns a 64-bit hash of a question, ignoring spacing, roles and system messages."""
    if not isinstance(prompt, str):
        prompt = " ".join(m["content"] for m in prompt if m["role"] not in SYSTEM_ROLES)
    digest = hashlib.blake2b(" ".join(prompt.split()).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
