"""Tokenises prompts, applying the system prompt, the chat template and the length limit."""

import bisect
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jgrpo.data.accounting import Report
from jgrpo.data.problem import SYSTEM_ROLES, Problem, Prompt, as_messages
from jgrpo.data.rows.style import PLAIN, Style
from jgrpo.data.rows.templated import Templated
from jgrpo.rewards.verifiers.answers.extraction import parse_cell
from jgrpo.system import InputError

if TYPE_CHECKING:
    from jgrpo.models.hf.tokenizer import Tokenizer

Messages = list[dict[str, Any]]

_LONGEST_TOKEN = 256  # In characters. It lets a far too long text be rejected untokenised.


class Encoder:
    """Tokenises prompts. `tokenizer` must come from `style.open_tokenizer`, for its template."""

    def __init__(self, tokenizer: "Tokenizer", style: Style, report: Report) -> None:
        self._tokenizer, self._style, self._report = tokenizer, style, report
        self._template, self.catalogue = tokenizer.template, style.catalogue
        if self.catalogue.schemas and "tools" not in (self._template or ""):
            raise InputError(
                "the chat template does not show tools; set tools.syntax=tags and describe them "
                "in data.system_prompt, or set data.chat_template to one that does"
            )
        self._templated = Templated(tokenizer)
        self._shown_roles = {"assistant", "tool"}  # Not probed: templates may rewrite them.
        self._most_characters = _LONGEST_TOKEN * style.max_tokens
        for name in style.template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", self._template or ""):
                raise InputError(f"data.chat_template_kwargs: the chat template has no {name!r}")

    def encode(self, problems: Sequence[Problem]) -> list[list[int] | None]:
        """Returns each problem's tokens, or None for a problem that is dropped."""
        chats: list[tuple[Messages, Any] | None] = []
        texts = []
        for problem in problems:
            if text := self._already_templated(problem):
                chats.append(None)
                texts.append(text)
                continue
            try:
                chats.append(chat := (self._messages(problem), self._tools(problem)))
                texts.append(self._render(*chat))
            except InputError as error:
                raise InputError(f"{problem.origin}: {error}") from error
        return list(map(self._fit, problems, chats, self.tokenize(texts)))

    def text(self, prompt: Prompt) -> str:
        """Returns the rendered prompt: all the text that precedes the response."""
        return self._render(self._messages(Problem(prompt, {}, "")), None)

    def before_reply(self, problem: Problem) -> str:
        """Returns the text that `encode` tokenises, before any truncation."""
        text = self._already_templated(problem)
        return text or self._render(self._messages(problem), self._tools(problem))

    def finished(self, problem: Problem) -> str:
        """Renders a chat whose last turn is the assistant's, and closes that turn."""
        assert self._template
        chat = self._messages(problem), self._template, self._tools(problem)
        return self._tokenizer.render(*chat, self._style.template_kwargs, is_over=True)

    def _already_templated(self, problem: Problem) -> str:
        """Returns the prompt's text if it is already templated, and otherwise an empty string."""
        messages, notes = as_messages(problem.prompt), self._report.notes
        if messages[-1]["role"] == "assistant":
            notes.add(
                "prompts that end in the assistant's turn, which is continued", problem.origin
            )
        if not self._template:
            return ""
        is_alone = len(messages) == 1 and self._style.keeps_templated
        if is_alone and (text := self._templated.whole(messages[0]["content"])):
            note = "prompts that already hold the chat template, used as they are"
            note += ", without the system prompt" * bool(self._style.system_prompt)
            notes.add(note + ", without the tools" * bool(self.catalogue.schemas), problem.origin)
            return text
        if any(self._templated.has_marks(message["content"]) for message in messages):
            note = "prompts with marks of a chat template, templated again (see data.chat_template)"
            notes.add(note, problem.origin)
        return ""

    def _messages(self, problem: Problem) -> Messages:
        style, prompt = self._style, problem.prompt
        if not (isinstance(prompt, str) or self._template or style.template == PLAIN):
            raise InputError(
                "the prompt is a chat, but the model has no chat template; set data.chat_template "
                "to one, or to none for the messages' plain text"
            )
        messages = as_messages(prompt)
        if not style.system_prompt:
            return messages
        if messages[0]["role"] in SYSTEM_ROLES:
            if not style.replace_system_prompt:
                kept = "rows that keep their own system message (see data.replace_system_prompt)"
                self._report.notes.add(kept, problem.origin)
                return messages
            messages = messages[1:]
        if style.system_role == messages[0]["role"] == "user":
            joined = f"{style.system_prompt}\n\n{messages[0]['content']}"
            return [messages[0] | {"content": joined}, *messages[1:]]
        return [{"role": style.system_role, "content": style.system_prompt}, *messages]

    def _tools(self, problem: Problem) -> list[dict[str, Any]] | None:
        """Returns the template's tool schemas: the row's own, or those of the tools it names."""
        tools = parse_cell(problem.columns.get("tools"))
        is_listed = isinstance(tools, list) and tools
        has_schemas = is_listed and all(isinstance(tool, dict) for tool in tools)
        if has_schemas and "tools" in (self._template or ""):
            return tools
        if self.catalogue.names or not is_listed:
            return self.catalogue.shown(problem.tools) or None
        self._report.notes.add("rows whose 'tools' the prompt does not show", problem.origin)
        return None

    def _render(self, messages: Messages, tools: list[dict[str, Any]] | None) -> str:
        if not self._template:
            return "\n\n".join(message["content"] for message in messages)
        for role in sorted({message["role"] for message in messages} - self._shown_roles)[::-1]:
            self._shown_roles.add(role)
            probe = [{"role": role, "content": "probe text"}, *as_messages("?") * (role != "user")]
            if "probe text" not in self._render(probe, None):
                hint = "it must loop over messages" if role == "user" else "see data.system_role"
                raise InputError(f"the chat template leaves out {role} messages; {hint}")
        continues = messages[-1]["role"] == "assistant"
        return self._tokenizer.render(
            messages, self._template, tools, self._style.template_kwargs, continues=continues
        )

    def tokenize(self, texts: Sequence[str]) -> list[list[int] | None]:
        """Returns each text's tokens, or None for a text that is far too long."""
        short = [text if len(text) <= self._most_characters else "" for text in texts]
        # A template has written the special tokens; adding them again would double the BOS.
        encoded = self._tokenizer.encode(short, add_special_tokens=not self._template)
        return [ids if a == b else None for a, b, ids in zip(texts, short, encoded, strict=True)]

    def _fit(
        self, problem: Problem, chat: tuple[Messages, Any] | None, tokens: list[int] | None
    ) -> list[int] | None:
        limit, overlong = self._style.max_tokens, self._style.overlong
        if tokens == []:
            raise InputError(f"{problem.origin}: the prompt has no tokens")
        if tokens and len(tokens) <= limit:
            return tokens
        too_long = f"longer than {self._style.limit_key} ({limit})"
        origin = f"{problem.origin}, with {len(tokens)} tokens" if tokens else problem.origin
        if overlong == "error":
            raise InputError(f"{origin}: the prompt is {too_long}; raise it, or see data.overlong")
        if overlong != "drop" and chat and (tokens := self._truncate(*chat)):
            self._report.notes.add(f"prompts truncated to {limit} tokens", origin)
            return tokens
        why = " even if truncated" if chat else ", and templated, so never truncated"
        self._report.dropped.add(too_long + (overlong != "drop") * why, origin)
        return None

    def _truncate(self, messages: Messages, tools: Any) -> list[int] | None:
        """Cuts the text of the longest turn. The template and the system prompt stay whole."""
        turns = [i for i, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES]
        turn = max(turns, key=lambda i: len(messages[i]["content"]))
        text, start = messages[turn]["content"], f"{self._style.system_prompt}\n\n"
        start = start if text.startswith(start) else ""
        text = text.removeprefix(start)

        def tokens_with(size: int) -> list[int] | None:
            kept = text[-size:] if self._style.overlong == "truncate_left" else text[:size]
            cut = [*messages[:turn], messages[turn] | {"content": start + kept}]
            (tokens,) = self.tokenize([self._render(cut + messages[turn + 1 :], tools)])
            return tokens if tokens and len(tokens) <= self._style.max_tokens else None

        sizes = range(1, min(len(text), self._most_characters) + 1)
        size = bisect.bisect(sizes, False, key=lambda size: tokens_with(size) is None)
        return tokens_with(size) if size else None
