"""The names under which Hugging Face's files hold the decoder's parameters."""

from collections.abc import Container
from typing import NamedTuple


class Naming(NamedTuple):
    body: str  # The prefix of every tensor but the output head.
    head: str

    def of(self, path: tuple[str, ...]) -> str:
        parts = (self.head, *path[1:]) if path[0] == "lm_head" else (self.body, *path)
        return ".".join(parts)

    def path_of(self, name: str) -> tuple[str, ...]:
        """The inverse of `of`. A name without the prefix is taken as a path already."""
        return tuple(name.replace(self.head, "lm_head").removeprefix(f"{self.body}.").split("."))

    def is_text(self, name: str) -> bool:
        """Whether the tensor belongs to the text model, and not to a vision tower."""
        return self == TEXT_ONLY or name.startswith((f"{self.body}.", f"{self.head}."))


TEXT_ONLY = Naming("model", "lm_head")
# Beside a vision tower, published files have the first naming. The second is that of transformers'
# modules, which PEFT uses and some saved files have too.
_PUBLISHED = Naming("language_model.model", "language_model.lm_head")
_MODULES = Naming("model.language_model", "lm_head")


def file_naming(has_vision_tower: bool, names: Container[str] = ()) -> Naming:
    """The naming of a checkpoint with these tensors. Without any, it is the published one."""
    if not has_vision_tower:
        return TEXT_ONLY
    return _MODULES if _MODULES.of(("embed_tokens", "weight")) in names else _PUBLISHED


def module_naming(has_vision_tower: bool) -> Naming:
    return _MODULES if has_vision_tower else TEXT_ONLY
