"""The kinds of constraint that prompts are generated with: their arguments, and which conflict.

They are 17 of IFEval's 25 kinds. The other 8 are left out, to test whether training carries over.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

_NUMBERS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905


class Material(NamedTuple):
    """What a prompt's constraints draw on. Each pops its words, so that no other can have them."""

    request: str
    related: list[str]  # Words that a reply to the request is likely to use.
    unrelated: list[str]
    common: list[str]  # Words that any reply is likely to use.
    ending: str


class Constraint(NamedTuple):
    arguments: dict[str, Any]  # IFEval's `kwargs`.
    fields: dict[str, str]  # For the wording.


Maker = Callable[[Random, Material], Constraint]


def _plain(*examples: str) -> Maker:
    return lambda rng, _: Constraint({}, {"example": rng.choice(examples)} if examples else {})


def _number(rng: Random, n: int) -> str:
    return _NUMBERS[n] if n < len(_NUMBERS) and rng.random() < 0.3 else str(n)


def _count(argument: str, counts: Sequence[int], *examples: str) -> Maker:
    def make(rng: Random, material: Material) -> Constraint:
        n, fields = rng.choice(counts), _plain(*examples)(rng, material).fields
        return Constraint({argument: n}, fields | {"n": _number(rng, n)})

    return make


def _length(argument: str, *, at_least: Sequence[int], less_than: Sequence[int]) -> Maker:
    def make(rng: Random, _: Material) -> Constraint:
        relation, counts = rng.choice([("at least", at_least), ("less than", less_than)])
        n = rng.choice(counts)
        return Constraint({argument: n, "relation": relation}, {"n": _number(rng, n)})

    return make


def _take(rng: Random, *pools: list[str]) -> str:
    return rng.choice([pool for pool in pools if pool]).pop()


def _quoted(rng: Random, words: Sequence[str], conjunction: str) -> str:
    quote = rng.choice(['"', '"', "'"])
    return rng.choice([", ", f" {conjunction} "]).join(quote + word + quote for word in words)


def _words(rng: Random, argument: str, conjunction: str, *pools: list[str]) -> Constraint:
    words = [_take(rng, *pools) for _ in range(rng.choice([1, 2, 2, 3]))]
    fields = {"words": _quoted(rng, words, conjunction), "s": "s" * (len(words) > 1)}
    return Constraint({argument: words}, fields)


def _existence(rng: Random, material: Material) -> Constraint:
    return _words(rng, "keywords", "and", material.related, material.unrelated)


def _forbidden(rng: Random, material: Material) -> Constraint:
    return _words(rng, "forbidden_words", "or", material.related, material.common)


def _frequency(rng: Random, material: Material) -> Constraint:
    if rng.random() < 0.75:
        relation, n, others = "at least", rng.randint(2, 4), material.unrelated
    else:
        relation, n, others = "less than", 2, material.common
    word = _take(rng, material.related, others)
    fields = {"word": _quoted(rng, [word], ""), "n": _number(rng, n)}
    return Constraint({"keyword": word, "frequency": n, "relation": relation}, fields)


def _postscript(rng: Random, _: Material) -> Constraint:
    marker = rng.choice(["P.S.", "P.S.", "P.P.S"])
    return Constraint({"postscript_marker": marker}, {"marker": marker})


def _ending(_: Random, material: Material) -> Constraint:
    return Constraint({"end_phrase": material.ending}, {"phrase": material.ending})


def _repeat(_: Random, material: Material) -> Constraint:
    return Constraint({"prompt_to_repeat": material.request}, {})


class Kind(NamedTuple):
    """Two kinds conflict, and never share a prompt, if both lay claim to the same thing."""

    make: Maker
    claims: tuple[str, ...] = ()


REPEAT = "combination:repeat_prompt"
# A text that must be copied has capitals, so it claims the case.
KINDS = {
    "punctuation:no_comma": Kind(_plain(), ("commas",)),
    "change_case:english_lowercase": Kind(_plain(), ("case",)),
    "change_case:english_capital": Kind(_plain(), ("case",)),
    "startend:quotation": Kind(_plain(), ("start", "end")),
    "startend:end_checker": Kind(_ending, ("end", "case")),
    "detectable_content:postscript": Kind(_postscript, ("end", "case")),
    "detectable_format:title": Kind(_plain("title", "My Title", "a fine day", "name"), ("start",)),
    "detectable_content:number_placeholders": Kind(
        _count("num_placeholders", [2, 2, 3, 4], "name", "date", "city", "your name", "place")
    ),
    "detectable_format:number_highlighted_sections": Kind(
        _count("num_highlights", [2, 2, 3, 4], "this", "key idea", "some words", "example")
    ),
    "detectable_format:number_bullet_lists": Kind(_count("num_bullets", range(2, 6)), ("size",)),
    "length_constraints:number_paragraphs": Kind(_count("num_paragraphs", [2, 2, 3]), ("size",)),
    "length_constraints:number_words": Kind(
        _length("num_words", at_least=range(40, 60, 5), less_than=range(35, 65, 5)), ("size",)
    ),
    "length_constraints:number_sentences": Kind(
        _length("num_sentences", at_least=range(3, 6), less_than=range(3, 6)), ("size",)
    ),
    "keywords:existence": Kind(_existence),
    "keywords:forbidden_words": Kind(_forbidden),
    "keywords:frequency": Kind(_frequency),
    REPEAT: Kind(_repeat, ("start", "case", "commas", "size")),
}
