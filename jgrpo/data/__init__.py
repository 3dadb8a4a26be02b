"""From files, datasets and tasks to prompts, and from responses to packs."""

from jgrpo.data.iterator import PromptIterator
from jgrpo.data.loading import load_problems

__all__ = ["PromptIterator", "load_problems"]
