"""Text to token ids and back."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import transformers

from jgrpo.errors import InputError
from jgrpo.userfiles import read_json


class Tokenizer:
    """A model's tokenizer and chat template, and every id that ends a response."""

    def __init__(self, folder: Path) -> None:
        if not any(
            (folder / f).exists() for f in ("tokenizer.json", "vocab.json", "tokenizer.model")
        ):
            raise InputError(f"{folder} has no tokenizer.json")
        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from error
        declared = [self._inner.eos_token_id]
        for path in (folder / "config.json", folder / "generation_config.json"):
            ids = read_json(path).get("eos_token_id") if path.exists() else None
            declared += ids if isinstance(ids, list) else [ids]
        self.eos_ids: tuple[int, ...] = tuple(sorted({i for i in declared if i is not None}))

    def encode_prompt(self, prompt: str | list[dict[str, str]], system_prompt: str) -> list[int]:
        """The ids that the model continues. Text is a user's turn, if there is a chat template."""
        if not self._inner.chat_template:
            if not isinstance(prompt, str):
                raise InputError("the prompt is a chat, but the model has no chat template")
            text = f"{system_prompt}\n\n{prompt}" if system_prompt else prompt
            return self._inner.encode(text, verbose=False)

        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system_prompt}, *messages]
        try:
            text = self._inner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template refuses the prompt: {error}") from error
        # The template has written the special tokens; adding them again would double the BOS.
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=not special_tokens)

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
