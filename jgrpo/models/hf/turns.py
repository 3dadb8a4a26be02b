"""What a chat template writes around the turns of a conversation."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jgrpo.system import InputError

_QUESTION, _REPLY = "jgrpoQuestion", "jgrpoReply"  # Placeholders to find in the rendered chat.
_MARK = re.compile(r"<[^\s<>]+>")


class Turns(NamedTuple):
    """The text that a template puts between messages. All empty if it cannot be worked out."""

    opening: str = ""  # Before the first user message.
    handover: str = ""  # Between a user message and the assistant's reply, in every turn.
    closing: str = ""  # Between the assistant's reply and the next user message.
    ending: str = ""  # What the model writes after its reply. Usually that is `closing`.

    @classmethod
    def of(cls, render: Callable[..., str]) -> "Turns":
        """`render` takes a chat, and `is_over` as `Tokenizer.render` does."""
        chat = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}]
        try:
            text = render([*chat, chat[0]])
        except InputError:  # If the failure matters, the first real prompt will report it.
            return cls()
        if len(parts := re.split(f"{_QUESTION}|{_REPLY}", text)) != 4:
            return cls()
        opening, handover, closing, last_handover = parts
        # Keep the common prefix: the last handover may also open the reasoning, or lack a space.
        while not last_handover.startswith(handover):
            handover = handover[:-1]
        return cls(
            opening, handover, closing, _own_ending(render, chat, handover, closing) or closing
        )


def _own_ending(render: Callable[..., str], chat: list, handover: str, closing: str) -> str:
    """gpt-oss closes any message with one mark, even its reasoning, and stops with another."""
    try:
        last = render(chat, is_over=True).rpartition(_REPLY)[2]
    except InputError:
        return ""
    user, earlier, final = (_MARK.match(text) for text in (handover, closing, last))
    return last if user and earlier and final and user[0] == earlier[0] != final[0] else ""
