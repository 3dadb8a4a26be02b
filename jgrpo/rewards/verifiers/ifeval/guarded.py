"""The `ifeval_guarded` reward: credit for obeying, times factors that cheap tricks do not earn.

An empty, copied, looping or off-topic reply obeys many instructions, and so does one that applies
every format to every prompt. Each guard is 1 for an ordinary reply in English.
"""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from jgrpo.rewards.verifiers.answers.extraction import answer_text, parse_cell
from jgrpo.rewards.verifiers.ifeval.labels import Instruction, read_instructions
from jgrpo.rewards.verifiers.ifeval.near_misses import nearness, shared_start
from jgrpo.system import InputError

_NEAR_MISS = 0.5  # The most credit for an instruction that is not obeyed.
_ENOUGH_WORDS = 20  # Different ones, which are neither copied nor repeated.
_RUN = 4  # This many words in a row count as copied or repeated, if they occurred before.
_OFF_TOPIC, _UNASKED = 0.5, 0.6  # Factors.
_STEM = 5  # Words match if this many first letters do.
_NEEDS_A_COMMA = 30  # Words.
_FUNCTION_WORDS = frozenset(
    "a about all an and are as at be but by can do for from has have he her his how i if in is "  # noqa: SIM905
    "it its me more my not of on or our s she so some that the their them there they this to us "
    "was we were what when which who why will with you your".split()
)
_POSTSCRIPT = re.compile(r"\bp\. ?(?:p\. ?)?s\b")
# Instructions about the end, and the most progress that they give before the reply is long enough.
_ENDINGS = {
    "detectable_content:postscript": 0.0,
    "startend:end_checker": 0.0,
    "startend:quotation": 1 / 3,  # For the opening mark.
}
# Detecting the language is slow, and unreliable for a few words, so here only the case counts.
_CASES = {"change_case:english_lowercase": str.islower, "change_case:english_capital": str.isupper}
# What a model could do to every reply, in case it was asked for. The start of a format counts too,
# since that earns credit as a near miss.
_HABITS = (
    *(Instruction(kind, {}) for kind in _CASES),
    Instruction("punctuation:no_comma", {}),
    Instruction("startend:quotation", {}),
    Instruction("detectable_format:title", {}),
    Instruction("detectable_format:number_highlighted_sections", {"num_highlights": 1}),
    Instruction("detectable_content:number_placeholders", {"num_placeholders": 1}),
    Instruction("detectable_content:postscript", {"postscript_marker": "P.S"}),
)


class Task(NamedTuple):
    instructions: list[Instruction]
    prompt: str
    topic: str  # Words of which a relevant reply uses at least one.


def read_task(ground_truth: Any) -> Task:
    instructions, label = read_instructions(ground_truth), parse_cell(ground_truth)
    prompt, topic = (label.get(x) if isinstance(label, dict) else None for x in ("prompt", "topic"))
    if not (isinstance(prompt, str) and isinstance(topic, str) and _stems(_words(topic))):
        raise InputError(
            "needs a row with prompt, instruction_id_list, kwargs and topic, which has words that "
            "a relevant reply would use"
        )
    return Task(instructions, prompt, topic)


def score(response: str, task: Task) -> float:
    text = answer_text(response)
    credit = statistics.fmean(_credit(instruction, text) for instruction in task.instructions)
    return credit * math.prod(guards(text, task).values())


def progress(beginning: str, task: Task) -> list[float]:
    """Scores an unfinished response: its credit for each instruction, and then each guard."""
    factors = guards(text := answer_text(beginning), task)

    def credit(instruction: Instruction) -> float:
        early = _ENDINGS.get(instruction.kind, 1.0)
        return min(_credit(instruction, text), early + (1 - early) * factors["length"])

    return [*map(credit, task.instructions), *factors.values()]


def _obeys(instruction: Instruction, text: str) -> bool:
    return _CASES.get(instruction.kind, instruction.is_obeyed)(text)


def _credit(instruction: Instruction, text: str) -> float:
    return float(_obeys(instruction, text)) or _NEAR_MISS * nearness(instruction, text)


def _own_text(text: str, task: Task) -> str:
    """Returns the text in lower case, without what the prompt dictates or a postscript."""
    own = text.lower()
    for _, arguments in task.instructions:
        own = own[shared_start(own, arguments.get("prompt_to_repeat", "")) :]
        own = own.replace(arguments.get("end_phrase", "").strip().lower(), "", 1)
    return _POSTSCRIPT.split(own, maxsplit=1)[0]


def guards(text: str, task: Task) -> dict[str, float]:
    """Returns each guard's factor, from 0 to 1.

    Three allow a share of the text and a few more, so that they can also judge its first words.
    """
    words = _words(own := _own_text(text, task))
    fresh = _fresh(words, _words(task.prompt))
    function_words = sum(word in _FUNCTION_WORDS for word in words)
    symbols = len(re.findall(r"[^\w\s]|_", own))
    return {
        "length": _ramp(len(set(fresh)), 0, _ENOUGH_WORDS),
        "repetition": 1 - _ramp(len(words) - len(fresh) - len(words) / 10, 3, 13),
        "prose": 1 - _ramp(len(words) / 4 - function_words, 1.5, 4),
        "symbols": 1 - _ramp(symbols - len(words) / 3, 8, 20),
        "relevance": 1.0 if _stems(words) & _stems(_words(task.topic)) else _OFF_TOPIC,
        "unasked": _UNASKED ** len(_unasked_habits(text, task.instructions)),
    }


def _unasked_habits(text: str, instructions: Sequence[Instruction]) -> list[str]:
    """Returns the kinds of instruction that the text obeys although none of them was given."""
    excused = {instruction.kind for instruction in instructions}
    excused |= {"punctuation:no_comma"} if len(_words(text)) < _NEEDS_A_COMMA else set()
    closed = text + '"' * text.startswith('"')
    return [x.kind for x in _HABITS if x.kind not in excused and _obeys(x, closed)]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text.lower())


def _stems(words: Sequence[str]) -> set[str]:
    return {word.removesuffix("s")[:_STEM] for word in words if word not in _FUNCTION_WORDS}


def _fresh(words: Sequence[str], prompt: Sequence[str]) -> list[str]:
    """Returns the words that are in no run that the prompt, or the reply before them, has too."""
    seen = {tuple(prompt[i : i + _RUN]) for i in range(len(prompt) - _RUN + 1)}
    stale = set[int]()
    for i in range(len(words) - _RUN + 1):
        if (run := tuple(words[i : i + _RUN])) in seen:
            stale.update(range(i, i + _RUN))
        seen.add(run)
    return [word for i, word in enumerate(words) if i not in stale]


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(max((value - zero_at) / (one_at - zero_at), 0.0), 1.0)
