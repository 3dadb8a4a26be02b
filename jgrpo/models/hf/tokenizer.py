"""Text to token ids and back."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from jgrpo.models.hf.turns import Turns
from jgrpo.system import InputError
from jgrpo.system.userfiles import read_json

# A checkpoint with a vision tower may have its chat template only here.
PROCESSOR_TEMPLATE = "chat_template.json"
_PROBE = "a b , c . d A 1 + 2 = 3 ? e"


def config_fields(path: Path) -> dict[str, Any]:
    """A config's fields, if the file exists. As in transformers, its text model's fill any gaps."""
    fields = read_json(path) if path.exists() else {}
    text = fields.get("text_config")
    given = {name: value for name, value in fields.items() if value is not None}
    return text | given if isinstance(text, dict) else fields


class Tokenizer:
    """A model's tokenizer and chat template, and every token id that ends a response."""

    def __init__(
        self, folder: Path, *, trust_remote_code: bool = False, keeps_special_tokens: bool = False
    ) -> None:
        """Loads the tokenizer. With `keeps_special_tokens`, response text keeps special tokens."""
        if not any(
            (folder / f).exists() for f in ("tokenizer.json", "vocab.json", "tokenizer.model")
        ):
            raise InputError(f"{folder} has no tokenizer.json")
        try:
            # Mistral's own format has no Jinja template, and vLLM's packages would turn it on.
            self.inner = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, mistral_format=False
            )
        except Exception as error:
            is_code = "trust_remote_code" in str(error)
            cause = "it is custom code, which needs model.trust_remote_code" if is_code else error
            raise InputError(f"cannot load the tokenizer in {folder}: {cause}") from error
        self.folder, self.keeps_special_tokens = folder, keeps_special_tokens
        self._check_round_trip()
        if not self.inner.chat_template and (folder / PROCESSOR_TEMPLATE).exists():
            self.inner.chat_template = read_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
        declared = [self.inner.eos_token_id]
        for path in (folder / "config.json", folder / "generation_config.json"):
            ids = config_fields(path).get("eos_token_id")
            declared += ids if isinstance(ids, list) else [ids]
        self.declared_eos_ids = frozenset(i for i in declared if i is not None)
        self.added: dict[str, list[int]] = {}  # Each new token, with the ids that used to spell it.
        self.is_extended = False  # Whether `add` has made it differ from its files.
        self.use_template(self.chat_template, {})

    def _check_round_trip(self) -> None:
        """Raises if known words do not survive a round trip: a wrong class drops the spaces."""
        known = self.inner.get_vocab()
        text = " ".join(word for word in _PROBE.split() if word in known)
        ids = self.encode_plain(text)
        if known.keys().isdisjoint(" \u0120\u2581") or self.inner.unk_token_id in ids:
            return
        rest = iter(back := self.decode(ids))
        if not all(character in rest for character in text):
            raise InputError(
                f"the tokenizer in {self.folder} loses text: {text!r} comes back as {back!r}. "
                f"transformers {transformers.__version__} loads it as {type(self.inner).__name__}; "
                "upgrade that, or set tokenizer_class to PreTrainedTokenizerFast in a copy of its "
                "tokenizer_config.json (a qwen2 model needs a byte-level vocabulary regardless)"
            )

    def __len__(self) -> int:
        return len(self.inner)

    @property
    def end_of_turn(self) -> int | None:
        return self.inner.eos_token_id

    @property
    def bos(self) -> str:
        return self.inner.bos_token or ""

    @property
    def marks(self) -> list[str]:
        """The added tokens that look like markup, such as a chat template's role markers."""
        return [token for token in self.inner.get_added_vocab() if re.match(r"[<\[].", token)]

    @property
    def cut_tokens(self) -> dict[int, str]:
        """The special tokens that are cut from response text, other than EOS, BOS, pad and unk."""
        inner = self.inner
        plain = {*self.eos_ids, inner.bos_token_id, inner.pad_token_id, inner.unk_token_id}
        tokens = {} if self.keeps_special_tokens else inner.added_tokens_decoder
        return {i: t.content for i, t in tokens.items() if t.special and i not in plain}

    def id_of(self, token: str) -> int:
        return self.inner.convert_tokens_to_ids(token)

    def add(self, tokens: Sequence[str]) -> None:
        """Makes each string always encode as one token. Those not in the vocabulary get new ids."""
        known = self.inner.get_vocab()
        self.added |= {token: self.encode_plain(token) for token in tokens if token not in known}
        whole = self.inner.get_added_vocab()
        if new := [transformers.AddedToken(t, normalized=False) for t in tokens if t not in whole]:
            self.inner.add_tokens(new)
            self.is_extended = True

    @property
    def chat_template(self) -> str | None:
        """The template that comes with the model. `template` is the one in use."""
        return self.inner.get_chat_template() if self.inner.chat_template else None

    def use_template(
        self, template: str | None, keywords: dict[str, Any], defaults: str = ""
    ) -> None:
        """Sets the prompts' chat template, and adds its end-of-turn token to `eos_ids`.

        Args:
          template: None for plain text.
          defaults: Jinja that an export prepends, to supply the run's keywords and system prompt.
        """
        self.template, self.template_defaults = template, defaults
        render = functools.partial(
            self.render, template=template or "", tools=None, keywords=keywords
        )
        self.turns = Turns.of(render) if template else Turns()
        first = self.encode([self.turns.ending.lstrip()], add_special_tokens=False)[0][:1]
        token = "".join(self.inner.convert_ids_to_tokens(first))
        is_mark = token in self.inner.get_added_vocab() or re.fullmatch(r"<[^0].*>", token)
        is_end = is_mark and self.turns.ending.lstrip().startswith(token)
        self.eos_ids = tuple(sorted(self.declared_eos_ids.union(first if is_end else ())))

    def render(
        self,
        messages: list[dict[str, Any]],
        template: str,
        tools: list[dict[str, Any]] | None,
        keywords: dict[str, Any],
        *,
        continues: bool = False,
        is_over: bool = False,
    ) -> str:
        """Renders a chat up to the assistant's reply.

        With `continues` the last message stays open, and with `is_over` no reply is begun.
        """
        try:
            return self.inner.apply_chat_template(
                messages,
                tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=not (continues or is_over),
                continue_final_message=continues,
                **keywords,
            )
        except Exception as error:  # A template can raise any Python exception.
            raise InputError(f"the chat template fails: {type(error).__name__}: {error}") from error

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        return self.inner(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )["input_ids"]

    def encode_plain(self, text: str) -> list[int]:
        """Encodes untrusted text, treating a special token's name in it as ordinary characters."""
        text = text.encode(errors="replace").decode()
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.inner(text, **options)["input_ids"]

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.inner.decode(
            list(ids), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )
