"""Composes prompts from a request, a topic and one to three constraints, as IFEval's rows."""

import functools
import itertools
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from random import Random
from typing import Any

from jgrpo.data.instructions.constraints import KINDS, REPEAT, Material
from jgrpo.data.options import literal
from jgrpo.data.problem import Row
from jgrpo.data.readers.reader import Reader, Role
from jgrpo.system import InputError

_NAME = "generated:instructions"
_SIZES = {"train": 10_000, "eval": 256}
_MAX_SIZE = 10**6
_REPLY = "answer", "response", "reply", "text", "output"
# A small model hardly ever changes its case when told to, but it does imitate the prompt's. So some
# training prompts are written in the case that they ask for.
_CASES = {"change_case:english_lowercase": str.lower, "change_case:english_capital": str.upper}
_INNERMOST = re.compile(r"\{([^{}]*)\}")


def open_generated(name: str, options: Mapping[str, str], role: Role) -> Reader:
    if name != "instructions":
        raise InputError(f"there is no source generated:{name}, only {_NAME}")
    given = {option: literal(text) for option, text in options.items()}
    seed, size = given.get("seed", 0), given.get("size", _SIZES[role])
    if type(seed) is not int or type(size) is not int or not 0 < size <= _MAX_SIZE:
        raise InputError(f"{_NAME}: seed and size must be whole numbers, size 1 to {_MAX_SIZE:,}")
    return Reader((name, role), lambda _: generate(role, seed=seed, size=size))


def generate(role: Role, *, seed: int, size: int) -> Iterator[Row]:
    """Yields distinct rows. The held-out ones have their own requests, topics and wordings."""
    rng, seen = Random(f"{role} {seed}"), set[str]()
    while len(seen) < size:
        if (row := _row(rng, role))["prompt"] not in seen:
            yield Row(row, f"{_NAME}, item {len(seen)}")
            seen.add(row["prompt"])


@functools.cache
def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / f"{name}.toml").read_text("utf-8"))


def _row(rng: Random, role: Role) -> dict[str, Any]:
    stock = _table("requests")[role]
    topic, related = rng.choice(list(stock["topics"].items()))
    request = _fill(rng, rng.choice(stock["requests"]), {"topic": topic})
    ending = rng.choice(stock["endings"])

    def shuffled(words: list[str], taken: str = "") -> list[str]:
        """Leaves out the words that are `taken`, or in a text that a reply may have to copy."""
        kept = [x for x in words if x.lower() not in f"{request} {ending} {taken}".lower()]
        return rng.sample(kept, len(kept))

    unrelated, common = (shuffled(stock[name], related) for name in ("keywords", "common_words"))
    material = Material(request, shuffled(related.split()), unrelated, common, ending)
    names, arguments, sentences = _kinds(rng), [], []
    for name in names:
        constraint, wordings = KINDS[name].make(rng, material), _table("wordings")[name]
        fields = constraint.fields | {"reply": rng.choice(_REPLY)}
        sentences.append(_fill(rng, rng.choice(wordings[role]), fields))
        arguments.append(constraint.arguments)
    place = 0 if REPEAT in names or rng.random() < 0.8 else rng.randint(1, len(names))
    sentences.insert(place, request)
    is_listed = REPEAT in names or any("\n" in sentence for sentence in sentences)
    prompt = rng.choice(["\n", "\n\n", *" " * 6 * (not is_listed)]).join(sentences)
    for name in names if role == "train" and rng.random() < 0.4 else ():
        prompt = _CASES.get(name, str)(prompt)
    return {
        "prompt": prompt,
        "instruction_id_list": names,
        "kwargs": arguments,
        "topic": f"{topic} {related}",
    }


def _kinds(rng: Random) -> list[str]:
    """Draws one to three kinds of constraint that do not conflict."""
    (count,) = rng.choices([1, 2, 3], weights=[35, 45, 20])
    while True:
        names = rng.sample(list(KINDS), count)
        claims = list(itertools.chain.from_iterable(KINDS[name].claims for name in names))
        if len(claims) == len(set(claims)):
            return sorted(names, key=lambda name: name != REPEAT)  # It refers to the line above.


def _fill(rng: Random, template: str, fields: Mapping[str, str]) -> str:
    """Replaces each `{name}` by its field, and each `{a|b}` by one of its choices."""

    def one(match: re.Match[str]) -> str:
        return rng.choice(match[1].split("|")) if "|" in match[1] else fields[match[1]]

    while "{" in template:
        template = _INNERMOST.sub(one, template)
    return template
