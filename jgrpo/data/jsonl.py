"""Problems from a JSONL file."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from jgrpo.data.problem import Problem
from jgrpo.errors import InputError

_ROLES = ("system", "user", "assistant", "tool")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def read_jsonl(path: Path) -> list[Problem]:
    """One problem for each line that is not blank."""
    # Not `splitlines`: JSON strings may hold U+2028 and other separators as they are.
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    problems = [
        _parse(line, f"{path}, line {number}")
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    if not problems:
        raise InputError(f"{path} has no rows")
    # Every row gets every column, so that a reward function's arguments do not vary.
    names = dict.fromkeys(name for problem in problems for name in problem.columns)
    return [Problem(p.prompt, names | p.columns, p.origin) for p in problems]


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Data is a JSONL file, or gym:TASK"
        ) from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from error


def _parse(line: str, origin: str) -> Problem:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise InputError(f"{origin}: expected one JSON object on each line: {cause}") from error
    if not isinstance(row, dict):
        raise InputError(f"{origin}: expected a JSON object, not a {type(row).__name__}")
    if _SURROGATE.search(json.dumps(row, ensure_ascii=False)):
        raise InputError(f"{origin}: a \\u escape is half of a surrogate pair, which is not text")
    if "prompt" not in row:
        raise InputError(f"{origin}: there is no 'prompt' among {list(row)}")
    prompt = row.pop("prompt")
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise InputError(
            f"{origin}: 'prompt' must be text that is not empty, or a list of messages with "
            "text in 'role' and 'content'"
        )
    roles = [] if isinstance(prompt, str) else [message["role"] for message in prompt]
    # Chat templates copy any role into the prompt, or drop its message, without complaint.
    if unknown := [role for role in roles if role not in _ROLES]:
        raise InputError(f"{origin}: the role {unknown[0]!r} is not one of {', '.join(_ROLES)}")
    if roles[-1:] == ["assistant"]:
        raise InputError(f"{origin}: 'prompt' ends with the assistant's turn; remove that turn")
    return Problem(prompt, row, origin)


def _is_chat(prompt: Any) -> bool:
    def is_message(m: Any) -> bool:
        return isinstance(m, dict) and all(isinstance(m.get(k), str) for k in ("role", "content"))

    return isinstance(prompt, list) and bool(prompt) and all(map(is_message, prompt))
