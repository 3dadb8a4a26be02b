"""The names under which Hugging Face's files hold the decoder's parameters."""

from collections.abc import Container
from typing import NamedTuple


class Naming(NamedTuple):
    body: str  # The prefix of every tensor but the output head.
    head: str
    has_others: bool = True  # Whether there may be tensors outside the text model.

    def of(self, path: tuple[str, ...]) -> str:
        parts = (self.head, *path[1:]) if path[0] == "lm_head" else (self.body, *path)
        return ".".join(parts)

    def path_of(self, name: str) -> tuple[str, ...]:
        """The inverse of `of`. A name without the prefix is taken as a path already."""
        return tuple(name.replace(self.head, "lm_head").removeprefix(f"{self.body}.").split("."))

    def is_text(self, name: str) -> bool:
        """Whether the tensor belongs to the text model, and not to a vision tower."""
        return not self.has_others or name.startswith((f"{self.body}.", f"{self.head}."))


TEXT_ONLY = Naming("model", "lm_head", has_others=False)
# Beside a vision tower, vLLM and the files of Gemma and Mistral have the first naming. The second
# is that of transformers' modules, which PEFT and Qwen's files have.
_NESTED = Naming("language_model.model", "language_model.lm_head")
_MODULES = Naming("model.language_model", "lm_head")


def file_naming(has_vision_tower: bool, names: Container[str] = ()) -> Naming:
    """The naming of a checkpoint with these tensors. Without any, it is the one that vLLM has."""
    if _MODULES.of(("embed_tokens", "weight")) in names:
        # transformers keeps this naming when it saves Qwen3.5's text model without its tower.
        return _MODULES._replace(has_others=has_vision_tower)
    return _NESTED if has_vision_tower else TEXT_ONLY


def module_naming(has_vision_tower: bool) -> Naming:
    return _MODULES if has_vision_tower else TEXT_ONLY
