"""Finding the answer in a response, and reading a ground truth that a table holds as text."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

_FORMAT = re.compile(r"</think>\s*<answer>")
# Where gpt-oss's answer starts, without its special tokens and with them.
_FINAL_CHANNEL = re.compile(r"assistantfinal|<\|channel\|>final<\|message\|>")
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_QUOTED_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)+\]")


def without_stop(response: str, stop: Sequence[str]) -> str:
    """Cuts a response at its first stop string, kept only if it closes a tag, brace or fence."""
    if not (found := [(response.index(string), string) for string in stop if string in response]):
        return response
    index, string = min(found)
    before, closer = response[:index], string.strip()
    if closer == "```":
        is_open = before.count(closer) % 2 == 1
    else:
        opener = "{" if closer.startswith("}") else closer.replace("</", "<", 1)
        is_open = before.count(opener) > before.count("}" if opener == "{" else closer)
    return before + string * is_open


def _final_channel(response: str) -> str:
    return _FINAL_CHANNEL.split(response)[-1]


def after_thinking(response: str) -> str:
    return _final_channel(response).rpartition("</think>")[2].strip()


def last_block(response: str, tag: str) -> str | None:
    """Returns the content of the last `<tag>...</tag>`, or None if there is none."""
    before, closed, _ = response.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened and closed else None


def final_answer(response: str) -> str:
    """Returns the last `<answer>` block, or else the whole response or gpt-oss's final channel."""
    response = _final_channel(response)
    block = last_block(response, "answer")
    return response.strip() if block is None else block


def answer_text(response: str) -> str:
    return final_answer(after_thinking(response))


def has_r1_format(response: str) -> bool:
    """Whether an answer block comes straight after the thinking."""
    match = _FORMAT.search(response)
    return bool(match and "</answer>" in response[match.end() :])


def parse_cell(text: Any) -> Any:
    """Parses a list or a dict stored as JSON or as a Python literal. Other values pass through."""
    if isinstance(text, str) and text.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(
                ValueError, TypeError, SyntaxError, RecursionError, MemoryError
            ):
                return parse(text.strip())
    return text


def alternatives(ground_truth: Any) -> list[Any]:
    """Returns the accepted answers: the entries of a list, or else the ground truth alone.

    Text counts as a list only if its entries are quoted, since `[1, 4]` may be an interval, and
    distinct, since one with repeats is a sequence, such as a puzzle's moves.
    """
    if isinstance(ground_truth, str) and _QUOTED_LIST.fullmatch(ground_truth.strip()):
        # The entries are joined anew: NumPy, and so `datasets`, prints a list without commas.
        entries = parse_cell(f"[{', '.join(re.findall(_QUOTED, ground_truth))}]")
        if isinstance(entries, list) and len(set(entries)) == len(entries):
            ground_truth = entries
    is_list = isinstance(ground_truth, list | tuple) and ground_truth
    return list(ground_truth) if is_list else [ground_truth]
