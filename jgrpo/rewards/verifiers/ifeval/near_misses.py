"""How near a text comes to an instruction that it does not obey, from 0 to 1.

A small model hardly ever obeys some instructions by chance, so all of a group would score 0 and
teach nothing. Credit for coming near ranks those responses.
"""

import itertools
import re
from collections.abc import Callable

from jgrpo.rewards.verifiers.ifeval import kinds
from jgrpo.rewards.verifiers.ifeval.labels import Instruction


def _towards(count: int, bound: int, relation: str) -> float:
    return count / bound if relation == "at least" else (bound - 1) / max(count, 1)


def _exactly(count: int, wanted: int) -> float:
    return bool(count) / (1 + abs(count - wanted))


def _lowercase(text: str) -> float:
    first = next(filter(str.isalpha, text), "")
    return (first.islower() + 1 / (1 + sum(map(str.isupper, text)))) / 2


def _ending(text: str, end_phrase: str) -> float:
    """The longest start of the phrase, of two words or more, that the text has anywhere."""
    words, text = end_phrase.lower().split(), text.lower()
    found = (n for n in range(2, len(words) + 1) if " ".join(words[:n]) in text)
    return max(found, default=0) / len(words)


def shared_start(text: str, wanted: str) -> int:
    """The number of characters that the two begin with alike, apart from case."""
    return sum(itertools.takewhile(bool, map(str.__eq__, text.lower(), wanted.strip().lower())))


def _repeat(text: str, prompt_to_repeat: str) -> float:
    return shared_start(text, prompt_to_repeat) / len(prompt_to_repeat)


def _share(check: Callable[..., object], text: str, words: list[str]) -> float:
    return sum(bool(check(text, [word])) for word in words) / len(words)


# Each takes the text and the instruction's arguments. Other kinds are obeyed or not.
_NEARNESS: dict[str, Callable[..., float]] = {
    "punctuation:no_comma": lambda text: 1 / (1 + text.count(",")),
    "change_case:english_lowercase": _lowercase,
    "change_case:english_capital": lambda text: sum(map(str.isupper, text)) / len(text),
    "startend:quotation": lambda text: (2 * (text[0] == '"') + (text[-1] == '"')) / 3,
    "startend:end_checker": _ending,
    "combination:repeat_prompt": _repeat,
    "detectable_content:postscript": lambda text, **_: bool(re.search(r"(?i)\bp\.? ?s\b", text)),
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        kinds.count_placeholders(text) / num_placeholders
    ),
    "detectable_format:title": lambda text: (("<" in text) + ("<<" in text) + (">>" in text)) / 3,
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        kinds.count_highlights(text) / num_highlights
    ),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: _exactly(
        kinds.count_bullets(text), num_bullets
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: _exactly(
        text.count("***"), num_paragraphs - 1
    ),
    "length_constraints:number_words": lambda text, num_words, relation: _towards(
        kinds.count_words(text), num_words, relation
    ),
    "length_constraints:number_sentences": lambda text, num_sentences, relation: _towards(
        kinds.count_sentences(text), num_sentences, relation
    ),
    "keywords:frequency": lambda text, keyword, frequency, relation: _towards(
        kinds.count_keyword(text, keyword), frequency, relation
    ),
    "keywords:existence": lambda text, keywords: _share(kinds.existence, text, keywords),
    "keywords:forbidden_words": lambda text, forbidden_words: _share(
        kinds.forbidden_words, text, forbidden_words
    ),
}


def nearness(instruction: Instruction, text: str) -> float:
    if not text or instruction.kind not in _NEARNESS:
        return 0.0
    return min(max(_NEARNESS[instruction.kind](text, **instruction.arguments), 0.0), 1.0)
