"""The settings that decide how a prompt is formatted for the model, in a run and in its export."""

import contextlib
import datetime
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jgrpo.config.sections.data import DataConfig
from jgrpo.data.accounting import Report
from jgrpo.data.options import literal, split_options
from jgrpo.data.problem import SYSTEM_ROLES
from jgrpo.data.readers.text import read_lines
from jgrpo.system import InputError
from jgrpo.tools.catalogue import Catalogue

if TYPE_CHECKING:
    from jgrpo.models.hf.tokenizer import Tokenizer

PLAIN = "none"
_CLOCK = "strftime_now"  # The function by which transformers lets a template read the date.


class Style(NamedTuple):
    """The `data` keys that decide a prompt's tokens, with file names replaced by their contents."""

    template: str  # Empty for the model's own.
    template_kwargs: dict[str, Any]
    date: datetime.date | None
    keeps_templated: bool
    system_prompt: str
    system_role: str
    replace_system_prompt: bool
    max_tokens: int
    overlong: str
    catalogue: Catalogue
    limit_key: str = "data.max_prompt_tokens"  # The key that set `max_tokens`.

    @property
    def own_template(self) -> str | None:
        """The user's chat template, which a model trained with it must keep."""
        return None if self.template in ("", PLAIN) else self.template

    def shows_date(self, folder: Path) -> bool:
        """Whether the chat template shows the date, found without loading the tokenizer."""
        patterns = "tokenizer_config.json", "chat_template.json", "*.jinja"
        files = [path for pattern in patterns for path in folder.glob(pattern)]
        texts = [self.template.encode()] if self.template else map(Path.read_bytes, files)
        return any(_CLOCK.encode() in text for text in texts)

    def open_tokenizer(self, folder: Path, **options: bool) -> "Tokenizer":
        """Loads the tokenizer and sets its chat template. `options` go to `Tokenizer`."""
        from jgrpo.models.hf.tokenizer import Tokenizer  # A slow import that cached data skips.

        tokenizer = Tokenizer(folder, **options)
        template = None if self.template == PLAIN else self.template or tokenizer.chat_template
        if template and self.date:
            template = _on_date(template, self.date)
        tokenizer.use_template(template, self.template_kwargs, self._defaults())
        return tokenizer

    def _defaults(self) -> str:
        """Returns Jinja that adds the keywords and the system prompt to a chat that lacks them."""
        lines = [
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
            for name, value in self.template_kwargs.items()
        ]
        if self.system_prompt:
            condition = f"messages[0].role not in {list(SYSTEM_ROLES)}"
            chat = (
                f"[{{'role': {self.system_role!r}, 'content': {self.system_prompt!r}}}] + messages"
            )
            if self.system_role == "user":
                start = repr(f"{self.system_prompt}\n\n")
                condition += " and messages[0].content is string"
                condition += f" and not messages[0].content.startswith({start})"
                first = f"{{'role': 'user', 'content': {start} + messages[0].content}}"
                chat = f"[{first}] + messages[1:]"
            lines.append(f"{{% set messages = {chat} if {condition} else messages %}}\n")
        return "".join(lines)


def style_of(config: DataConfig, catalogue: Catalogue) -> Style:
    template = config.chat_template
    if template not in ("", PLAIN) and not re.search(r"\{[{%]", template):
        template = _read(template)
    file = config.system_prompt_file
    return Style(
        template=template,
        template_kwargs=_keywords(config.chat_template_kwargs),
        date=_date(config.date),
        keeps_templated=config.templated != "wrap",
        system_prompt=_read(file).strip() if file else config.system_prompt,
        system_role=config.system_role,
        replace_system_prompt=config.replace_system_prompt,
        max_tokens=config.max_prompt_tokens,
        overlong=config.overlong,
        catalogue=catalogue,
    )


def _on_date(template: str, date: datetime.date) -> str:
    """Pins a template's date with a macro, since transformers cannot pass it a function."""
    if _CLOCK not in template:
        return template
    start = f"{{% macro {_CLOCK}(format) %}}"
    template = re.sub(f"(?m)^{re.escape(start)}.*\n", "", template)  # An export has one already.
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFGHIjmMpSTuUVwWxXyYzZ]", template)))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return f"{start}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text) if text else datetime.date.today()
    except ValueError:
        raise InputError(f"data.date must be a day written YYYY-MM-DD, not {text!r}") from None


def _read(name: str) -> str:
    if not (text := "".join(read_lines(Path(os.path.expanduser(name)), None, Report()))).strip():
        raise InputError(f"{name} is empty")
    return text


def _keywords(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        return {name: literal(value) for name, value in split_options(text).items()}
    with contextlib.suppress(ValueError):
        return json.loads(text)
    if isinstance(keywords := literal(text), dict):
        return {str(name): value for name, value in keywords.items()}
    raise InputError(f"data.chat_template_kwargs is not valid JSON: {text}")
