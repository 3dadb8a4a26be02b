"""Reads a prompt as text, or as messages that a chat template can render without dropping any."""

import re
import unicodedata
from typing import Any

from jgrpo.data.problem import Prompt
from jgrpo.rewards.verifiers.answers.extraction import parse_cell
from jgrpo.system import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def read_cell(value: Any, column: str) -> Prompt:
    """Returns a cell's normalised text or messages."""
    if isinstance(value, str) and _WRITTEN_CHAT.match(value):
        # NumPy, and so `datasets`, prints a list without commas.
        value = parse_cell(re.sub(r"\}\n\s*\{", "}, {", value))
        if isinstance(value, str):
            raise InputError(f"{column!r} starts like a list of messages, but is not valid JSON")
    if value is None or (isinstance(value, str) and not value.strip()) or value == []:
        raise InputError(f"{column!r} is empty")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if not isinstance(value, list):
        raise InputError(f"{column!r} must be text or a list of messages, not {value!r:.60}")
    return [_message(item, column) for item in value]


def read_prompt(value: Any, column: str) -> Prompt:
    """Returns a cell's prompt.

    A column named `messages` holds a whole conversation, so its final assistant turn is removed. In
    any other column, a final assistant turn is the start of the response.
    """
    if isinstance(messages := read_cell(value, column), str):
        return messages
    last = messages[-1]
    if last["role"] == "assistant" and (column == "messages" or not last["content"]):
        messages.pop()
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise InputError(f"{column!r} has no text from the user")
    if messages[-1]["role"] == "assistant" and column == "messages":
        raise InputError(f"{column!r} ends with two turns of the assistant's; remove one")
    return messages


def _message(item: Any, column: str) -> dict[str, Any]:
    # Parquet gives every message the fields of all the others, as None.
    message = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        content = "".join(_text(part, column) for part in content)
    elif content is None and "tool_calls" in message:
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(
            f"each message in {column!r} needs text in 'role' and 'content', unlike {item!r:.80}"
        )
    # Chat templates copy any role into the prompt, or drop its message, without complaint.
    if role.strip().lower() not in _ROLES:
        raise InputError(f"the role {role!r} is not one of {', '.join(_ROLES)}")
    tidied = {"role": role.strip().lower(), "content": unicodedata.normalize("NFC", content)}
    return tidied | {key: value for key, value in message.items() if key not in tidied}


def _text(part: Any, column: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind != "text" or not isinstance(part.get("text"), str):
        raise InputError(
            f"a message in {column!r} has a part of type {kind!r}; jgrpo trains on text only, "
            "not on images or other media"
        )
    return part["text"]
