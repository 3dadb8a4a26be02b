"""Tokenises a conversation's replies, each after the very prompt that sampling would give it."""

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jgrpo.data.accounting import Report
from jgrpo.data.problem import Example, Problem
from jgrpo.data.rows.conversations import is_trained
from jgrpo.data.rows.prompts import Encoder
from jgrpo.data.rows.style import Style
from jgrpo.system import InputError

if TYPE_CHECKING:
    from jgrpo.models.hf.tokenizer import Tokenizer

Message = dict[str, Any]

_THINK = "<think>"
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


class Replies:
    def __init__(self, tokenizer: "Tokenizer", style: Style, report: Report) -> None:
        self._tokenizer, self._style, self._report = tokenizer, style, report
        # A row is rendered once for each reply, so the prompt's notes go to a report of their own.
        self._prompts = Encoder(tokenizer, style, Report())
        (closing,) = tokenizer.encode([tokenizer.turns.ending.lstrip()], add_special_tokens=False)
        ends = [*closing[:1], tokenizer.end_of_turn]  # In order of preference.
        if not tokenizer.eos_ids:
            raise InputError("the model has no EOS token, so it cannot learn to end a reply")
        self._end = min(tokenizer.eos_ids, key=lambda i: [*ends, i].index(i))
        texts = (tokenizer.decode([i], special_tokens=True) for i in tokenizer.eos_ids)
        self._ends = re.compile("|".join(map(re.escape, filter(None, texts))))

    def examples(self, problem: Problem, chat: Sequence[Message]) -> tuple[Example, ...]:
        """Returns the chat as sequences with their masks, or none if it is too long.

        A chat is one sequence if each prompt starts with the turns before it, as they were sampled.
        A template that removes earlier reasoning breaks that, and then a new sequence begins.
        """
        examples: list[Example] = []
        for i in (i for i, message in enumerate(chat) if is_trained(message)):
            if is_trained(chat[i - 1]):
                raise InputError("two turns in a row are the assistant's; join them")
            is_text = i == 1 and isinstance(problem.prompt, str)
            context = problem if is_text else dataclasses.replace(problem, prompt=list(chat[:i]))
            text = self._prompts.before_reply(context)
            reply = self._reply(problem, chat[: i + 1], text)
            prompt, joint = self._prompts.tokenize([text, text + reply])
            if not (prompt and joint):
                return ()
            tokens = (*prompt, *self._reply_tokens(reply, prompt, joint))
            if len(tokens) > self._style.max_tokens:
                return ()
            extends = examples and tokens[: len(examples[-1].tokens)] == examples[-1].tokens
            mask = examples.pop().is_trained if extends else ()
            mask += (False,) * (len(prompt) - len(mask))
            examples.append(Example(tokens, mask + (True,) * (len(tokens) - len(mask))))
        return tuple(examples)

    def refuse_as_too_long(self, origin: str) -> None:
        too_long = f"longer than {self._style.limit_key} ({self._style.max_tokens})"
        if self._style.overlong == "error":
            raise InputError(f"the conversation is {too_long}; raise it, or see data.overlong")
        self._report.dropped.add(too_long, origin)

    def _reply(self, problem: Problem, chat: Sequence[Message], prompt: str) -> str:
        """Returns the text of the chat's last turn: as the template writes it, if that keeps it."""
        message, content = chat[-1], self._without_end(chat[-1]["content"])
        calls = message.get("tool_calls")
        if not (content.strip() or calls):
            raise InputError("a turn of the assistant's is empty")
        if (written := self._templated(problem, chat, content, prompt)) is None:
            written = content
            if prompt.rstrip().endswith(_THINK) and content.lstrip().startswith(_THINK):
                written = content.lstrip().removeprefix(_THINK).lstrip()
        if calls and not all(name in written.replace(content, "", 1) for name in _names(calls)):
            raise InputError("the chat template does not show the assistant's tool_calls")
        for field in _REASONING_FIELDS:
            if isinstance(text := message.get(field), str) and text.strip() not in written:
                note = f"replies whose {field!r} the chat template does not show"
                self._report.notes.add(note, problem.origin)
        return written

    def _templated(
        self, problem: Problem, chat: Sequence[Message], content: str, prompt: str
    ) -> str | None:
        if not self._tokenizer.template or chat[-2]["role"] == "assistant":
            return None  # Plain text, or a reply that continues the prompt's last turn.
        whole = [*chat[:-1], chat[-1] | {"content": content}]
        text = self._prompts.finished(dataclasses.replace(problem, prompt=whole))
        if text.startswith(prompt) and content.strip() in text[len(prompt) :]:
            return text[len(prompt) :]
        note = "replies that the chat template would change, used as they are"
        self._report.notes.add(note, problem.origin)
        return None

    def _without_end(self, content: str) -> str:
        """Removes an EOS that the data already has, and refuses one that would cut the reply."""
        reply, *rest = self._ends.split(content)
        if "".join(rest).strip():
            end = self._ends.findall(content)[0]
            raise InputError(f"a reply goes on after {end}, which would end it")
        return reply

    def _reply_tokens(self, reply: str, prompt: list[int], joint: list[int]) -> list[int]:
        """Returns the reply up to its EOS. No token spans its start, since none could be drawn."""
        tokens = joint[len(prompt) :]
        if joint[: len(prompt)] != prompt:
            (tokens,) = self._tokenizer.encode([reply], add_special_tokens=False)
        end = next((i for i, token in enumerate(tokens) if token in self._tokenizer.eos_ids), None)
        return [*tokens, self._end] if end is None else tokens[: end + 1]


def _names(calls: Any) -> list[str]:
    try:
        return [str(call.get("function", call)["name"]) for call in calls]
    except (AttributeError, KeyError, TypeError):
        raise InputError("each of a message's tool_calls needs a function's name") from None
