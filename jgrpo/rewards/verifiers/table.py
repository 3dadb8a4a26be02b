"""Every verifier, by name: how it reads a ground truth, where it runs, and what it needs."""

import asyncio
import functools
import importlib
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jgrpo.rewards.scores import Attempt, Progress, Score, failure_of
from jgrpo.rewards.services import Services
from jgrpo.rewards.verifiers import code, gym, judged, lengths, rubrics
from jgrpo.rewards.verifiers.answers import text, values
from jgrpo.rewards.verifiers.answers.extraction import alternatives
from jgrpo.rewards.verifiers.ifeval import guarded, labels
from jgrpo.system import InputError

Ask = Callable[[Services, Sequence[Attempt], Any], Coroutine[Any, Any, list[Score]]]


class Verifier(NamedTuple):
    """A verifier has either `score`, run in a worker, or `ask`, run on an event loop."""

    read: Callable[[Any], Any]  # Parses a row's ground truth for `score`, `ask` and `best`.
    score: Callable[[str, Any], float] | None = None
    ask: Ask | None = None
    needs: Literal["", "sandbox", "runner", "judge"] = ""  # A runner is a sandbox or `code.url`.
    library: str = ""  # A slow import, which a worker does when it starts.
    best: Callable[[Any], float] = lambda _: 1.0
    takes_whole: bool = False  # Takes the row's whole answer, not the result extracted from it.
    # Scores the beginning of a response, from 0 to 1 for each of the row's goals.
    progress: Callable[[str, Any], list[float]] | None = None


def _per_response(score: Callable[[Services, Attempt, Any], Awaitable[float]]) -> Ask:
    async def one(services: Services, attempt: Attempt, expected: Any) -> Score:
        try:
            return await score(services, attempt, expected)
        except InputError:
            raise
        except Exception as error:
            return failure_of(error, "a verifier")

    async def ask(services: Services, attempts: Sequence[Attempt], expected: Any) -> list[Score]:
        return await asyncio.gather(*(one(services, attempt, expected) for attempt in attempts))

    return ask


def _any_of(
    read: Callable[[Any], Any], score: Callable[[str, Any], float], library: str = ""
) -> Verifier:
    """Makes a verifier that accepts any of a list of answers, or the ground truth verbatim."""

    def read_all(ground_truth: Any) -> tuple[str, list[Any]]:
        return str(ground_truth), [read(answer) for answer in alternatives(ground_truth)]

    def score_any(response: str, expected: tuple[str, list[Any]]) -> float:
        whole, answers = expected
        return float(text.is_verbatim(response, whole) or any(score(response, x) for x in answers))

    return Verifier(read_all, score_any, library=library)


_whole = functools.partial(Verifier, takes_whole=True)
_NORMALISED = text.flan, text.string_matcher, text.puzzle, text.re_search
_JUDGED = {
    f"general-{name}": _whole(criterion.read, ask=_per_response(criterion.score), needs="judge")
    for name, criterion in judged.CRITERIA.items()
}
CONTAINED_GYM = "reasoning_gym_sandboxed"
REMOTE_GYM = "reasoning_gym_server"

VERIFIERS: dict[str, Verifier] = {
    "gsm8k": _any_of(values.read_number, values.same_value),
    "math": _any_of(values.read_answer, values.same_value, library="math_verify"),
    "short_answer": _any_of(values.read_answer, values.same_words),
    "exact_match": Verifier(text.read_texts, text.exact_match),
    **{
        function.__name__: Verifier(text.read_choices, function)
        for function in (*_NORMALISED, text.string_f1, text.re_search_f1)
    },
    "max_length": Verifier(lengths.read_length, ask=_per_response(lengths.closeness)),
    "up_to_max_length": Verifier(lengths.read_length, ask=_per_response(lengths.brevity)),
    "ifeval": _whole(labels.read_instructions, labels.share_obeyed),
    "ifeval_guarded": _whole(guarded.read_task, guarded.score, progress=guarded.progress),
    "reasoning_gym": Verifier(gym.read_problem, gym.score_here, library="reasoning_gym"),
    CONTAINED_GYM: Verifier(gym.read_problem, ask=gym.score_inside, needs="sandbox"),
    REMOTE_GYM: Verifier(gym.read_entry, ask=gym.score_remotely),
    "code": _whole(code.read_assertions, ask=_per_response(code.pass_rate), needs="runner"),
    "code_stdio": _whole(code.read_pairs, ask=_per_response(code.pass_rate), needs="runner"),
    **_JUDGED,
    "general": _JUDGED["general-quality"],
    "rubric": _whole(
        rubrics.read_label,
        ask=_per_response(rubrics.weighted_marks),
        needs="judge",
        best=rubrics.best_score,
    ),
    "passthrough": _whole(lambda _: None, lambda *_: 0.0, best=lambda _: 0.0),
}


def named(name: str) -> Verifier:
    if name not in VERIFIERS:
        raise InputError(f"there is no verifier {name!r}, only {', '.join(VERIFIERS)}")
    return VERIFIERS[name]


def names_in(tallied: Iterable[str]) -> set[str]:
    """Returns the verifiers in a data report's tally, where `a + b` stands for rows with both."""
    return {name for entry in tallied for name in entry.split(" + ")}


def read(name: str, ground_truth: Any) -> Any:
    """Parses a ground truth for a verifier. Raises `InputError` if the verifier cannot use it."""
    verifier = named(name)
    try:
        return verifier.read(ground_truth)
    except InputError as error:
        raise InputError(f"the {name} verifier {error}") from error


def contained(name: str, ground_truth: Any) -> str:
    """Returns `name`, or the sandboxed verifier's name if the task's scorer runs code."""
    is_unsafe = name == "reasoning_gym" and gym.runs_code(read(name, ground_truth))
    return CONTAINED_GYM if is_unsafe else name


def import_libraries(names: Collection[str]) -> None:
    for library in filter(None, (VERIFIERS[name].library for name in names)):
        importlib.import_module(library)


def score_group(name: str, texts: Sequence[str], ground_truth: Any) -> list[Score]:
    """Scores a group's responses with a verifier that has `score`."""
    score, expected = VERIFIERS[name].score, read(name, ground_truth)
    assert score

    def one(text: str) -> Score:
        try:
            return score(text, expected)
        except Exception as error:
            return failure_of(error, f"the {name} verifier")

    return list(map(one, texts))


def score_progress(
    name: str, texts: Sequence[str], ground_truth: Any, starts: Sequence[Sequence[str]]
) -> Progress:
    """Like `score_group`. `starts` has each response's text after each token but its last."""
    progress, expected = VERIFIERS[name].progress, read(name, ground_truth)
    assert progress
    growing = ([*start, text] for start, text in zip(starts, texts, strict=True))
    curves = [np.array([progress(text, expected) for text in response]) for response in growing]
    return Progress(score_group(name, texts, ground_truth), curves)


async def check_needs(services: Services, names: Collection[str]) -> None:
    config = services.config
    by_need = {VERIFIERS[name].needs: f"the {name} verifier" for name in names}
    if "judge" in by_need and not (config.judge.url and config.judge.model):
        raise InputError(f"{by_need['judge']} needs judge.url and judge.model")
    if user := by_need.get("sandbox") or (not config.code.url and by_need.get("runner")):
        await services.sandbox.check(user)
