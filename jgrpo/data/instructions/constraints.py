"""The kinds of constraint that prompts are generated with: their arguments, and which conflict.

They are 13 of IFEval's 25 kinds. The other 12 are left out, to test whether training carries over.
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


def _postscript(rng: Random, _: Material) -> Constraint:
    marker = rng.choice(["P.S.", "P.S.", "P.P.S"])
    return Constraint({"postscript_marker": marker}, {"marker": marker})


def _ending(_: Random, material: Material) -> Constraint:
    return Constraint({"end_phrase": material.ending}, {"phrase": material.ending})


def _repeat(_: Random, material: Material) -> Constraint:
    return Constraint({"prompt_to_repeat": material.request}, {"request": material.request})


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
        _count("num_placeholders", [2, 2, 3], "name", "date", "city", "your name", "place")
    ),
    "detectable_format:number_highlighted_sections": Kind(
        _count("num_highlights", [2, 2, 3], "this", "key idea", "some words", "example")
    ),
    "detectable_format:number_bullet_lists": Kind(_count("num_bullets", range(2, 5))),
    "keywords:existence": Kind(_existence),
    "keywords:forbidden_words": Kind(_forbidden),
    REPEAT: Kind(_repeat, ("start", "case", "commas")),
}
