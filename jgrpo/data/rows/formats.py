"""Finds the prompt, the answer and the verifiers in a row, in the formats of other trainers."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jgrpo.data.problem import Prompt
from jgrpo.data.rows.messages import read_prompt
from jgrpo.rewards.verifiers.answers.extraction import parse_cell
from jgrpo.rewards.verifiers.answers.statements import last_boxed
from jgrpo.system import InputError

# Column names, in order of preference.
_PROMPTS = ("prompt", "question", "problem", "messages")
_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
_MEDIA = ("image", "images", "video", "videos")
_OTHERS = ("dataset", "data_source", "tools", *_MEDIA)
_FORMATS = {
    ("messages", "ground_truth"): "open-instruct",
    ("prompt", "reward_model.ground_truth"): "verl",
    ("question", "answer"): "GSM8K",
    ("problem", "solution"): "problem and solution",
}
_FINAL_LINE = re.compile(r"(?:^|\s)####[ \t]*([^#\s].*)\Z")


class Fields(NamedTuple):
    format: str
    prompt: Prompt
    answer: Any
    doubt: str  # A warning about how the answer was extracted, or empty.
    whole_answer: Any  # The answer's cell in full, with any worked solution.
    columns: dict[str, Any]  # All but the prompt.
    verifiers: Any  # open-instruct's `dataset`: a name, a list of names, or None.
    data_source: str  # verl's `data_source`, or empty.
    chat: Sequence[dict[str, Any]] = ()  # For supervised training: the prompt with its replies.


class _Layout(NamedTuple):
    format: str
    names: tuple[str, ...]  # The row's column names; those that jgrpo reads are normalised.
    prompt: str
    answers: tuple[str, ...]  # Candidate columns. The first that is not None in a row is used.


def plain_name(name: str) -> str:
    """Normalises a column name: `Ground Truth ` becomes `ground_truth`."""
    return "_".join(name.lower().replace("-", " ").split())


class Formats:
    """Extracts a row's `Fields`. An empty `prompt_column` or `answer_column` is auto-detected."""

    def __init__(self, prompt_column: str, answer_column: str) -> None:
        self._prompt, self._answer = prompt_column, answer_column
        paths = [*_PROMPTS, *_ANSWERS, prompt_column, answer_column]
        self.known = {plain_name(name) for p in paths if p for name in (p, p.partition(".")[0])}
        self._layout = functools.lru_cache(256)(self._choose_layout)

    def read(self, values: dict[str, Any]) -> Fields:
        layout = self._layout(tuple(values))
        columns = dict(zip(layout.names, values.values(), strict=True))
        for name, value in columns.items():
            if _is_media(name, value):
                raise InputError(
                    f"the column {name!r} holds images or other media, and jgrpo trains on text "
                    "only; remove the column, or drop such rows with data.transform"
                )
        prompt = read_prompt(_follow(columns, layout.prompt), layout.prompt)
        filled = ((path, _follow(columns, path)) for path in layout.answers)
        column, answer = next((pair for pair in filled if pair[1] is not None), ("", None))
        columns.pop(layout.prompt, None)
        verifiers = (
            columns.get("dataset")
            if column == "ground_truth" or layout.prompt == "messages"
            else None
        )
        data_source = columns.get("data_source")
        return Fields(
            layout.format,
            prompt,
            *_final_answer(answer, column),
            answer,
            columns,
            verifiers,
            data_source if isinstance(data_source, str) else "",
        )

    def _choose_layout(self, given: tuple[Any, ...]) -> _Layout:
        if odd := [name for name in given if not isinstance(name, str)]:
            raise InputError(f"a column's name must be text, not {odd[0]!r}")
        ours = {*_PROMPTS, *_ANSWERS, "reward_model", *_OTHERS}
        names = tuple(plain_name(name) if plain_name(name) in ours else name for name in given)
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two columns are named {twice[0]!r}, apart from case and spaces")

        if self._prompt:
            prompt = _named(self._prompt, names)
        elif {"messages", "ground_truth"} <= set(names):
            prompt = "messages"
        elif "prompt" not in names and {"question", "problem"} <= set(names):
            raise InputError("there is a 'question' and a 'problem'; set data.prompt_column to one")
        elif not (prompt := next((name for name in _PROMPTS if name in names), "")):
            raise InputError(
                f"none of the columns {list(names)} is named {', '.join(_PROMPTS)}; set "
                "data.prompt_column, and data.answer_column"
            )
        found = (path for path in _ANSWERS if path in names or path.partition(".")[0] in names)
        answers = (_named(self._answer, names),) if self._answer else tuple(found)
        answer = next(iter(answers), None)
        kind = _FORMATS.get((prompt, answer or ""), "TRL" if prompt == "prompt" else "columns")
        reads = f"prompt from {prompt!r}, " + (f"answer from {answer!r}" if answer else "no answer")
        return _Layout(f"{kind} ({reads})", names, prompt, answers)


def _named(path: str, names: tuple[str, ...]) -> str:
    """Returns the row's spelling of a column that the user named. A dot selects a nested field."""
    for head, dot, rest in ((path, "", ""), path.partition(".")):
        for name in sorted(names, key=lambda name: name != head):
            if plain_name(name) == plain_name(head):
                return name + dot + rest
    raise InputError(f"there is no column {path!r} among {list(names)}")


def _follow(columns: dict[str, Any], path: str) -> Any:
    if path in columns:
        return columns[path]
    value: Any = columns
    for name in path.split("."):
        value = parse_cell(value)
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _is_media(name: str, value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and first.keys() == {"bytes", "path"}:  # Media in `datasets`.
        return True
    is_empty = value is None or (isinstance(value, str | list) and not value)
    is_empty = is_empty or (isinstance(value, float) and math.isnan(value))  # None in pandas.
    return name in _MEDIA and not is_empty


def _final_answer(answer: Any, column: str) -> tuple[Any, str]:
    """Returns a solution's result, after `####` or in its last `\\boxed{}`, and any warning."""
    if not isinstance(answer, str):
        return answer, ""
    if not column.endswith("ground_truth") and (marked := _FINAL_LINE.search(answer.rstrip())):
        return marked[1], ""
    if boxed := last_boxed(answer):
        return boxed, "answers with several boxes, of which the last or a final list counts" * (
            answer.count("\\boxed") > 1
        )
    is_prose = column == "solution" and len(answer.split()) > 3
    return answer, "solutions without #### or \\boxed{}, taken whole as the answer" * is_prose
