"""IFEval's 25 kinds of instruction (Zhou et al. 2023), under its names and with its arguments."""

import functools
import json
import operator
import re
import unicodedata
from collections.abc import Callable

from langdetect import DetectorFactory, LangDetectException
from langdetect.detector_factory import PROFILES_DIRECTORY

Check = Callable[..., object]  # Takes a text and arguments. The result is truthy if the text obeys.

_RELATIONS = {"at least": operator.ge, "less than": operator.lt}
_ABBREVIATION = re.compile(r"(?i)\b(?:mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|(?:[a-z]\.)+[a-z])\.")
_NO_END = re.compile(r"(?:\d|\b[A-Za-z])\.(?=\s+[a-z])|\.\.+")  # An ordinal, initial or ellipsis.
_SENTENCE_END = re.compile(r"[.!?][\"'\u201d\u2019)\]*]*\s|[\u3002\u0964\u061f]")
INSTRUCTIONS: dict[str, Check] = {}


def _in(family: str) -> Callable[[Check], Check]:
    return lambda check: INSTRUCTIONS.setdefault(f"{family}:{check.__name__}", check)


@functools.cache
def _detectors() -> DetectorFactory:
    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)  # It samples the text's n-grams.
    return factory


def _language(text: str) -> str | None:
    (detector := _detectors().create()).append(text)
    try:
        return detector.detect()
    except LangDetectException:  # The text has no letters that it knows.
        return None


def _parts(text: str, separator: str) -> list[str] | None:
    """Splits the text and drops empty ends. Returns None if a part in the middle is empty."""
    parts = [part.strip() for part in text.split(separator)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def count_keyword(text: str, keyword: str) -> int:
    return text.lower().count(keyword.strip().lower())


def count_sentences(text: str) -> int:
    """Like the benchmark, this counts the "1." of a list as a sentence."""
    plain = _NO_END.sub("x", _ABBREVIATION.sub("x", text))
    return sum(any(map(str.isalnum, part)) for part in _SENTENCE_END.split(plain))


def count_words(text: str) -> int:
    # Combining marks are dropped, because `\w+` would split a word at them.
    letters = "".join(c for c in text if unicodedata.category(c)[0] != "M")
    return len(re.findall(r"\w+", letters))


def count_placeholders(text: str) -> int:
    return len(re.findall(r"\[[^\[\]\n]*\]", text))


def count_bullets(text: str) -> int:
    return len(re.findall(r"(?m)^[ \t]*(?:\*[^*]|-)", text))


def count_highlights(text: str) -> int:
    found = re.findall(r"\*\*([^\n*]*)\*\*|\*([^\n*]*)\*", text)
    return sum(bool("".join(match).strip()) for match in found)


@_in("keywords")
def existence(text: str, keywords: list[str]) -> object:
    return all(word.lower() in text.lower() for word in keywords)


@_in("keywords")
def frequency(text: str, keyword: str, frequency: int, relation: str) -> object:
    return _RELATIONS[relation](count_keyword(text, keyword), frequency)


@_in("keywords")
def forbidden_words(text: str, forbidden_words: list[str]) -> object:
    return not any(re.search(rf"(?i)(?<!\w){re.escape(w)}(?!\w)", text) for w in forbidden_words)


@_in("keywords")
def letter_frequency(text: str, letter: str, let_frequency: int, let_relation: str) -> object:
    return _RELATIONS[let_relation](text.lower().count(letter.lower()), let_frequency)


@_in("language")
def response_language(text: str, language: str) -> object:
    if language not in _detectors().get_lang_list():
        raise ValueError(f"the language {language!r} cannot be recognised")
    return _language(text) == language


@_in("length_constraints")
def number_sentences(text: str, num_sentences: int, relation: str) -> object:
    return _RELATIONS[relation](count_sentences(text), num_sentences)


@_in("length_constraints")
def number_paragraphs(text: str, num_paragraphs: int) -> object:
    return len(_parts(text, "***") or ()) == num_paragraphs


@_in("length_constraints")
def number_words(text: str, num_words: int, relation: str) -> object:
    return _RELATIONS[relation](count_words(text), num_words)


@_in("length_constraints")
def nth_paragraph_first_word(
    text: str, num_paragraphs: int, nth_paragraph: int, first_word: str
) -> object:
    if not 0 < nth_paragraph <= num_paragraphs:
        raise ValueError(f"{num_paragraphs} paragraphs have no number {nth_paragraph}")
    starts = [part.split()[0] for part in text.split("\n\n") if part.strip()]
    if len(starts) != num_paragraphs:
        return False
    word = re.split(r"[.,?!'\"]", starts[int(nth_paragraph) - 1].lstrip("'\""))[0]
    return word.lower() == first_word.lower()


@_in("detectable_content")
def number_placeholders(text: str, num_placeholders: int) -> object:
    return count_placeholders(text) >= num_placeholders


@_in("detectable_content")
def postscript(text: str, postscript_marker: str) -> object:
    marker = re.escape(postscript_marker.strip()).replace(r"\.", r"\.\s?")
    return re.search(rf"(?i)(?<!\w){marker}", text)


@_in("detectable_format")
def number_bullet_lists(text: str, num_bullets: int) -> object:
    return count_bullets(text) == num_bullets


@_in("detectable_format")
def constrained_response(text: str) -> object:
    return re.search(r"My answer is (yes|no|maybe)\.", text)


@_in("detectable_format")
def number_highlighted_sections(text: str, num_highlights: int) -> object:
    return count_highlights(text) >= num_highlights


@_in("detectable_format")
def multiple_sections(text: str, section_spliter: str, num_sections: int) -> object:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= num_sections


@_in("detectable_format")
def json_format(text: str) -> object:
    try:
        json.loads(re.sub(r"(?i)\A```(json)?|```\Z", "", text))
    except (ValueError, RecursionError):
        return False
    return True


@_in("detectable_format")
def title(text: str) -> object:
    return any(inside.strip() for inside in re.findall(r"<<([^\n<>]+)>>", text))


@_in("combination")
def two_responses(text: str) -> object:
    parts = _parts(text, "******") or []
    return len(parts) == len(set(parts)) == 2


@_in("combination")
def repeat_prompt(text: str, prompt_to_repeat: str) -> object:
    return text.lower().startswith(prompt_to_repeat.strip().lower())


@_in("startend")
def end_checker(text: str, end_phrase: str) -> object:
    return text.strip('"').lower().endswith(end_phrase.strip().lower())


@_in("startend")
def quotation(text: str) -> object:
    return len(text) > 1 and text[0] == text[-1] == '"'


@_in("change_case")
def capital_word_frequency(text: str, capital_frequency: int, capital_relation: str) -> object:
    count = sum(word.isupper() for word in re.findall(r"\w+(?:-\w+)*", text))
    return _RELATIONS[capital_relation](count, capital_frequency)


@_in("change_case")
def english_capital(text: str) -> object:
    return text.isupper() and _language(text) == "en"


@_in("change_case")
def english_lowercase(text: str) -> object:
    return text.islower() and _language(text) == "en"


@_in("punctuation")
def no_comma(text: str) -> object:
    return "," not in text
