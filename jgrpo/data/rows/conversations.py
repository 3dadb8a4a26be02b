"""Finds the conversation in a row for supervised training, and which of its turns to train on."""

import contextlib
import unicodedata
from typing import Any

from jgrpo.data.problem import Prompt, as_messages
from jgrpo.data.rows.formats import Fields, Formats, plain_name
from jgrpo.data.rows.messages import read_cell
from jgrpo.system import InputError


def is_trained(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


class Conversations:
    """Reads `Fields` with their `chat`: a prompt and its completion, or else a list of messages."""

    def __init__(
        self, prompt_column: str, answer_column: str, completion_column: str, *, needs_replies: bool
    ) -> None:
        self._completion = plain_name(completion_column or "completion")
        # Without a completion, the prompt's column holds the whole chat, unless one was named.
        self._whole = "" if completion_column else plain_name(prompt_column or "messages")
        self._needs_replies = needs_replies
        self._pairs = Formats(prompt_column, answer_column)
        self._chats = Formats("messages", answer_column)
        self.known = self._pairs.known | {self._completion}

    def read(self, values: dict[str, Any]) -> Fields:
        names = {plain_name(str(name)): name for name, cell in values.items() if cell is not None}
        whole = names.get(self._whole)
        if self._completion in names:
            fields = self._pair(values, names[self._completion])
        elif whole and isinstance(chat := read_cell(values[whole], whole), list):
            others = {name: cell for name, cell in values.items() if name != whole}
            fields = self._chats.read(others | {"messages": chat})._replace(chat=chat)
        elif self._needs_replies:
            raise InputError(
                f"there is no {self._completion!r}{' or list of messages' * bool(self._whole)} in "
                f"the columns {list(values)}; name the replies' column in sft.completion_column"
            )
        else:
            return self._pairs.read(values)
        if any(message.get("weight", 1) not in (0, 1) for message in fields.chat):
            raise InputError("a message's weight must be 0 or 1")
        # A greeting before the user's first turn is context.
        first = [message["role"] for message in fields.chat].index("user")
        chat = [m | {"weight": 0} if i < first else m for i, m in enumerate(fields.chat)]
        if any(map(is_trained, chat)):
            return fields._replace(chat=chat)
        if self._needs_replies:
            raise InputError("there is no turn of the assistant's to train on")
        return fields._replace(chat=())

    def _pair(self, values: dict[str, Any], column: str) -> Fields:
        fields, cell = self._pairs.read(values), values[column]
        is_number = type(cell) in (int, float) and cell == cell  # pandas uses NaN for None.
        context = [message | {"weight": 0} for message in as_messages(fields.prompt)]
        replies = _replies(str(cell) if is_number else cell, column, fields.prompt)
        return fields._replace(chat=context + replies)


def _replies(cell: Any, column: str, prompt: Prompt) -> list[dict[str, Any]]:
    """Reads a completion. It may repeat its prompt first, as in datasets of preferences."""
    if isinstance(cell, str) and isinstance(prompt, str) and cell.strip():
        # The reply to a text may itself be JSON, so it is a chat only if it repeats that text.
        with contextlib.suppress(InputError):
            if isinstance(chat := read_cell(cell, column), list) and (rest := _after(prompt, chat)):
                return rest
        return [{"role": "assistant", "content": unicodedata.normalize("NFC", cell)}]
    if isinstance(chat := read_cell(cell, column), str):
        return [{"role": "assistant", "content": chat}]
    if (replies := _after(prompt, chat) or chat)[0]["role"] != "assistant":
        raise InputError(
            f"{column!r} must start with the assistant's turn, or with the prompt; if it holds the "
            "whole conversation, name it in data.prompt_column instead"
        )
    return replies


def _after(prompt: Prompt, chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The turns of `chat` that follow `prompt`, or none if it does not start with that."""
    start = as_messages(prompt)
    return chat[len(start) :] if chat[: len(start)] == start else []
